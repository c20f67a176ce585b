"""Compiling on several threads. Whoever needs a result helps, so none depends on a thread having started."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable

from pullback.core.locks import ForkSafeLock
from pullback.cpu.threads import thread_count

_MAX_HELPERS = 8  # more would only wait for the GIL
_waiting: deque[Job] = deque()
_helpers: list[threading.Thread] = []


class Job:
    """Work that starts at once if a core is free, and otherwise when some result is needed."""

    def __init__(self, work: Callable[[], bytes]) -> None:
        self._state: Callable[[], bytes] | bytes = work  # once it is done, the source is let go
        self._lock = ForkSafeLock()
        _waiting.append(self)
        _helpers[:] = filter(threading.Thread.is_alive, _helpers)
        if len(_helpers) < min(thread_count() - 1, _MAX_HELPERS):
            _helpers.append(helper := threading.Thread(target=_help, name="pullback-llvm", daemon=False))
            with contextlib.suppress(RuntimeError):  # as Python shuts down
                helper.start()

    def _finished(self) -> bytes:
        with self._lock:
            if not isinstance(self._state, bytes):
                self._state = self._state()
            return self._state

    def result(self) -> bytes:
        if not isinstance(self._state, bytes):
            _help()
        return self._finished()


def _help() -> None:
    while _waiting:
        with contextlib.suppress(Exception):  # `result` tries again, and raises it where it belongs
            _waiting.popleft()._finished()
