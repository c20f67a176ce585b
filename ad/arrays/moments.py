"""Means and spreads. `axis` and `where` are as in `reductions`."""

from __future__ import annotations

import math
from typing import Any, Literal, overload

import numpy as np

from pullback.arrays import elementwise as ew
from pullback.arrays.axes import Axes, as_axes
from pullback.arrays.creation import full_like
from pullback.arrays.fusing import fusing
from pullback.arrays.parts import by_parts
from pullback.arrays.promotion import ArrayLike, beside, convert, inexact, operand
from pullback.arrays.reductions import amax, numbers_in, sum, sum_of_squares
from pullback.core import dtypes as dt
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError
from pullback.ops import scalar, views
from pullback.ops.reduce import dropped
from pullback.ops.roots import kinked

__all__ = ["average", "mean", "nanmean", "std", "var"]


def _count(name: str, x: Tensor, axis: Axes, keepdims: bool, where: ArrayLike) -> Any:
    """How many elements each result is made from: an int, or with a mask a tensor."""
    if where is None:
        return math.prod([x.shape[a] for a in as_axes(name, axis, x.ndim)])
    mask = views.broadcasted(beside(where, x), x.shape)
    return convert(sum(convert(mask, dt.bool_), axis, keepdims=keepdims), dt.real_of(x.dtype))


@fusing()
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
    return convert(by_parts(ew.divide, sum(x, axis, keepdims=keepdims, where=where), count), x.dtype)


@overload
def average(
    x: ArrayLike,
    /,
    axis: Axes = ...,
    weights: ArrayLike = ...,
    returned: Literal[False] = ...,
    *,
    keepdims: bool = ...,
) -> Tensor: ...
@overload
def average(
    x: ArrayLike,
    /,
    axis: Axes = ...,
    weights: ArrayLike = ...,
    *,
    returned: Literal[True],
    keepdims: bool = ...,
) -> tuple[Tensor, Tensor]: ...
@fusing()
def average(
    x: ArrayLike,
    /,
    axis: Axes = None,
    weights: ArrayLike = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The mean with `weights`, which have the shape of `x` or of its `axis`; if `returned`, their sum too."""
    if weights is None:
        y = mean(x, axis, keepdims=keepdims)
        return (y, full_like(y, _count("average", operand(x), axis, keepdims, None))) if returned else y
    x, w = inexact(x), beside(weights, x)
    if w.shape != x.shape:
        axes = as_axes("average", axis, x.ndim)
        if w.shape != tuple(x.shape[a] for a in axes):
            raise ArgumentError(f"average: weights {w.spec} match neither {x.spec} nor its axis {axis}")
        w = views.transposed(w, [axes.index(a) for a in sorted(axes)])
        w = views.reshaped(w, [n if a in axes else 1 for a, n in enumerate(x.shape)])
    total = sum(w, axis, keepdims=keepdims)
    y = sum(x * w, axis, keepdims=keepdims) / total
    return (y, views.broadcasted(convert(total, y.dtype), y.shape)) if returned else y


def _deviations(x: Tensor, axis: Axes, where: ArrayLike, centre: ArrayLike) -> Tensor:
    """`x` less `centre` or its mean. A first mean is off by a rounding, which may dwarf the spread."""
    if centre is None:
        room = 2.0 ** x.size.bit_length()  # for the sum not to overflow
        x = x - mean(x.detach() * (1 / room), axis, keepdims=True, where=where) * room
        centre = mean(x, axis, keepdims=True, where=where)
    x = x - centre
    return x if where is None else ew.where(where, x, 0)


def _freedom(
    name: str, x: Tensor, axis: Axes, keepdims: bool, where: ArrayLike, ddof: Any, correction: Any
) -> Any:
    if correction is not None and (isinstance(ddof, Tensor) or ddof):
        raise ArgumentError(f"{name}: ddof and correction mean the same; pass one of them")
    lost = ddof if correction is None else correction
    lost = convert(operand(lost), dt.real_of(x.dtype)) if isinstance(lost, Tensor) else float(lost)
    count = _count(name, x, axis, keepdims, where) - lost
    return ew.maximum(count, 0.0) if isinstance(count, Tensor) else max(count, 0.0)


@fusing()
def var(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: dt.DTypeLike = None,
    *,
    ddof: float | Tensor = 0,
    correction: float | Tensor | None = None,
    mean: ArrayLike = None,
    keepdims: bool = False,
    where: ArrayLike = None,
) -> Tensor:
    """The variance over `axis`: squared deviations, summed, over their count less `correction` or `ddof`."""
    x = inexact(x, dtype)
    freedom = _freedom("var", x, axis, keepdims, where, ddof, correction)
    total = sum_of_squares(_deviations(x, axis, where, mean), axis, keepdims=keepdims)
    return _spread(total, freedom)


def _spread(total: Tensor, freedom: Any) -> Tensor:
    """`total / freedom`, and NaN where there is no degree of freedom."""
    return total / (
        freedom or math.nan if isinstance(freedom, float) else ew.where(freedom > 0, freedom, math.nan)
    )


@fusing()
def std(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: dt.DTypeLike = None,
    *,
    ddof: float | Tensor = 0,
    correction: float | Tensor | None = None,
    mean: ArrayLike = None,
    keepdims: bool = False,
    where: ArrayLike = None,
) -> Tensor:
    """The root of `var`, even where that overflows or underflows. Its derivative is 0 where it is 0."""
    x = inexact(x, dtype)
    freedom = _freedom("std", x, axis, True, where, ddof, correction)
    x = _deviations(x, axis, where, mean)
    scale = amax(ew.abs(x.detach()), axis, keepdims=True, initial=float(np.finfo(x.dtype).smallest_normal))
    total = sum_of_squares(by_parts(ew.divide, x, scale), axis, keepdims=True)
    root = scalar.sqrt(_spread(ew.where(total == 0, 0, total), freedom)) * scale
    root = kinked(root, x, square=lambda: _spread(sum_of_squares(x, axis, keepdims=True), freedom))
    return root if keepdims else views.reshaped(root, dropped(x.shape, as_axes("std", axis, x.ndim)))


@fusing()
def nanmean(
    x: ArrayLike,
    /,
    axis: Axes = None,
    dtype: dt.DTypeLike = None,
    *,
    keepdims: bool = False,
    where: ArrayLike = None,
) -> Tensor:
    """The mean of the elements that are not NaN."""
    x = operand(x)
    return mean(x, axis, dtype, keepdims=keepdims, where=numbers_in(x, where))
