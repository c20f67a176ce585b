"""Growing a tensor with copies of its elements, or with constants."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from pullback.arrays.axes import as_shape
from pullback.arrays.fusing import fusing
from pullback.arrays.indexing import flat_or_along, in_dtype_of
from pullback.arrays.promotion import ArrayLike, beside, convert, operand
from pullback.arrays.selection import as_indices, as_tensor, known
from pullback.core import dtypes as dt
from pullback.core.devices import following
from pullback.core.eager import EAGER
from pullback.core.failure import Failure
from pullback.core.state import setting
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, DTypeError, ShapeError
from pullback.ops import scalar, views
from pullback.ops.assemble import concatenate, coordinate, resized, update_slice
from pullback.ops.cumulative import cumulative_sum
from pullback.ops.gather import gather
from pullback.ops.guard import guard
from pullback.ops.reduce import reduce_sum
from pullback.ops.sort import searchsorted

__all__ = ["pad", "repeat"]


def pairs_per_axis(name: str, widths: Any, ndim: int) -> list[tuple[int, int]]:
    """One width, one pair or a pair per axis, as a pair per axis."""
    try:
        array = np.broadcast_to(widths if ndim else 0, (ndim, 2))
    except ValueError:
        raise ShapeError(f"{name}: give one width, one pair, or {ndim} pairs; got {widths!r}") from None
    if not dt.is_integer(array.dtype):
        raise DTypeError(f"{name}: widths must be integers; got {widths!r}")
    if (array < 0).any():
        raise ArgumentError(f"{name}: widths must not be negative; got {widths!r}. Slice to crop")
    return [(before, after) for before, after in array.tolist()]


def _folded(i: Tensor, period: int, mirror: int) -> Tensor:
    i = i % period
    return scalar.minimum(i, mirror - i)


# From positions that may lie outside an axis of `n` elements, the ones that they copy.
_SOURCES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "edge": lambda i, n: i,  # `gather` clamps
    "wrap": lambda i, n: i % n,
    "reflect": lambda i, n: _folded(i, max(2 * n - 2, 1), 2 * n - 2),
    "symmetric": lambda i, n: _folded(i, 2 * n, 2 * n - 1),
}


@fusing()
def pad(
    x: ArrayLike,
    /,
    pad_width: Any,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: ArrayLike = 0,
) -> Tensor:
    """`x` with margins. `pad_width` and `constant_values` are one value, one pair, or a pair per axis."""
    x = operand(x)
    widths = pairs_per_axis("pad", pad_width, x.ndim)
    if mode != "constant" and mode not in list(_SOURCES):
        raise ArgumentError(f"pad: mode must be one of constant, {', '.join(_SOURCES)}; got {mode!r}")
    with following([x]):
        if mode == "constant":
            return _with_constants(x, widths, in_dtype_of("pad", x, constant_values, truncating=True))
        for axis, (size, (before, after)) in enumerate(zip(x.shape, widths)):
            if before or after:
                if not size:
                    raise ShapeError(
                        f"pad: axis {axis} of {x.spec} has no element to copy; use mode='constant'"
                    )
                places = coordinate(resized(x.shape, axis, before + size + after), axis) - before
                x = gather(x, _SOURCES[mode](places, size), axis=axis, unique=False)
    return x  # type: ignore[no-any-return]


def _with_constants(x: Tensor, widths: list[tuple[int, int]], values: Tensor) -> Tensor:
    if values.ndim > 2 or any(n not in (1, m) for n, m in zip(values.shape[::-1], (2, x.ndim))):
        raise ShapeError(
            f"pad: constant_values must be one value, one pair or {x.ndim} pairs; got {values.spec}"
        )
    if not any(map(any, widths)):
        return x
    if not values.ndim:
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths))
        starts = tuple(before for before, _ in widths)
        return update_slice(views.broadcast(values, shape=shape), x, starts=starts, steps=(1,) * x.ndim)
    values = views.broadcasted(values, (x.ndim, 2))
    for axis, pair in enumerate(widths):
        before, after = (
            views.broadcast(values[axis, i], shape=resized(x.shape, axis, n)) for i, n in enumerate(pair)
        )
        x = concatenate(before, x, after, axis=axis)
    return x


_NEGATIVE = Failure(ArgumentError, "repeat: repeats must not be negative; got {detail}")


@fusing()
def repeat(
    x: ArrayLike,
    /,
    repeats: ArrayLike,
    axis: int | None = None,
    *,
    size: int | None = None,
    total_repeat_length: int | None = None,
) -> Tensor:
    """Each element along `axis`, `repeats` times; by default, of the flattened `x`.

    With `size`, the axis has that length, cut short or padded with the last element, and `repeats` may
    be traced. `total_repeat_length` is JAX's name for it.
    """
    size = total_repeat_length if size is None else size
    x, axis = flat_or_along("repeat", beside(x, repeats), axis)
    length = x.shape[axis]
    try:
        counts = as_indices("repeat", x, repeats)
    except IndexError:
        raise DTypeError(f"repeat: repeats must be integers; got {repeats!r}") from None
    if counts.shape not in ((), (1,), (length,)):
        raise ShapeError(
            f"repeat: give one count, or one for each of {length} elements; got shape {counts.shape}"
        )
    if not isinstance(counts, Tensor):
        if (counts < 0).any():
            _NEGATIVE.report(int(counts.min()))
        if size is None and counts.size == 1:
            outer, times, inner = (
                math.prod(x.shape[: axis + 1]),
                int(counts.item()),
                math.prod(x.shape[axis + 1 :]),
            )
            copies = views.broadcasted(views.reshaped(x, (outer, 1, inner)), (outer, times, inner))
            return views.reshaped(copies, resized(x.shape, axis, length * times))
        size = int(counts.sum()) if size is None else size
    with following([x, counts]):
        if size is None:
            with setting("trace", EAGER):
                ends, total = _ends(known(as_tensor(counts), "repeat"), length)
                size = max(0, int(total))
        else:
            ends, _ = _ends(as_tensor(counts), length)
        (size,) = as_shape("repeat", size)
        sources = searchsorted(ends, views.iota(size=size), right=True)
        return gather(x, views.reshaped(sources, resized((1,) * x.ndim, axis, size)), axis=axis, unique=False)


@fusing()
def _ends(counts: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Where the copies of each element end, and where all do."""
    counts = convert(counts, dt.int64)
    counts = views.broadcasted(guard(counts, counts < 0, _NEGATIVE, counts), (length,))
    return cumulative_sum(counts, axis=0, reverse=False), reduce_sum(counts, axes=(0,), keepdims=False)
