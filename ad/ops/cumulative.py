"""Running sums and products along one axis. With `reverse`, they start from its end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pullback.core import dtypes as dt
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.ops import scalar, views
from pullback.ops.assemble import along_axis, concatenate, resized, span
from pullback.ops.elementwise import add_tangents


def widened(dtype: dt.DType) -> dt.DType:
    """The dtype to accumulate in: a running total in single precision drifts."""
    return dt.traits(dtype).accumulates_in if dt.is_inexact(dtype) else dtype


cumulative_sum = along_axis("cumulative_sum", dt.NUMBER)  # (x, axis, reverse)
cumulative_prod = along_axis("cumulative_prod", dt.NUMBER)
for _op in (cumulative_sum, cumulative_prod):
    _op.def_infer(lambda x, *, axis, reverse: x)
# (a, b, axis, reverse): h[i] = a[i] * h[i - 1] + b[i], from h[0] = b[0]. Zero times anything is zero.
# It closes the derivatives of a running product under both modes, and none of them divides.
recurrence = along_axis("recurrence", dt.INEXACT)
recurrence.def_infer(lambda a, b, *, axis, reverse: b)


def delayed(x: Tensor, fill: int, *, axis: int, reverse: bool) -> Tensor:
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
    lambda t, y, x, **params: recurrence(x, scalar.zmul(t[0], delayed(y, 1, **params)), **params)
)


@recurrence.def_jvp
def _recurrence_jvp(t: Sequence[Tensor | None], h: Tensor, a: Tensor, b: Tensor, **params: Any) -> Tensor:
    drift = None if t[0] is None else scalar.zmul(t[0], delayed(h, 0, **params))
    source = add_tangents(drift, t[1])
    assert source is not None
    return recurrence(a, source, **params)


@recurrence.def_transpose(1)
def _recurrence_transpose(ct: Tensor, a: Tensor, b: Spec, *, axis: int, reverse: bool) -> Tensor:
    back: dict[str, Any] = {"axis": axis, "reverse": not reverse}
    return recurrence(delayed(a.conj(), 0, **back), ct, **back)
