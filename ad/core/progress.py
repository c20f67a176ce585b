"""A progress bar on standard error."""

import sys
import time
from typing import Self


class Progress:
    """Counts steps towards `total`, if that is known. It shows nothing unless it is `enabled`."""

    def __init__(self, label: str, total: int | None, enabled: bool = True) -> None:
        self._label, self._total, self._enabled = label, total, enabled
        self._done, self._note, self._start = 0, "", time.monotonic()
        self._shown = 0.0

    def advance(self, note: str = "") -> None:
        self._done, self._note = self._done + 1, note
        if time.monotonic() - self._shown > (0.1 if sys.stderr.isatty() else 5):
            self._show("")

    def _show(self, end: str) -> None:
        self._shown, count = time.monotonic(), str(self._done)
        if self._total:
            count = f"[{'#' * (20 * self._done // self._total):20}] {self._done}/{self._total}"
        if self._enabled:
            line = f"\r{self._label} {count} {self._shown - self._start:.1f} s {self._note}"
            print(f"{line:70}", end=end, file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._show("\n")
