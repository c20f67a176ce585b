"""The extreme so far along an axis, or its smooth form; and the last element of a running product."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.core import dtypes as dt
from pullback.core.tensor import Tensor
from pullback.ops import scalar
from pullback.ops.assemble import along_axis, concatenate, resized, span, update_slice
from pullback.ops.cumulative import cumulative_prod, recurrence
from pullback.ops.elementwise import Elementwise

# (x, axis, reverse, by), where `by` is the op `maximum`, `minimum` or `logaddexp`
running_extreme = along_axis("running_extreme", dt.ALL)
running_extreme.def_infer(lambda x, **_: x)


@running_extreme.def_small
@running_extreme.def_decomposition
def by_pairs(x: Tensor, *, axis: int, reverse: bool, by: Elementwise) -> Tensor:
    """Neighbours are combined, which gives the odd places by recursion, and those give the even."""
    if (size := x.shape[axis]) < 2:
        return x
    if reverse:
        flipped = by_pairs(span(x, axis, size - 1, -1, -1), axis=axis, reverse=False, by=by)
        return span(flipped, axis, size - 1, -1, -1)
    pairs = by(span(x, axis, 0, size - 1, 2), span(x, axis, 1, size, 2))
    odd = by_pairs(pairs, axis=axis, reverse=False, by=by)
    even = by(span(odd, axis, 0, (size - 1) // 2), span(x, axis, 2, size, 2))
    for first, part in (1, odd), (2, even):
        starts, steps = resized((0,) * x.ndim, axis, first), resized((1,) * x.ndim, axis, 2)
        x = update_slice(x, part, starts=starts, steps=steps) if part.size else x
    return x


def _weight(u: Tensor, y: Tensor, by: Elementwise) -> Tensor:
    """How much `u` counts in `y`. Where that is NaN everything does, and in `log(0)` nothing."""
    if by is not scalar.logaddexp:
        return (~(u < y if by is scalar.maximum else u > y)).astype(y.dtype)
    is_infinite = (u == y) & (y - y != 0)
    gap = scalar.where.lifted(is_infinite, 0, u - y)
    return scalar.where(is_infinite, (y.real > 0).astype(y.dtype), scalar.exp(gap))


@running_extreme.def_jvp
def _jvp(t: Sequence[Tensor], y: Tensor, x: Tensor, *, axis: int, reverse: bool, by: Elementwise) -> Tensor:
    """A weighted mean of the tangents so far, in which ties count alike."""
    if (size := x.shape[axis]) < 2:
        return t[0]
    parts = (
        (span(y, axis, 1, size), span(y, axis, size - 1, size))
        if reverse
        else (span(y, axis, 0, 1), span(y, axis, 0, size - 1))
    )
    kept, own = _weight(concatenate(*parts, axis=axis), y, by), _weight(x, y, by)
    total, weights = (
        recurrence(kept, terms, axis=axis, reverse=reverse) for terms in (scalar.zmul(t[0], own), own)
    )
    return scalar.zdiv(total, scalar.where.lifted(weights == 0, 1, weights))


# (x, axis): the product, as an axis of size 1. No partial product overflows unless a running one does.
whole_product = along_axis("whole_product", dt.INEXACT)
whole_product.def_infer(lambda x, *, axis: x.with_shape(resized(x.shape, axis, 1)))
whole_product.def_decomposition(
    lambda x, *, axis: span(
        cumulative_prod(x, axis=axis, reverse=False), axis, x.shape[axis] - 1, x.shape[axis]
    )
)
