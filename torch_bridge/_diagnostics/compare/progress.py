"""A line on stderr that shows how far a long comparison has come."""

import sys
import time
from typing import Self

_QUIET_SECONDS = 3.0
_SECONDS_BETWEEN_UPDATES = 1.0


class Progress:
    """Silent at first, so that a short run prints nothing. The line is erased at the end."""

    def __enter__(self) -> Self:
        self._start = time.monotonic()
        self._due, self._width = self._start + _QUIET_SECONDS, 0
        return self

    def __exit__(self, *exception: object) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)

    def show(self, stage: str, *, at_once: bool = False) -> None:
        now = time.monotonic()
        if now >= self._due or (at_once and self._width):
            line = f"compare, {now - self._start:.0f} s: {stage}"
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
            self._due, self._width = now + _SECONDS_BETWEEN_UPDATES, max(self._width, len(line))
