"""Running sums and products along one axis. With `reverse`, they start from its end."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pullback.core import dtypes as dt
from pullback.core.engine import BackendKind
from pullback.core.primitive import Primitive, Rule
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.ops import core, scalar, views
from pullback.ops.assemble import along_axis, concatenate, resized, span
from pullback.ops.elementwise import add_tangents


def widened(dtype: dt.DType) -> dt.DType:
    """The dtype to accumulate in: a running total in single precision drifts."""
    return dt.as_dtype(np.promote_types(dtype, dt.float64)) if dtype.kind in "fc" else dtype


def _cumulative(name: str, ufunc: np.ufunc) -> Primitive:
    op = along_axis(name, dt.NUMBER)  # (x, axis, reverse)
    op.def_infer(lambda x, *, axis, reverse: x)

    @core.implement(op, BackendKind.CPU)
    def plan(x: Spec, *, axis: int, reverse: bool) -> Rule:
        order, wide = (*[slice(None)] * axis, slice(None, None, -1 if reverse else 1)), widened(x.dtype)
        if math.prod(x.shape[axis + 1 :]) < 256:
            return lambda a: ufunc.accumulate(a[order], axis, wide)[order].astype(x.dtype, copy=False)

        def by_planes(a: dt.Array) -> dt.Array:  # NumPy would walk down each column in turn
            out = np.empty(x.shape, x.dtype)
            planes, results = (v[order].swapaxes(0, axis) for v in (a, out))
            results[0] = total = planes[0].astype(wide)
            for plane, result in zip(planes[1:], results[1:]):
                result[...] = ufunc(total, plane, out=total)
            return out

        return by_planes

    return op


cumulative_sum = _cumulative("cumulative_sum", np.add)
cumulative_prod = _cumulative("cumulative_prod", np.multiply)
# (a, b, axis, reverse): h[i] = a[i] * h[i - 1] + b[i], from h[0] = b[0]. Zero times anything is zero.
# It closes the derivatives of a running product under both modes, and none of them divides.
recurrence = along_axis("recurrence", dt.INEXACT)
recurrence.def_infer(lambda a, b, *, axis, reverse: b)


def _delayed(x: Tensor, fill: int, *, axis: int, reverse: bool) -> Tensor:
    """`x` moved one step in the direction of the scan, with `fill` in the place that opens."""
    if not (size := x.shape[axis]):
        return x
    first = views.broadcast(views.literal(fill, x.dtype), shape=resized(x.shape, axis, 1))
    parts = (span(x, axis, 1, size), first) if reverse else (first, span(x, axis, 0, size - 1))
    return concatenate(*parts, axis=axis)


cumulative_sum.def_transpose(0)(
    lambda ct, x, *, axis, reverse: cumulative_sum(ct, axis=axis, reverse=not reverse)
)
cumulative_prod.def_jvp(
    lambda t, y, x, **params: recurrence(x, scalar.zmul(t[0], _delayed(y, 1, **params)), **params)
)


@recurrence.def_jvp
def _recurrence_jvp(t: Any, h: Tensor, a: Tensor, b: Tensor, **params: Any) -> Tensor:
    drift = None if t[0] is None else scalar.zmul(t[0], _delayed(h, 0, **params))
    source = add_tangents(drift, t[1])
    assert source is not None
    return recurrence(a, source, **params)


@recurrence.def_transpose(1)
def _recurrence_transpose(ct: Tensor, a: Tensor, b: Spec, *, axis: int, reverse: bool) -> Tensor:
    back: dict[str, Any] = {"axis": axis, "reverse": not reverse}
    return recurrence(_delayed(a.conj(), 0, **back), ct, **back)


@core.implement(recurrence, BackendKind.CPU)
def _recurrence_plan(a: Spec, b: Spec, *, axis: int, reverse: bool) -> Rule:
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
