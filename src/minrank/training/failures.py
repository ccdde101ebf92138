"""Keeps one run's failure from reaching the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from minrank.errors import first_line
from minrank.results.files import WriteError
from minrank.training.active import ActiveRun


@contextmanager
def contained(run: ActiveRun) -> Iterator[None]:
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        run.folder.write_traceback()
        run.fail(first_line(error))
