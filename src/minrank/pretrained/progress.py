"""Shows how far an audit or a shrink has come: a bar on a terminal, and plain lines elsewhere."""

import sys
import time

from tqdm import tqdm

from minrank.errors import counted

_QUIET_SECONDS = 30.0


class ProgressBar:
    def __init__(self, shown: bool) -> None:
        self.shown, self.title = shown, ""
        self._bar: tqdm | None = None
        self._name, self._done, self._total, self._spoke = "", 0, 0, 0.0

    def say(self, text: str) -> None:
        self._spoke = time.monotonic()
        if self.shown:
            tqdm.write(text, file=sys.stderr)

    def stage(self, name: str, total: int, unit: str = "window") -> None:
        self.close()
        self._name, self._done, self._total = f"{self.title}: {name}", 0, total
        if self.shown and sys.stderr.isatty():
            self._bar = tqdm(desc=self._name, total=total, unit=unit, leave=False)
        else:
            self.say(f"{self._name} ({counted(total, unit)})")

    def advance(self, count: int) -> None:
        self._done += count
        # A search knows its length only roughly.
        self._total = max(self._total, self._done)
        if self._bar is not None:
            self._bar.total = self._total
            self._bar.update(count)
        elif time.monotonic() - self._spoke > _QUIET_SECONDS:
            self.say(f"{self._name} {self._done / self._total:.0%}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
