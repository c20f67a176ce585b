"""Running sums, products and extremes, and differences."""

from __future__ import annotations

from pullback.arrays.axes import as_axis, as_shape
from pullback.arrays.fusing import fusing
from pullback.arrays.indexing import flat_or_along
from pullback.arrays.promotion import ArrayLike, accumulating, inexact, operand, promote
from pullback.arrays.shortcuts import planned
from pullback.core import dtypes as dt
from pullback.core.devices import following
from pullback.core.primitive import Primitive
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, DTypeError, ShapeError
from pullback.ops import cumulative, scalar, views
from pullback.ops.assemble import concatenate, resized, span
from pullback.ops.elementwise import Elementwise
from pullback.ops.running import running_extreme

__all__ = [
    "cumlogsumexp",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
]


def _running(
    op: Primitive, x: ArrayLike, axis: int | None, dtype: dt.DTypeLike, initial: int | None
) -> Tensor:
    x, axis = flat_or_along(op.name, accumulating(x, dtype), axis)
    if x.dtype not in op.dtypes:
        raise DTypeError(f"{op.name}: dtype must be a number type; got {x.dtype}")
    y = op(x, axis=axis, reverse=False)
    if initial is None:
        return y
    with following([y]):
        first = views.broadcast(views.literal(initial, y.dtype), shape=resized(y.shape, axis, 1))
    return concatenate(first, y, axis=axis)


def _with_axis(name: str, x: ArrayLike, axis: int | None) -> Tensor:
    x = operand(x)
    if axis is None and x.ndim > 1:
        raise ShapeError(f"{name}: give an axis for {x.spec}, or flatten it first")
    return x  # type: ignore[no-any-return]


@planned
def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: dt.DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """The running sum along `axis`. With `include_initial` it starts with 0."""
    x = _with_axis("cumulative_sum", x, axis)
    return _running(cumulative.cumulative_sum, x, axis, dtype, 0 if include_initial else None)


@planned
def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: dt.DTypeLike = None, include_initial: bool = False
) -> Tensor:
    """The running product along `axis`. With `include_initial` it starts with 1."""
    x = _with_axis("cumulative_prod", x, axis)
    return _running(cumulative.cumulative_prod, x, axis, dtype, 1 if include_initial else None)


@planned
def cumsum(x: ArrayLike, /, axis: int | None = None, dtype: dt.DTypeLike = None) -> Tensor:
    """The running sum along `axis`; by default, of the flattened `x`."""
    return _running(cumulative.cumulative_sum, x, axis, dtype, None)


@planned
def cumprod(x: ArrayLike, /, axis: int | None = None, dtype: dt.DTypeLike = None) -> Tensor:
    """The running product along `axis`; by default, of the flattened `x`."""
    return _running(cumulative.cumulative_prod, x, axis, dtype, None)


def _so_far(name: str, by: Elementwise, x: ArrayLike, axis: int, reverse: bool) -> Tensor:
    (x,) = promote(name, inexact(x) if by is scalar.logaddexp else x, dtypes=by.dtypes)
    return running_extreme(x, axis=as_axis(name, axis, x.ndim), reverse=bool(reverse), by=by)


def cummax(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Tensor:
    """The largest element so far along `axis`. Ties share the derivative equally."""
    return _so_far("cummax", scalar.maximum, operand, axis, reverse)


def cummin(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Tensor:
    """The smallest element so far along `axis`. Ties share the derivative equally."""
    return _so_far("cummin", scalar.minimum, operand, axis, reverse)


def cumlogsumexp(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Tensor:
    """`log(cumsum(exp(x)))` along `axis`, without overflow."""
    return _so_far("cumlogsumexp", scalar.logaddexp, operand, axis, reverse)


@fusing()
def diff(
    x: ArrayLike, /, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> Tensor:
    """The `n`-th differences along `axis`, after joining `prepend` and `append` to its ends."""
    x, (n,) = operand(x), as_shape("diff", n)
    axis = as_axis("diff", axis, x.ndim)
    if n < 0:
        raise ArgumentError(f"diff: n must not be negative; got {n}")
    if n and (prepend is not None or append is not None):
        with following([x]):
            parts = promote("diff", *(part for part in (prepend, x, append) if part is not None))
            edge = resized(x.shape, axis, 1)
            x = concatenate(*(p if p.ndim else views.broadcast(p, shape=edge) for p in parts), axis=axis)
    for size in range(x.shape[axis], max(x.shape[axis] - n, 0), -1):
        later, earlier = span(x, axis, 1, size), span(x, axis, 0, size - 1)
        x = later != earlier if x.dtype is dt.bool_ else later - earlier
    return x  # type: ignore[no-any-return]
