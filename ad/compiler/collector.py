"""Pausing the garbage collector while a long program is compiled."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from pullback.core.program import Program

_LONG = 1000  # equations


@contextmanager
def uncollected(program: Program) -> Iterator[None]:
    """A pass over a long program makes many objects and no garbage. Looking for it doubles the time."""
    pauses = len(program.equations) > _LONG and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()
