"""Changing the shape of a tensor, or the order of its elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.arrays.axes import Axes, ShapeLike, as_axes, as_axis, as_shape, as_size
from pullback.arrays.fusing import fusing
from pullback.arrays.promotion import ArrayLike, beside, operand
from pullback.arrays.shortcuts import planned
from pullback.core import spec
from pullback.core.spec import Shape
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, ShapeError
from pullback.ops import assemble, views

__all__ = [
    "atleast_1d",
    "atleast_2d",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "expand_dims",
    "flip",
    "fliplr",
    "flipud",
    "matrix_transpose",
    "moveaxis",
    "ndim",
    "permute_dims",
    "ravel",
    "reshape",
    "roll",
    "shape",
    "size",
    "squeeze",
    "swapaxes",
    "tile",
    "transpose",
]


def shape(x: ArrayLike, /) -> Shape:
    """The size of each axis."""
    return (x if isinstance(x, np.ndarray) else operand(x)).shape


def ndim(x: ArrayLike, /) -> int:
    """The number of axes."""
    return len(shape(x))


def size(x: ArrayLike, /, axis: Axes = None) -> int:
    """The number of elements, along `axis` or in all."""
    sizes = shape(x)
    return math.prod(sizes[a] for a in as_axes("size", axis, len(sizes)))


@planned
def reshape(x: ArrayLike, /, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape. One size may be -1. `copy` has no effect on immutable values."""
    x, sizes = operand(x), as_shape("reshape", shape)
    if sizes and min(sizes) < 0:
        rest = -math.prod(sizes)
        if [n for n in sizes if n < 0] != [-1] or not rest or x.size % rest:
            raise ShapeError(f"reshape: no one size in place of -1 makes shape {sizes} hold {x.spec}")
        sizes = tuple(x.size // rest if n == -1 else n for n in sizes)
    if order == "C":
        return views.reshaped(x, sizes)
    if order != "F":
        raise ArgumentError(
            f"reshape: tensors have no memory order, so order must be 'C' or 'F'; got {order!r}"
        )
    return views.reshaped(x.T, sizes[::-1]).T


@planned
def ravel(x: ArrayLike, /, order: str = "C") -> Tensor:
    """The elements as a vector."""
    return reshape(x, -1, order)


@planned
def expand_dims(x: ArrayLike, /, axis: Axes = 0) -> Tensor:
    """`x` with new axes of size 1 at the given places of the result."""
    x = operand(x)
    places = as_shape("expand_dims", axis)
    rank = x.ndim + len(places)
    new, sizes = as_axes("expand_dims", places, rank), iter(x.shape)
    return views.reshaped(x, [1 if i in new else next(sizes) for i in range(rank)])


@planned
def squeeze(x: ArrayLike, /, axis: Axes = None) -> Tensor:
    """`x` without the given axes of size 1; by default, without any."""
    x = operand(x)
    axes = as_axes("squeeze", axis, x.ndim)
    if axis is not None and any(x.shape[a] != 1 for a in axes):
        raise ShapeError(f"squeeze: axis {axis} of {x.spec} does not have size 1; index or reduce it instead")
    return views.reshaped(x, [n for i, n in enumerate(x.shape) if n != 1 or i not in axes])


def _at_least(rank: int, x: ArrayLike) -> Tensor:
    x = operand(x)
    return views.reshaped(x, (1,) * (rank - x.ndim) + x.shape)


def _each_at_least(rank: int, arrays: Sequence[ArrayLike]) -> Any:
    xs = tuple(_at_least(rank, x) for x in arrays)
    return xs[0] if len(xs) == 1 else xs


def atleast_1d(*arrays: ArrayLike) -> Any:
    """A scalar as a vector; anything else as it is. Several arguments give a tuple."""
    return _each_at_least(1, arrays)


def atleast_2d(*arrays: ArrayLike) -> Any:
    """A scalar or a vector as a matrix of one row; anything else as it is. Several give a tuple."""
    return _each_at_least(2, arrays)


@planned
def transpose(x: ArrayLike, /, axes: Axes = None) -> Tensor:
    """`x` with its axes in the given order; by default, reversed."""
    x = operand(x)
    order = as_axes("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"transpose: axes must list each axis of {x.spec} once; got {axes}")
    return views.transposed(x, order[::-1] if axes is None else order)


permute_dims = transpose


@planned
def moveaxis(x: ArrayLike, /, source: Axes, destination: Axes) -> Tensor:
    """`x` with the `source` axes moved to `destination`."""
    x = operand(x)
    old, new = as_axes("moveaxis", source, x.ndim), as_axes("moveaxis", destination, x.ndim)
    if len(old) != len(new):
        raise ShapeError(f"moveaxis: each of the axes {source} needs one destination; got {destination}")
    rest = (axis for axis in range(x.ndim) if axis not in old)
    return views.transposed(x, [old[new.index(i)] if i in new else next(rest) for i in range(x.ndim)])


@planned
def swapaxes(x: ArrayLike, /, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged."""
    x = operand(x)
    a, b = as_axis("swapaxes", axis1, x.ndim), as_axis("swapaxes", axis2, x.ndim)
    return views.transposed(x, [b if i == a else a if i == b else i for i in range(x.ndim)])


@planned
def matrix_transpose(x: ArrayLike, /) -> Tensor:
    """`x` with its last two axes exchanged."""
    x = operand(x)
    if x.ndim < 2:
        raise ShapeError(f"matrix_transpose: needs a matrix or a stack of them; got {x.spec}")
    return views.transpose(x, axes=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """The shape that tensors of these shapes broadcast to."""
    return spec.broadcast_shapes("broadcast_shapes", *(as_shape("broadcast_shapes", s) for s in shapes))


def broadcast_to(x: ArrayLike, /, shape: ShapeLike) -> Tensor:
    """`x` repeated along new axes and axes of size 1."""
    return views.broadcasted(operand(x), as_shape("broadcast_to", shape))


def broadcast_arrays(*arrays: ArrayLike) -> list[Tensor]:
    """The tensors, broadcast to one shape."""
    xs = [beside(x, *arrays) for x in arrays]
    common = spec.broadcast_shapes("broadcast_arrays", *(x.shape for x in xs))
    return [views.broadcasted(x, common) for x in xs]


@fusing()
def tile(x: ArrayLike, /, reps: ShapeLike) -> Tensor:
    """`x` repeated whole, `reps` times along each of its last axes."""
    counts = [as_size("tile", count) for count in as_shape("tile", reps)]
    y = _at_least(len(counts), x)
    for axis, count in enumerate(counts, y.ndim - len(counts)):
        if count != 1:
            before, after = y.shape[:axis], y.shape[axis:]
            outer, inner = math.prod(before), math.prod(after)
            copies = views.broadcasted(views.reshaped(y, (outer, 1, inner)), (outer, count, inner))
            y = views.reshaped(copies, (*before, count * after[0], *after[1:]))
    return y


@planned
def flip(x: ArrayLike, /, axis: Axes = None) -> Tensor:
    """`x` reversed along `axis`; by default, along all."""
    x = operand(x)
    return views.sliced(x, {a: range(x.shape[a])[::-1] for a in as_axes("flip", axis, x.ndim)})


def flipud(x: ArrayLike, /) -> Tensor:
    """`x` with its rows reversed."""
    return flip(x, 0)


def fliplr(x: ArrayLike, /) -> Tensor:
    """`x` with its columns reversed."""
    return flip(x, 1)


@fusing()
def roll(x: ArrayLike, /, shift: Any, axis: Axes = None) -> Tensor:
    """`x` shifted in a circle along each of `axis`; by default, as if it were flat."""
    y = operand(x)
    if axis is None:
        return views.reshaped(roll(ravel(y), shift, 0), y.shape)
    shifts, axes = as_shape("roll", shift), [as_axis("roll", a, y.ndim) for a in as_shape("roll", axis)]
    (count,) = spec.broadcast_shapes("roll", (len(shifts),), (len(axes),))
    for i in range(count):
        along = axes[i % len(axes)]
        n = y.shape[along]
        if cut := n and -shifts[i % len(shifts)] % n:
            y = assemble.concatenate(
                *(views.sliced(y, {along: r}) for r in (range(cut, n), range(cut))), axis=along
            )
    return y
