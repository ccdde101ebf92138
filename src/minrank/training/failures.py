"""Keeps one run's failure from reaching the others."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from minrank.errors import first_line
from minrank.results.files import WriteError, write_atomic
from minrank.training.active import ActiveRun


@contextmanager
def contained(run: ActiveRun) -> Iterator[None]:
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        write_atomic(run.folder.error, traceback.format_exc())
        run.fail(first_line(error))
