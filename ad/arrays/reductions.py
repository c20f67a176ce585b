"""Reductions."""

from __future__ import annotations

import math

from pullback.arrays.promotion import ArrayLike, Axes, as_axes, convert, operand
from pullback.core import dtypes as dt
from pullback.core.tensor import Tensor
from pullback.ops.reduce import Reduction, reduce_max, reduce_min, reduce_prod, reduce_sum

__all__ = ["max", "mean", "min", "prod", "sum"]


def _reduce(op: Reduction, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = tuple(sorted(as_axes(op.name, axis, x.ndim)))
    return op(x, axes=axes, keepdims=bool(keepdims)) if axes else x


def _widened(x: ArrayLike, dtype: dt.DTypeLike) -> Tensor:
    x = operand(x)
    default = {"b": dt.int64, "i": dt.int64, "u": dt.uint64}.get(x.dtype.kind, x.dtype)
    return convert(x, default if dtype is None else dt.as_dtype(dtype))


def sum(x: ArrayLike, /, axis: Axes = None, dtype: dt.DTypeLike = None, *, keepdims: bool = False) -> Tensor:
    """The sum over `axis`."""
    return _reduce(reduce_sum, _widened(x, dtype), axis, keepdims)


def prod(x: ArrayLike, /, axis: Axes = None, dtype: dt.DTypeLike = None, *, keepdims: bool = False) -> Tensor:
    """The product over `axis`. Its derivatives are exact at zeros."""
    return _reduce(reduce_prod, _widened(x, dtype), axis, keepdims)


def max(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`. Ties share the derivative equally."""
    return _reduce(reduce_max, operand(x), axis, keepdims)


def min(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`. Ties share the derivative equally."""
    return _reduce(reduce_min, operand(x), axis, keepdims)


def mean(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean over `axis`."""
    x = operand(x)
    return sum(x, axis, keepdims=keepdims) / math.prod(x.shape[a] for a in as_axes("mean", axis, x.ndim))
