"""Reductions, running sums, products and extremes, and linear recurrences."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np

from pullback.core import dtypes as dt
from pullback.core.dtypes import Array
from pullback.core.primitive import Rule
from pullback.core.spec import Shape, Spec
from pullback.cpu.tiers import eager_step
from pullback.ops import scalar
from pullback.ops.cumulative import widened
from pullback.ops.elementwise import Elementwise
from pullback.ops.higher_order import closed_program
from pullback.ops.reduce import dropped, kept
from pullback.ops.running import by_pairs

_SHORT_SUM = 64  # terms that keep single precision in any order
_SINCE_2_3 = np.lib.NumpyVersion(np.__version__) >= "2.3.0"
_SUMS_PAIRWISE = _SINCE_2_3  # before, only within each of its buffers
_AS_ARRAY = ... if _SINCE_2_3 else None  # as `out`, it spares a 0-d result the detour through a scalar
_WIDE_PLANE = 256  # elements, from which a call for each plane costs less than strided columns do
_NARROW, _MANY = 32, 1 << 12  # columns, and elements in all, at which joining rows pays


def reduction(ufunc: np.ufunc, x: Spec, *, axes: Shape, keepdims: bool) -> Rule:
    """It serves every size."""
    plain = _plain_reduction(ufunc, x, axes, keepdims)
    if ufunc is np.multiply or len(axes) == x.ndim:
        return plain
    order = (*axes, *dropped(tuple(range(x.ndim)), axes))
    wide = widened(x.dtype) if ufunc is np.add else x.dtype

    def run(a: Array) -> Any:
        """Down a few columns, NumPy would start its inner loop for each row. So rows are joined."""
        if a.size < _MANY or not (rows := a.transpose(order)).flags.c_contiguous:
            return plain(a)
        shape = (kept if keepdims else dropped)(a.shape, axes)
        if not 1 < (width := math.prod(shape)) < _NARROW:
            return plain(a)
        flat, joined = rows.reshape(-1), _WIDE_PLANE // width * width
        whole = flat.size // joined * joined
        totals = np.concatenate([ufunc.reduce(flat[:whole].reshape(-1, joined), 0, wide), flat[whole:]])
        return ufunc.reduce(totals.reshape(-1, width), 0, wide).astype(x.dtype).reshape(shape)

    return run


def _plain_reduction(ufunc: np.ufunc, x: Spec, axes: Shape, keepdims: bool) -> Rule:
    reduce: Rule = ufunc.reduce
    dtype, wide, is_sum = x.dtype, widened(x.dtype), ufunc is np.add
    if wide is dtype or not (is_sum or ufunc is np.multiply):
        return lambda a: reduce(a, axes, dtype, out=_AS_ARRAY, keepdims=keepdims)
    # NumPy sums pairwise only along contiguous memory.
    pairwise = _SUMS_PAIRWISE and min(axes, default=x.ndim) == x.ndim - len(axes)

    def run(a: Array) -> Any:
        if is_sum and (
            a.size <= _SHORT_SUM
            or (pairwise and a.flags.c_contiguous)
            or math.prod([a.shape[axis] for axis in axes]) <= _SHORT_SUM
        ):
            return reduce(a, axes, dtype, out=_AS_ARRAY, keepdims=keepdims)
        return reduce(a, axes, wide, None, keepdims).astype(dtype)

    return run


def cumulative(ufunc: np.ufunc, x: Spec, *, axis: int, reverse: bool) -> Rule:
    order = (*[slice(None)] * axis, slice(None, None, -1 if reverse else 1))
    wide = widened(x.dtype) if ufunc in (np.add, np.multiply) else x.dtype
    if math.prod(x.shape[axis + 1 :]) < _WIDE_PLANE:
        return lambda a: ufunc.accumulate(a[order], axis, wide)[order].astype(x.dtype, copy=False)

    def by_planes(a: dt.Array) -> dt.Array:  # NumPy would walk down each column in turn
        out = np.empty(x.shape, x.dtype)
        planes, results = (v[order].swapaxes(0, axis) for v in (a, out))
        results[0] = total = planes[0].astype(wide)
        for plane, result in zip(planes[1:], results[1:]):
            result[...] = ufunc(total, plane, out=total)
        return out

    return by_planes


def extreme(x: Spec, *, axis: int, reverse: bool, by: Elementwise) -> Rule:
    if by is not scalar.logaddexp:
        return cumulative(cast(np.ufunc, by.numpy), x, axis=axis, reverse=reverse)
    if x.shape[axis] < 2:
        return lambda a: a
    # In order, its roundings would add up.
    run = eager_step(closed_program(lambda a: [by_pairs(a, axis=axis, reverse=reverse, by=by)], [x]))
    return lambda a: run(a)[0]


def recurrence(a: Spec, b: Spec, *, axis: int, reverse: bool) -> Rule:
    step, wide, times = -1 if reverse else 1, widened(b.dtype), scalar.zmul.numpy

    def solve(a: dt.Array, h: dt.Array) -> None:
        """In place, by cyclic reduction: the odd terms obey a recurrence of half the length."""
        if (size := len(h)) > 1:
            h[1::2] += times(a[1::2], h[: size - 1 : 2])
            solve(times(a[1::2], a[: size - 1 : 2]), h[1::2])
            h[2::2] += times(a[2::2], h[1 : size - 1 : 2])

    def run(factors: dt.Array, terms: dt.Array) -> dt.Array:
        h = terms.astype(wide)
        solve(*(v.swapaxes(0, axis)[::step] for v in (factors.astype(wide, copy=False), h)))
        return h.astype(b.dtype, copy=False)

    return run
