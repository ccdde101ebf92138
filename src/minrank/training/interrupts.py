"""Holds back Ctrl-C and SIGTERM until the runs in training have been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_received: list[int] = []
_depth = 0


class Interrupted(KeyboardInterrupt):
    def __init__(self, signum: int) -> None:
        super().__init__(signal.Signals(signum).name)
        self.signum = signum


def requested() -> bool:
    return bool(_received)


@contextmanager
def deferred(*others: int) -> Iterator[None]:
    """Note signals, and raise Interrupted on leaving. A second Ctrl-C acts at once."""
    global _depth
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {s: signal.signal(s, _note) for s in (signal.SIGINT, signal.SIGTERM, *others)}
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        for signum, handler in previous.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)
        received = list(_received)
        if not _depth:
            _received.clear()
    if received:
        raise Interrupted(received[0])


def _note(signum: int, frame: FrameType | None) -> None:
    if signum == signal.SIGINT and signum in _received:
        raise Interrupted(signum)
    _received.append(signum)
