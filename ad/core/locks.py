"""Locks that a forked child never inherits from a thread that it does not have."""

from __future__ import annotations

import _imp
import contextlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, Generic, Self, TypeVar, overload

T = TypeVar("T")

_POLL_SECONDS = 1e-3
_WAIT_SECONDS = 120  # a thread that takes longer may need a lock that the forking thread holds
_gate = threading.RLock()  # held across a fork, so that no thread enters a section meanwhile
_inside: list[int] = []  # a thread's identifier, once for each section that it is in


class NoFork:
    """A section that `os.fork` waits for. Any number of threads may be in one at a time."""

    __slots__ = ()

    def __enter__(self) -> None:
        with _gate:
            _inside.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        _inside.remove(threading.get_ident())


class ForkSafeLock:
    """A reentrant lock. A fork waits until it is free, so the child finds what it guards in order."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        no_fork.__enter__()
        try:
            self._lock.acquire()
        except BaseException:  # Ctrl-C
            no_fork.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        no_fork.__exit__()


no_fork = NoFork()


def _imports_for_us(frame: FrameType | None) -> bool:
    """Whether a call into this package is importing a module, and so holds that module's lock."""
    importing = False
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if importing and package == "pullback":
            return True
        importing, frame = importing or package in ("importlib", "_frozen_importlib"), frame.f_back
    return False


def _must_wait() -> bool:
    me = threading.get_ident()
    importing = [thread for thread, frame in sys._current_frames().items() if _imports_for_us(frame)]
    if me in _inside or me in importing:  # the others may be waiting for this thread's lock
        return False
    return bool(_inside or importing)


def _close() -> None:
    """Let no other thread enter a section, or start an import."""
    _gate.acquire()
    _imp.acquire_lock()


def _open() -> None:
    _imp.release_lock()
    _gate.release()


def _before_fork() -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    _close()
    while _must_wait():
        if time.monotonic() > deadline:
            warnings.warn(
                f"os.fork waited {_WAIT_SECONDS} s for another thread to leave pullback, and goes ahead. The "
                "child may hang if it uses pullback; start it with multiprocessing's 'spawn' instead.",
                RuntimeWarning,
                stacklevel=2,
            )
            return
        _open()
        try:
            time.sleep(_POLL_SECONDS)
        finally:
            _close()


def _in_child() -> None:
    _inside[:] = [thread for thread in _inside if thread == threading.get_ident()]
    _open()


if hasattr(os, "register_at_fork"):
    # Python runs the hooks before a fork from the newest to the oldest. This module and `logging`, which it
    # imports, have hooks that take a lock. A thread that ours waits for may need it, so they register first.
    with contextlib.suppress(RuntimeError):  # as Python shuts down
        import concurrent.futures.thread  # noqa: F401
    os.register_at_fork(before=_before_fork, after_in_parent=_open, after_in_child=_in_child)


class cached_property(Generic[T]):
    """`functools.cached_property` without the lock that it holds, for a whole class, in Python 3.11."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: object, owner: type | None = None) -> T | Self:
        if instance is None:
            return self
        value: T = vars(instance).setdefault(self._name, self._compute(instance))
        return value
