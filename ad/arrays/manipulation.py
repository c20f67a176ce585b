"""Changing shapes, and joining tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pullback.arrays.promotion import ArrayLike, Axes, as_axes, as_axis, as_shape, operand, promote
from pullback.core.tensor import Tensor
from pullback.errors import ShapeError
from pullback.ops import assemble, views

__all__ = [
    "broadcast_to",
    "concat",
    "matrix_transpose",
    "moveaxis",
    "permute_dims",
    "reshape",
    "stack",
    "transpose",
]


def reshape(x: ArrayLike, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements in C order, in another shape. One size may be -1."""
    x, shape = operand(x), as_shape("reshape", shape)
    if shape.count(-1) == 1 and (rest := -math.prod(shape)) > 0 and x.size % rest == 0:
        shape = tuple(x.size // rest if size == -1 else size for size in shape)
    return views.reshaped(x, shape)


def transpose(x: ArrayLike, /, axes: Axes = None) -> Tensor:
    """`x` with its axes in the given order; by default, reversed."""
    x = operand(x)
    order = as_axes("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"transpose: axes must list each axis of {x.spec} once; got {axes}")
    return views.transposed(x, order[::-1] if axes is None else order)


permute_dims = transpose


def moveaxis(x: ArrayLike, source: Axes, destination: Axes, /) -> Tensor:
    """`x` with the `source` axes moved to `destination`."""
    x = operand(x)
    moved = dict(
        zip(as_axes("moveaxis", destination, x.ndim), as_axes("moveaxis", source, x.ndim), strict=True)
    )
    rest = (axis for axis in range(x.ndim) if axis not in moved.values())
    return views.transposed(x, [moved[i] if i in moved else next(rest) for i in range(x.ndim)])


def matrix_transpose(x: ArrayLike, /) -> Tensor:
    """`x` with its last two axes swapped."""
    return moveaxis(x, -2, -1)


def broadcast_to(x: ArrayLike, /, shape: Any) -> Tensor:
    """`x` repeated along new axes and axes of size 1."""
    return views.broadcasted(operand(x), as_shape("broadcast_to", shape))


def concat(arrays: Sequence[ArrayLike], /, axis: int = 0) -> Tensor:
    """Join tensors along an existing axis."""
    xs = promote("concat", *arrays)
    return assemble.concatenate(*xs, axis=as_axis("concat", axis, xs[0].ndim))


def stack(arrays: Sequence[ArrayLike], /, axis: int = 0) -> Tensor:
    """Join tensors along a new axis."""
    xs = promote("stack", *arrays)
    axis = as_axis("stack", axis, xs[0].ndim + 1)
    return assemble.concatenate(
        *(views.reshape(x, shape=(*x.shape[:axis], 1, *x.shape[axis:])) for x in xs), axis=axis
    )
