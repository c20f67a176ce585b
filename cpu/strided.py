"""Copies between NumPy views. Those that NumPy is slow at go to a kernel, once it has lost enough time."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from pullback.core.dtypes import Array
from pullback.core.locks import no_fork
from pullback.core.spec import Shape
from pullback.cpu.mode import compile_mode

MANY = 1 << 16  # elements, on which NumPy loses more than it takes to plan a kernel's launch
_SHORT = 16  # elements, which are too few for one of NumPy's inner loops
_LINE = 64  # bytes between neighbours, from which each is in a cache line of its own
_owed = 1 << 24  # elements, on which NumPy loses about the time that loading the compiler takes

Loops = tuple[tuple[int, Shape], ...]  # sizes, with their steps in the source and in the target


def _loops(target: Array, source: Array) -> Loops:
    """The axes that move, in bytes, with neighbours joined where both views allow."""
    loops: list[tuple[int, Shape]] = []
    for size, *steps in zip(target.shape, source.strides, target.strides):
        if loops and loops[-1][1] == (size * steps[0], size * steps[1]):
            size *= loops.pop()[0]
        if size > 1:
            loops.append((size, tuple(steps)))
    return tuple(loops)


@functools.lru_cache(256)
def _kernel(loops: Loops, itemsize: int) -> Callable[[Array, Array], object] | None:
    """A function of the first element of the source, and that of the target."""
    if any(step % itemsize for _, steps in loops for step in steps):
        return None
    with no_fork:
        from pullback.cpu.assembler import Routine  # most programs never load the code generator
        from pullback.cpu.boxes import best_copy
        from pullback.cpu.segment import Segment
        from pullback.cpu.walks import Dimension

        copy = best_copy([Dimension(n, (a // itemsize, b // itemsize)) for n, (a, b) in loops], itemsize)
        return copy and Segment(Routine("copy", lambda code, x, y, _: copy(code, x, y)), 2, []).run


def assign(target: Array, source: Array) -> None:
    """`target[...] = source`, for two arrays of one shape and dtype that do not overlap."""
    global _owed
    if target.size >= MANY and source.flags.aligned and compile_mode() != "never":
        loops = _loops(target, source)
        size, steps = loops[-1]
        if size < _SHORT or abs(steps[0]) >= _LINE:
            _owed -= target.size
            if _owed < 0 and (kernel := _kernel(loops, target.itemsize)):
                first = (slice(1),) * target.ndim
                kernel(source[first], target[first])
                return
    target[...] = source


def reshape(a: Array, shape: Shape) -> Array:
    """`a.reshape(shape)`."""
    try:
        return a.reshape(shape, copy=False)
    except ValueError:
        assign(dense := np.empty(a.shape, a.dtype), a)
        return dense.reshape(shape)
