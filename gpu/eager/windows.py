"""Slices and transposes that are copied only when something needs them dense."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pullback.core.spec import Shape, Spec, dense_strides, spec_of
from pullback.core.tensor import Tensor
from pullback.gpu.eager.kernels import CAPACITIES
from pullback.gpu.pool import Buffer

# The buffer, an offset in bytes, and the strides in elements, or None if the window is dense.
Window: TypeAlias = tuple[Buffer, int, Shape | None]
Copier: TypeAlias = Callable[["Pending"], None]

RANK = 4  # of the kernel that copies a window

_dense_strides = functools.lru_cache(1024)(dense_strides)


class Pending(Tensor):
    """A window into another tensor's buffer. Reading `data` has `copier` replace it by a dense copy."""

    __slots__ = ("copier", "dense", "window")
    dense: Buffer

    def __init__(self, window: Window, spec: Spec, x: Tensor, copier: Copier) -> None:
        self.window: Window | None = window
        self.spec, self.engine, self.copier = spec, x.engine, copier

    @property
    def data(self) -> Buffer:
        if self.window:
            self.copier(self)
        return self.dense


def window_of(x: Tensor) -> Window:
    return (type(x) is Pending and x.window) or (x.data, 0, None)


def address(x: Tensor) -> int:
    """Where the dense elements of `x` are. It is aligned only to their size."""
    if type(x) is Pending and (window := x.window):
        buffer, offset, strides = window
        if strides is None:
            return buffer.ptr + offset  # type: ignore[no-any-return]
    return x.data.ptr  # type: ignore[no-any-return]


def merged(shape: Shape, strides: Sequence[int]) -> tuple[list[int], list[int]]:
    """The fewest sizes and strides that walk the same elements."""
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(shape, strides):
        if size == 1:
            continue
        if sizes and steps[-1] == size * stride:
            sizes[-1], steps[-1] = sizes[-1] * size, stride
        else:
            sizes.append(size)
            steps.append(stride)
    return sizes, steps


def is_dense(spec: Spec, strides: Shape) -> bool:
    return merged(spec.shape, strides)[1] in ([], [1])


def can_copy(spec: Spec, strides: Shape) -> bool:
    """Whether a window that is not dense suits the kernel that copies it."""
    return spec.size <= CAPACITIES[-1] and (spec.ndim <= RANK or len(merged(spec.shape, strides)[0]) <= RANK)


def basic_index(x: Tensor, index: Any, copier: Copier) -> Tensor | None:
    """`x[index]` for integers, slices, None and `...`. None leaves any other index to the ops.

    A faulty index gives None too, or raises whatever Python's `range` does.
    """
    buffer, offset, strides = window_of(x)
    shape, dtype = x.spec.shape, x.spec.dtype
    window: Window
    if strides is None and x.spec.size and shape:  # whole rows are the common case
        length = shape[0]
        row_bytes = x.spec.nbytes // length
        if type(index) is int and -length <= index < length:
            window = buffer, offset + index % length * row_bytes, None
            return Pending(window, spec_of(shape[1:], dtype), x, copier)
        if type(index) is slice:
            start, stop, step = index.indices(length)
            if step == 1 and start < stop:
                window = buffer, offset + start * row_bytes, None
                return Pending(window, spec_of((stop - start, *shape[1:]), dtype), x, copier)
        elif type(index) is tuple and len(index) == 2 == len(shape):  # and then a block of a matrix
            rows, columns = index
            if type(rows) is slice is type(columns) and x.spec.size <= CAPACITIES[-1]:
                (top, bottom, down), (left, right, across) = rows.indices(length), columns.indices(shape[1])
                if down == 1 == across and top + 1 < bottom and 0 < right - left < shape[1]:
                    window = buffer, offset + top * row_bytes + left * dtype.itemsize, (shape[1], 1)
                    return Pending(window, spec_of((bottom - top, right - left), dtype), x, copier)
    parts, strides = index if type(index) is tuple else (index,), strides or _dense_strides(shape)
    axis, sizes, steps = 0, list[int](), list[int]()
    for part in parts:
        if type(part) is slice:
            taken, stride = range(shape[axis])[part], strides[axis]
            offset += taken.start * stride * dtype.itemsize
            sizes.append(len(taken))
            steps.append(taken.step * stride if len(taken) > 1 else stride)
            axis += 1
        elif type(part) is int:
            offset += range(shape[axis])[part] * strides[axis] * dtype.itemsize
            axis += 1
        elif part is None:
            sizes.append(1)
            steps.append(0)
        elif part is ... and (spare := _spare_axes(parts, len(shape))) >= 0:
            sizes += shape[axis : axis + spare]
            steps += strides[axis : axis + spare]
            axis += spare
        else:
            return None
    spec, strides = spec_of((*sizes, *shape[axis:]), dtype), (*steps, *strides[axis:])
    if spec.size and strides == _dense_strides(spec.shape):
        return Pending((buffer, offset, None), spec, x, copier)
    return (
        Pending((buffer, offset, strides), spec, x, copier) if spec.size and can_copy(spec, strides) else None
    )


def _spare_axes(parts: tuple[Any, ...], rank: int) -> int:
    """How many axes the one `...` stands for; negative if there are too many indices, or two of them."""
    kinds = list(map(type, parts))
    return rank - kinds.count(int) - kinds.count(slice) if kinds.count(type(...)) == 1 else -1
