"""The settings that each thread holds for itself."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from pullback.core.memory import Memory
from pullback.core.spec import Spec
from pullback.core.trace import Trace


class _Report(Protocol):
    def report(self, detail: int) -> None: ...


class State(threading.local):
    trace: Trace  # takes the ops that no operand's trace claims: the eager one, or the innermost staging
    specs_of: Callable[..., tuple[Spec, ...]]  # of the results of `f` on `specs`; staging sets it
    engine: Memory | None = None  # where new tensors go; None is the CPU
    recording = True  # whether ops on `requires_grad` tensors are taped
    on_error = "raise"
    heard: list[_Report] | None = None  # where warnings go in place of being emitted
    debug: Any = None  # inside `debug_nans`: `debug(op, pull)` wraps each pullback that a tape records


state = State()


class setting:
    """A context in which one field of the thread's state has another value."""

    __slots__ = ("_field", "_outer", "_value")

    def __init__(self, field: str, value: object) -> None:
        self._field, self._value = field, value

    def __enter__(self) -> None:
        self._outer = getattr(state, self._field)
        setattr(state, self._field, self._value)

    def __exit__(self, *_: object) -> None:
        setattr(state, self._field, self._outer)


def following(tensors: Iterable[object]) -> setting:
    """A context in which new tensors go to the device of the first placed one of `tensors`."""
    for tensor in tensors:
        engine = getattr(tensor, "engine", None)
        if isinstance(engine, Memory):
            return setting("engine", engine)
    return setting("engine", state.engine)
