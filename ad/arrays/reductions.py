"""Reductions. `axis` is an axis, a tuple of them, or None for all; `where` masks elements out."""

from __future__ import annotations

import builtins
import math
from typing import Any

import numpy as np

from pullback.arrays import elementwise as ew
from pullback.arrays.creation import full_like
from pullback.arrays.promotion import ArrayLike, Axes, as_axes, beside, convert, inexact, operand
from pullback.core import dtypes as dt
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError
from pullback.ops import views
from pullback.ops.reduce import Reduction, dropped, kept, reduce_max, reduce_min, reduce_prod, reduce_sum

__all__ = [
    "all",
    "allclose",
    "amax",
    "amin",
    "any",
    "array_equal",
    "average",
    "max",
    "mean",
    "min",
    "nanmax",
    "nanmean",
    "nanmin",
    "nansum",
    "prod",
    "ptp",
    "std",
    "sum",
    "sum_of_squares",
    "var",
]


def _reduce(
    op: Reduction, x: Tensor, axis: Axes, keepdims: bool, where: ArrayLike = None, identity: Any = None
) -> Tensor:
    axes = tuple(sorted(as_axes(op.name, axis, x.spec.ndim)))
    if where is not None:
        x = ew.where(views.broadcasted(beside(where, x), x.shape), x, identity)
    if identity is not None and not x.size:
        return full_like(x, identity, shape=(kept if keepdims else dropped)(x.shape, axes))
    return op(x, axes=axes, keepdims=bool(keepdims)) if axes else x.weakened(False)


_WIDENED = {"b": dt.int64, "i": dt.int64, "u": dt.uint64}


def _widened(x: ArrayLike, dtype: dt.DTypeLike) -> Tensor:
    x = operand(x)
    return convert(x, _WIDENED.get(x.spec.dtype.kind, x.spec.dtype) if dtype is None else dt.as_dtype(dtype))


def sum(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: dt.DTypeLike = None,
    *,
    keepdims: bool = False,
    where: ArrayLike = None,
) -> Tensor:
    """The sum over `axis`. Integers are summed in 64 bits."""
    return _reduce(reduce_sum, _widened(x, dtype), axis, keepdims, where, 0)


def prod(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: dt.DTypeLike = None,
    *,
    keepdims: bool = False,
    where: ArrayLike = None,
) -> Tensor:
    """The product over `axis`. Its derivatives are exact at zeros."""
    return _reduce(reduce_prod, _widened(x, dtype), axis, keepdims, where, 1)


def _extremum(op: Reduction, x: Tensor, axis: Axes, keepdims: bool, initial: Any, where: ArrayLike) -> Tensor:
    if initial is None:
        if where is not None:
            raise ArgumentError(f"{op.name}: where= may leave no element; pass initial= too")
        return _reduce(op, x, axis, keepdims)
    initial = (
        full_like(x, initial, shape=()) if type(initial) is not float or x.dtype.kind != "f" else initial
    )
    combine = ew.maximum if op is reduce_max else ew.minimum
    return combine(_reduce(op, x, axis, keepdims, where, initial), initial)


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


def any(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike = None) -> Tensor:
    """Whether some element over `axis` is not zero."""
    return _reduce(reduce_max, convert(operand(x), dt.bool_), axis, keepdims, where, False)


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
    return sum(ew.abs_squared(_widened(x, None)), axis, keepdims=keepdims)


def _count(name: str, x: Tensor, axis: Axes, keepdims: bool, where: ArrayLike) -> Any:
    """How many elements each result is made from: an int, or with a mask a tensor."""
    if where is None:
        return math.prod([x.shape[a] for a in as_axes(name, axis, x.ndim)])
    mask = views.broadcasted(beside(where, x), x.shape)
    return convert(sum(convert(mask, dt.bool_), axis, keepdims=keepdims), dt.real_of(x.dtype))


def mean(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: dt.DTypeLike = None,
    *,
    keepdims: bool = False,
    where: ArrayLike = None,
) -> Tensor:
    """The mean over `axis`; NaN if there is no element."""
    x = inexact(x) if dtype is None else convert(operand(x), dt.as_dtype(dtype))
    count = _count("mean", x, axis, keepdims, where)
    return convert(ew.by_parts(ew.divide, sum(x, axis, keepdims=keepdims, where=where), count), x.dtype)


def average(
    x: ArrayLike, /, axis: Axes = None, weights: ArrayLike = None, *, keepdims: bool = False
) -> Tensor:
    """The mean with `weights`, which have the shape of `x` or of its `axis`."""
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    x, w = inexact(x), beside(weights, x)
    if w.shape != x.shape:
        axes = as_axes("average", axis, x.ndim)
        if w.shape != tuple(x.shape[a] for a in axes):
            raise ArgumentError(f"average: weights {w.spec} match neither {x.spec} nor its axis {axis}")
        w = views.transposed(w, [axes.index(a) for a in sorted(axes)])
        w = views.reshaped(w, [n if a in axes else 1 for a, n in enumerate(x.shape)])
    return sum(x * w, axis, keepdims=keepdims) / sum(w, axis, keepdims=keepdims)


def _deviations(x: Tensor, axis: Axes, where: ArrayLike) -> Tensor:
    """`x` less its mean. The first mean is off by a rounding of `x`, which may dwarf the spread."""
    room = 2.0 ** x.size.bit_length()  # for the sum not to overflow
    x = x - mean(x.detach() * (1 / room), axis, keepdims=True, where=where) * room
    x = x - mean(x, axis, keepdims=True, where=where)
    return x if where is None else ew.where(where, x, 0)


def _freedom(
    name: str, x: Tensor, axis: Axes, keepdims: bool, where: ArrayLike, ddof: Any, correction: Any
) -> Any:
    if ddof and correction is not None:
        raise ArgumentError(f"{name}: ddof and correction mean the same; pass one of them")
    count = _count(name, x, axis, keepdims, where) - float(correction or ddof)
    return builtins.max(count, 0.0) if where is None else ew.maximum(count, 0.0)


def var(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: dt.DTypeLike = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    keepdims: bool = False,
    where: ArrayLike = None,
) -> Tensor:
    """The variance over `axis`: squared deviations, summed, over their count less `correction` or `ddof`."""
    x = inexact(x, dtype)
    freedom = _freedom("var", x, axis, keepdims, where, ddof, correction)
    total = sum_of_squares(_deviations(x, axis, where), axis, keepdims=keepdims)
    return _spread(total, freedom)


def _spread(total: Tensor, freedom: Any) -> Tensor:
    """`total / freedom`, and NaN where there is no degree of freedom."""
    return total / (
        freedom or math.nan if isinstance(freedom, float) else ew.where(freedom > 0, freedom, math.nan)
    )


def std(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: dt.DTypeLike = None,
    *,
    ddof: float = 0,
    correction: float | None = None,
    keepdims: bool = False,
    where: ArrayLike = None,
) -> Tensor:
    """The root of `var`, even where that overflows or underflows. Its derivative is 0 where it is 0."""
    x = inexact(x, dtype)
    freedom = _freedom("std", x, axis, True, where, ddof, correction)
    x = _deviations(x, axis, where)
    scale = max(ew.abs(x.detach()), axis, keepdims=True, initial=float(np.finfo(x.dtype).smallest_normal))
    total = sum_of_squares(ew.by_parts(ew.divide, x, scale), axis, keepdims=True)
    root = ew.sqrt(_spread(ew.where(total == 0, 0, total), freedom)) * scale
    return root if keepdims else views.reshaped(root, dropped(x.shape, as_axes("std", axis, x.ndim)))


def nansum(
    x: ArrayLike, /, axis: Axes = None, dtype: dt.DTypeLike = None, *, keepdims: bool = False
) -> Tensor:
    """The sum of the elements that are not NaN."""
    x = operand(x)
    return sum(x, axis, dtype, keepdims=keepdims, where=x == x)


def nanmean(
    x: ArrayLike, /, axis: Axes = None, dtype: dt.DTypeLike = None, *, keepdims: bool = False
) -> Tensor:
    """The mean of the elements that are not NaN."""
    x = operand(x)
    return mean(x, axis, dtype, keepdims=keepdims, where=x == x)


def _skipping_nan(op: Reduction, x: Tensor, axis: Axes, keepdims: bool, loser: float) -> Tensor:
    if x.dtype.kind != "f":
        return _reduce(op, x, axis, keepdims)
    best = _reduce(op, ew.where(x == x, x, loser), axis, keepdims)
    return ew.where(any(x == x, axis, keepdims=keepdims), best, math.nan)


def nanmax(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element that is not NaN."""
    return _skipping_nan(reduce_max, operand(x), axis, keepdims, -math.inf)


def nanmin(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element that is not NaN."""
    return _skipping_nan(reduce_min, operand(x), axis, keepdims, math.inf)
