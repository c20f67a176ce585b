"""Finding elements."""

from __future__ import annotations

from typing import Literal

from pullback.arrays.axes import Axes, as_axes, as_shape
from pullback.arrays.fusing import fusing
from pullback.arrays.indexing import flat_or_along, take
from pullback.arrays.promotion import ArrayLike, beside, convert, operand, promote
from pullback.arrays.selection import as_tensor, positions_of
from pullback.arrays.shortcuts import planned
from pullback.core import dtypes as dt
from pullback.core.devices import following
from pullback.core.primitive import Primitive
from pullback.core.spec import Shape, dense_strides
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, ShapeError
from pullback.ops import scalar, sort, views
from pullback.ops.cumulative import cumulative_sum
from pullback.ops.reduce import kept, reduce_sum

__all__ = ["argmax", "argmin", "count_nonzero", "nonzero", "searchsorted"]


def _extreme(op: Primitive, x: ArrayLike, axis: int | None, keepdims: bool) -> Tensor:
    (x,) = promote(op.name, x, dtypes=op.dtypes)
    lines, along = flat_or_along(op.name, x, axis)
    if not lines.shape[along]:
        raise ShapeError(f"{op.name}: {x.spec} has no element along axis {axis}; search a non-empty axis")
    found = op(lines, axis=along)
    return views.reshaped(found, kept(x.shape, as_axes(op.name, axis, x.ndim))) if keepdims else found


@planned
def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest element, or of the first NaN; by default, in the flattened `x`."""
    return _extreme(sort.argmax, x, axis, keepdims)


@planned
def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element, or of the first NaN; by default, in the flattened `x`."""
    return _extreme(sort.argmin, x, axis, keepdims)


@fusing()
def count_nonzero(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements over `axis` are not zero."""
    ones = convert(convert(operand(x), dt.bool_), dt.int64)
    axes = tuple(sorted(as_axes("count_nonzero", axis, ones.ndim)))
    return reduce_sum(ones, axes=axes, keepdims=bool(keepdims)) if axes else ones


def nonzero(x: ArrayLike, /, *, size: int | None = None, fill_value: int = 0) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not zero, in C order.

    With `size`, the result has that length, cut short or padded with `fill_value`, and works under `jit`.
    """
    x = operand(x)
    if not x.ndim:
        raise ShapeError("nonzero: a 0-d tensor has no indices; use bool(x), or reshape it to (1,)")
    with following([x]):
        if size is not None:
            return _first_nonzero(x, as_shape("nonzero", size)[0], fill_value)
        flat = as_tensor(positions_of(x, "nonzero"))
    return _unravelled(flat, x.shape) if x.ndim > 1 else (flat,)


@fusing()
def _unravelled(flat: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    return tuple(flat // max(stride, 1) % max(n, 1) for n, stride in zip(shape, dense_strides(shape)))


@fusing()
def _first_nonzero(x: Tensor, size: int, fill_value: int) -> tuple[Tensor, ...]:
    seen = cumulative_sum(
        convert(views.reshaped(convert(x, dt.bool_), (x.size,)), dt.int64), axis=0, reverse=False
    )
    flat, fill = (
        sort.searchsorted(seen, views.iota(size=size), right=True),
        views.literal(fill_value, dt.int64),
    )
    return tuple(scalar.where(flat < x.size, i, fill) for i in _unravelled(flat, x.shape))


def searchsorted(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    side: Literal["left", "right"] = "left",
    sorter: ArrayLike | None = None,
    *,
    method: str = "scan",
) -> Tensor:
    """Where each of `x2` would go in the sorted vector `x1`: before its equals, or after them for "right".

    `sorter` gives the indices that sort `x1`, if it is not sorted. JAX's `method` has no effect.
    """
    if side not in ("left", "right"):
        raise ArgumentError(f"searchsorted: side must be 'left' or 'right'; got {side!r}")
    table, values = promote("searchsorted", beside(x1, x2), beside(x2, x1), dtypes=dt.ORDERED)
    if table.ndim != 1:
        raise ShapeError(f"searchsorted: x1 must be a vector; got {table.spec}. Use vmap for many")
    table = table if sorter is None else take(table, sorter)
    found = sort.searchsorted(table, views.reshaped(values, (values.size,)), right=side == "right")
    return views.reshaped(found, values.shape)
