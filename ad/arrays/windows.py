"""Blocks at positions that may be traced, and windows that slide."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from pullback.arrays import moments, reductions
from pullback.arrays.axes import Axes, as_axes, as_shape
from pullback.arrays.fusing import fusing
from pullback.arrays.indexing import in_dtype_of
from pullback.arrays.padding import pad, pairs_per_axis
from pullback.arrays.promotion import ArrayLike, convert, operand
from pullback.arrays.selection import as_indices
from pullback.core import dtypes as dt
from pullback.core.devices import following
from pullback.core.failure import Failure
from pullback.core.spec import Shape
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, IndexingError, ShapeError
from pullback.ops import pooling, scalar, views
from pullback.ops.assemble import coordinate, span, update_slice
from pullback.ops.gather import gather, scatter_set
from pullback.ops.guard import guard
from pullback.ops.windows import windows

__all__ = ["dynamic_slice", "dynamic_update_slice", "reduce_window", "sliding_window_view"]

Sizes = int | Sequence[int]

_REDUCERS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "sum": reductions.sum,
    "mean": moments.mean,
    "prod": reductions.prod,
    "max": reductions.max,
    "min": reductions.min,
}


class _Block:
    """Where a block of `sizes` lies in `x`. Each start is an int, or a tensor that is checked by a guard."""

    def __init__(self, name: str, x: Tensor, starts: Any, sizes: Shape) -> None:
        starts = list(starts) if np.iterable(starts) else [starts]
        if not len(starts) == len(sizes) == x.ndim or not all(0 <= m <= n for m, n in zip(sizes, x.shape)):
            raise ShapeError(
                f"{name}: {x.spec} needs a start for each axis and a block that fits in it; "
                f"got {len(starts)} starts and shape {sizes}"
            )
        self.sizes, self.fixed = sizes, dict.fromkeys(range(x.ndim), 0)
        self.moving: dict[int, Tensor] = {}
        self._checks: list[tuple[Tensor, Failure, Tensor]] = []
        for axis, (given, size, length) in enumerate(zip(starts, sizes, x.shape)):
            given = as_indices(name, x, given)
            if given.ndim or dt.is_bool(given.dtype):
                raise IndexingError(
                    f"{name}: each start must be one integer; got {given.dtype}{list(given.shape)}"
                )
            where = f"axis {axis} of size {length}"
            failure = Failure(IndexingError, f"{name}: {size} elements from index {{detail}} leave {where}")
            if isinstance(given, Tensor):
                given = convert(given, dt.int64)
                start = scalar.where(given < 0, given + length, given)
                self._checks.append((convert(start, dt.uint64) > length - size, failure, given))
                if size < length:
                    self.moving[axis] = start
                    del self.fixed[axis]
            else:
                self.fixed[axis] = int(given) + length * bool(given < 0)
                if not 0 <= self.fixed[axis] <= length - size:
                    failure.report(int(given))

    def guarded(self, values: Tensor) -> Tensor:
        for bad, failure, given in self._checks:
            values = guard(values, bad, failure, given)
        return values

    def index(self, axis: int) -> Tensor:
        return coordinate(self.sizes, axis) + self.guarded(self.moving[axis])

    def cuts(self, x: Tensor) -> list[Tensor]:
        """`x` cut along the fixed axes, and then along each moving one in turn."""
        for axis, start in self.fixed.items():
            x = span(x, axis, start, start + self.sizes[axis])
        cuts = [x]
        for axis in self.moving:
            cuts.append(gather(cuts[-1], self.index(axis), axis=axis, unique=True))
        return cuts


def dynamic_slice(x: ArrayLike, start_indices: Any, slice_sizes: Sizes, /) -> Tensor:
    """The block of shape `slice_sizes` at `start_indices`, which may be traced. It must lie within `x`."""
    x = operand(x)
    with following([x]):
        block = _Block("dynamic_slice", x, start_indices, as_shape("dynamic_slice", slice_sizes))
        return block.guarded(block.cuts(x)[-1])


def dynamic_update_slice(x: ArrayLike, update: ArrayLike, start_indices: Any, /) -> Tensor:
    """`x` with `update` as the block at `start_indices`, which may be traced. It must lie within `x`."""
    name, x = "dynamic_update_slice", operand(x)
    with following([x]):
        part = in_dtype_of(name, x, update, truncating=False)
        block = _Block(name, x, start_indices, part.shape)
        part = block.guarded(part)
        for axis, around in reversed(list(zip(block.moving, block.cuts(x)))):
            part = scatter_set(block.index(axis), around, part, axis=axis, unique=True)
        if block.moving and part.shape == x.shape:
            return part
        starts = tuple(block.fixed.get(axis, 0) for axis in range(x.ndim))
        return update_slice(x, part, starts=starts, steps=(1,) * x.ndim)


def _per_axis(
    name: str, x: Tensor, window_shape: Sizes, axis: Axes, step: Sizes
) -> tuple[Shape, Shape, Shape]:
    axes, sizes, steps = as_axes(name, axis, x.ndim), as_shape(name, window_shape), as_shape(name, step)
    steps = steps * len(axes) if len(steps) == 1 else steps
    if not len(axes) == len(sizes) == len(steps):
        raise ShapeError(f"{name}: axes {axes} need a window size and a step each; got {sizes} and {steps}")
    if min(sizes + steps, default=1) < 1:
        raise ArgumentError(f"{name}: window sizes and steps must be at least 1; got {sizes} and {steps}")
    return axes, sizes, steps


def _slid(name: str, x: Tensor, axes: Shape, sizes: Shape, steps: Shape) -> Tensor:
    if any(size > x.shape[axis] for axis, size in zip(axes, sizes)):
        raise ShapeError(f"{name}: a window of {sizes} does not fit in axes {axes} of {x.spec}; pad it first")
    steps = tuple(min(step, x.shape[axis]) for axis, step in zip(axes, steps))  # any longer step is alike
    return windows(x, axes=axes, sizes=sizes, steps=steps) if axes else x


def sliding_window_view(
    x: ArrayLike, /, window_shape: Sizes, axis: Axes = None, *, step: Sizes = 1
) -> Tensor:
    """Every `step`-th window along `axis`; by default, along all. New last axes run through each window."""
    name, x = "sliding_window_view", operand(x)
    return _slid(name, x, *_per_axis(name, x, window_shape, axis, step))


def _identity(reducer: str, dtype: dt.DType) -> Any:
    return pooling.lowest(dtype, reducer == "max") if reducer in ("max", "min") else int(reducer == "prod")


def _pooled(shape: Shape, axes: Shape, sizes: Shape, steps: Shape, widths: dict[int, Any]) -> pooling.Axes:
    found = list(map(pooling.Pooled.plain, shape))
    for axis, size, step in zip(axes, sizes, steps):
        count = (shape[axis] + sum(widths[axis]) - size) // step + 1
        found[axis] = pooling.Pooled(shape[axis], size, count, step if count > 1 else 1, widths[axis][0])
    return tuple(found)


@fusing(derivatives=True)
def reduce_window(
    x: ArrayLike,
    reducer: Literal["sum", "mean", "prod", "max", "min"],
    /,
    window_shape: Sizes,
    axis: Axes = None,
    *,
    step: Sizes = 1,
    padding: Any = 0,
) -> Tensor:
    """Reduces each window of `sliding_window_view`: a moving sum, or pooling.

    `padding` lets windows overhang the ends. It is as `pad_width` for the chosen axes, or "same" for
    `ceil(size / step)` results. What overhangs takes no part, even in a mean.
    """
    name, x = "reduce_window", operand(x)
    if reducer not in list(_REDUCERS):
        raise ArgumentError(f"{name}: reducer must be 'sum', 'mean', 'prod', 'max' or 'min'; got {reducer!r}")
    axes, sizes, steps = _per_axis(name, x, window_shape, axis, step)
    if isinstance(padding, str) and padding == "same":
        totals = [
            max((-(-x.shape[a] // k) - 1) * k + n - x.shape[a], 0) for a, n, k in zip(axes, sizes, steps)
        ]
        padding = [(total // 2, total - total // 2) for total in totals]
    widths = dict(zip(axes, pairs_per_axis(name, padding, len(axes))))
    pooled = _pooled(x.shape, axes, sizes, steps, widths)
    if pooling.is_small(pooled):
        if reducer in ("max", "min") and x.dtype in dt.ORDERED:
            return pooling.pool(x, axes=pooled, largest=reducer == "max")
        has_nan = reducer == "mean" and any(axis.has_empty_window for axis in pooled)
        if reducer in ("sum", "mean") and dt.is_float(x.dtype) and not has_nan:
            return pooling.pool_pick(x, axes=pooled, mean=reducer == "mean")

    def reduced(values: Tensor, how: str) -> Tensor:
        margins = [widths.get(a, (0, 0)) for a in range(x.ndim)]
        padded = pad(values, margins, constant_values=_identity(how, values.dtype))
        inside = tuple(range(x.ndim, x.ndim + len(axes)))
        return _REDUCERS[how](_slid(name, padded, axes, sizes, steps), inside)

    if reducer != "mean" or not any(map(any, widths.values())):
        return reduced(x, reducer)
    with following([x]):
        shape = tuple(size if a in axes else 1 for a, size in enumerate(x.shape))
        counts = reduced(views.broadcast(views.literal(1, dt.int64), shape=shape), "sum")
    sums = reduced(x, "sum")
    return sums / convert(counts, dt.real_of(sums.dtype))
