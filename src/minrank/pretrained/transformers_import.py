"""Imports transformers, which is optional and slow to load."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minrank.errors import MinrankError

# Before it, GPT-2 does not hand its scale to an attention that replaces its own.
_OLDEST = (5, 4)
_INSTALL = "Install it with: pip install 'minrank[audit]' (in a checkout: pip install '.[audit]')"


def transformers() -> Any:
    try:
        import transformers as library
    except ImportError as error:
        raise MinrankError(f"This needs Hugging Face transformers. {_INSTALL}") from error
    if tuple(map(int, library.__version__.split(".")[:2])) < _OLDEST:
        raise MinrankError(
            f"This needs transformers 5.4 or later, not {library.__version__}. {_INSTALL}"
        )
    return library


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the library's advice. What matters of it is checked here, and raised."""
    logging = transformers().logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
