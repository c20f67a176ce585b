"""Reductions. `axis` is an axis, a tuple of them, or None for all; `where` masks elements out."""

from __future__ import annotations

import math
from typing import Any

from pullback.arrays import elementwise as ew
from pullback.arrays.axes import Axes, as_axes
from pullback.arrays.creation import full_like
from pullback.arrays.fusing import fusing
from pullback.arrays.indexing import in_dtype_of
from pullback.arrays.parts import abs_squared
from pullback.arrays.promotion import ArrayLike, accumulating, beside, convert, operand
from pullback.arrays.shortcuts import planned
from pullback.core import dtypes as dt
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, ShapeError
from pullback.ops import views
from pullback.ops.reduce import Reduction, dropped, kept, reduce_max, reduce_min, reduce_prod, reduce_sum

__all__ = [
    "all",
    "allclose",
    "amax",
    "amin",
    "any",
    "array_equal",
    "max",
    "min",
    "nanmax",
    "nanmin",
    "nansum",
    "prod",
    "ptp",
    "sum",
    "sum_of_squares",
]


def _reduce(
    op: Reduction, x: Tensor, axis: Axes, keepdims: bool, where: ArrayLike = None, identity: Any = None
) -> Tensor:
    axes = tuple(range(x.spec.ndim) if axis is None else sorted(as_axes(op.name, axis, x.spec.ndim)))
    if where is not None:
        x = ew.where(views.broadcasted(beside(where, x), x.shape), x, identity)
    if identity is not None and not x.spec.size:
        filled = full_like(x, identity, shape=(kept if keepdims else dropped)(x.shape, axes))
        if axes and x.derivative_order and dt.is_inexact(x.dtype):  # an empty sum keeps it on the tape
            return filled + reduce_sum(x, axes=axes, keepdims=bool(keepdims))
        return filled
    return op(x, axes=axes, keepdims=bool(keepdims)) if axes else x


def _initial(name: str, x: Tensor, initial: ArrayLike) -> Tensor:
    """`initial` as one value of the dtype of `x`."""
    value = in_dtype_of(name, x, initial, truncating=True)
    if value.ndim:
        raise ShapeError(f"{name}: initial must be one value; got {value.spec}")
    return value


@planned
def sum(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: dt.DTypeLike = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Tensor:
    """The sum over `axis`, plus `initial`. Integers are summed in 64 bits."""
    total = _reduce(reduce_sum, accumulating(x, dtype), axis, keepdims, where, 0)
    return total if initial is None else total + _initial("sum", total, initial)


@planned
def prod(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: dt.DTypeLike = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Tensor:
    """The product over `axis`, times `initial`. Its derivatives are exact at zeros."""
    total = _reduce(reduce_prod, accumulating(x, dtype), axis, keepdims, where, 1)
    return total if initial is None else total * _initial("prod", total, initial)


def _extremum(op: Reduction, x: Tensor, axis: Axes, keepdims: bool, initial: Any, where: ArrayLike) -> Tensor:
    if initial is None:
        if where is not None:
            raise ArgumentError(f"{op.name}: where= may leave no element; pass initial= too")
        return _reduce(op, x, axis, keepdims)
    initial = (
        full_like(x, initial, shape=()) if type(initial) is not float or not dt.is_float(x.dtype) else initial
    )
    combine = ew.maximum if op is reduce_max else ew.minimum
    return combine(_reduce(op, x, axis, keepdims, where, initial), initial)


@planned
def max(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = None,
) -> Tensor:
    """The largest element over `axis`, and at least `initial`. Ties share the derivative equally."""
    return _extremum(reduce_max, operand(x), axis, keepdims, initial, where)


@planned
def min(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = None,
) -> Tensor:
    """The smallest element over `axis`, and at most `initial`. Ties share the derivative equally."""
    return _extremum(reduce_min, operand(x), axis, keepdims, initial, where)


amax, amin = max, min


def ptp(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element less the smallest."""
    return max(x, axis, keepdims=keepdims) - min(x, axis, keepdims=keepdims)


@planned
def any(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike = None) -> Tensor:
    """Whether some element over `axis` is not zero."""
    return _reduce(reduce_max, convert(operand(x), dt.bool_), axis, keepdims, where, False)


@planned
def all(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike = None) -> Tensor:
    """Whether no element over `axis` is zero."""
    return _reduce(reduce_min, convert(operand(x), dt.bool_), axis, keepdims, where, True)


def allclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `isclose` holds everywhere, as a 0-d tensor."""
    return all(ew.isclose(a, b, rtol, atol, equal_nan))


def array_equal(a: ArrayLike, b: ArrayLike, equal_nan: bool = False) -> Tensor:
    """Whether shapes and elements are equal, as a 0-d tensor."""
    a, b = beside(a, b), beside(b, a)
    if a.shape != b.shape:
        return full_like(a, False, dt.bool_, shape=())
    return all((a == b) | ((a != a) & (b != b)) if equal_nan else a == b)


def sum_of_squares(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum of `abs(x) ** 2` over `axis`. Unlike that formula, it has its true Hessian at zero."""
    return sum(abs_squared(accumulating(x, None)), axis, keepdims=keepdims)


def numbers_in(x: Tensor, where: ArrayLike) -> Tensor:
    """The mask of the elements that are not NaN, and that `where` keeps."""
    return x == x if where is None else ew.logical_and(x == x, where)


@fusing()
def nansum(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: dt.DTypeLike = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Tensor:
    """The sum of the elements that are not NaN."""
    x = operand(x)
    return sum(x, axis, dtype, keepdims=keepdims, initial=initial, where=numbers_in(x, where))


def _skipping_nan(
    op: Reduction, x: Tensor, axis: Axes, keepdims: bool, initial: ArrayLike, where: ArrayLike
) -> Tensor:
    if not dt.is_float(x.dtype) or (initial is None and where is not None):
        return _extremum(op, x, axis, keepdims, initial, where)
    if initial is not None:
        return _extremum(op, x, axis, keepdims, initial, numbers_in(x, where))
    best = _reduce(op, ew.where(x == x, x, -math.inf if op is reduce_max else math.inf), axis, keepdims)
    return ew.where(any(x == x, axis, keepdims=keepdims), best, math.nan)


@fusing()
def nanmax(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = None,
) -> Tensor:
    """The largest element that is not NaN."""
    return _skipping_nan(reduce_max, operand(x), axis, keepdims, initial, where)


@fusing()
def nanmin(
    x: ArrayLike,
    /,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = None,
) -> Tensor:
    """The smallest element that is not NaN."""
    return _skipping_nan(reduce_min, operand(x), axis, keepdims, initial, where)
