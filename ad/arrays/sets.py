"""The distinct elements of a tensor, in ascending order.

Their number is known only outside `jit`. With `size` the result has that length, cut short or padded with
`fill_value`, which by default is the least element.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

from pullback.arrays.cumulative import cumsum, diff
from pullback.arrays.elementwise import where
from pullback.arrays.fusing import fusing
from pullback.arrays.indexing import flat_or_along, in_dtype_of, take
from pullback.arrays.manipulation import moveaxis
from pullback.arrays.padding import pad
from pullback.arrays.promotion import ArrayLike, operand
from pullback.arrays.searching import nonzero
from pullback.arrays.selection import known
from pullback.arrays.sorting import argsort
from pullback.core.devices import following
from pullback.core.eager import EAGER, is_eager
from pullback.core.state import setting, state
from pullback.core.tensor import Tensor
from pullback.ops import views
from pullback.ops.assemble import resized
from pullback.ops.gather import gather, scatter_set

__all__ = ["unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"]


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


class _Runs:
    """The runs of equal elements in the sorted, flattened `x`; with an `axis`, of equal slices along it.

    With `size` there are that many runs, so no value is read. Those that `x` lacks are empty.
    """

    def __init__(
        self, name: str, x: ArrayLike, size: int | None, axis: int | None = None, equal_nan: bool = False
    ) -> None:
        x = operand(x)
        self._x, self._axis = flat_or_along(name, x, axis)
        self._length = length = self._x.shape[self._axis]
        self._shape = x.shape if axis is None else (length,)
        keys = known(self._x, name) if size is None else self._x.detach()
        with setting("trace", EAGER if size is None else state.trace), following([keys]):
            self._order, self._ranked, self._is_start = _ordered(keys, self._axis, equal_nan)
        self._size, self._is_padded = size, size is not None

    @cached_property
    def _starts(self) -> Tensor:
        with setting("trace", state.trace if self._is_padded else EAGER):
            return nonzero(self._is_start, size=self._size, fill_value=self._length)[0]

    def values(self, fill_value: ArrayLike) -> Tensor:
        if self._x.ndim == 1 and not self._is_padded and is_eager([self._x]):
            return self._ranked[self._is_start].ravel()
        across = resized((1,) * self._x.ndim, self._axis, self._starts.size)
        values = gather(self._x, views.reshaped(self.indices(), across), axis=self._axis, unique=False)
        if not self._is_padded or fill_value is None:
            return values
        filled = views.reshaped(self._starts < self._length, across)
        return where(filled, values, in_dtype_of("unique", values, fill_value, truncating=True))

    def indices(self) -> Tensor:
        """Where each run's first element is. An empty run repeats the first run's, as in JAX."""
        starts = where(self._starts < self._length, self._starts, 0) if self._is_padded else self._starts
        return gather(self._order, starts, axis=0, unique=not self._is_padded)

    def inverse(self) -> Tensor:
        return views.reshaped(_run_numbers(self._order, self._is_start), self._shape)

    def counts(self) -> Tensor:
        if not self._is_padded:
            return diff(self._starts, append=self._length)
        return diff(nonzero(self._is_start, size=self._starts.size + 1, fill_value=self._length)[0])


@fusing()
def _ordered(keys: Tensor, axis: int, equal_nan: bool) -> tuple[Tensor, Tensor, Tensor]:
    """What sorts the slices along `axis`, those as sorted rows, and which of them start a run."""
    rows = moveaxis(keys, axis, 0)
    rows = views.reshaped(rows, (len(rows), math.prod(rows.shape[1:])))
    order = _lexical_order(rows)
    ranked = take(rows, order, 0, mode="clip")
    differs = ranked[1:] != ranked[:-1]
    if equal_nan and rows.shape[1] == 1:
        differs &= ranked[:-1] == ranked[:-1]  # NaN comes last
    return order, ranked, pad(differs.any(1), (min(len(rows), 1), 0), constant_values=True)


@fusing()
def _run_numbers(order: Tensor, is_start: Tensor) -> Tensor:
    runs = cumsum(is_start) - 1
    return scatter_set(order, runs, runs, axis=0, unique=True)


def _lexical_order(rows: Tensor) -> Tensor:
    """What sorts the rows of a matrix by their first column, then by their second, and so on."""
    if not rows.shape[1]:
        return views.iota(size=rows.shape[0])
    order = argsort(rows[:, -1])
    for column in reversed(range(rows.shape[1] - 1)):
        step = argsort(gather(rows[:, column], order, axis=0, unique=True))
        order = gather(order, step, axis=0, unique=True)
    return order


def unique_values(x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike = None) -> Tensor:
    """The distinct elements. Each NaN is distinct, and the first of equal elements gets the derivative."""
    return _Runs("unique_values", x, size).values(fill_value)


def unique_counts(
    x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike = None
) -> UniqueCountsResult:
    """The distinct elements, and how often each occurs."""
    runs = _Runs("unique_counts", x, size)
    return UniqueCountsResult(runs.values(fill_value), runs.counts())


def unique_inverse(
    x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike = None
) -> UniqueInverseResult:
    """The distinct elements, and the indices into them that give `x`."""
    runs = _Runs("unique_inverse", x, size)
    return UniqueInverseResult(runs.values(fill_value), runs.inverse())


def unique_all(x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike = None) -> UniqueAllResult:
    """The distinct elements, where each first occurs, the indices that give `x`, and the counts."""
    runs = _Runs("unique_all", x, size)
    return UniqueAllResult(runs.values(fill_value), runs.indices(), runs.inverse(), runs.counts())


def unique(
    x: ArrayLike,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    size: int | None = None,
    fill_value: ArrayLike = None,
    sorted: bool = True,
) -> Tensor | tuple[Tensor, ...]:
    """NumPy's older form of `unique_all`; with `axis`, of the slices along it. The result is always sorted.

    It counts all NaN elements as one, unless `equal_nan` is false.
    """
    runs = _Runs("unique", x, size, axis, equal_nan)
    parts = (
        (return_index, runs.indices),
        (return_inverse, runs.inverse),
        (return_counts, runs.counts),
    )
    extras = [part() for wanted, part in parts if wanted]
    return (runs.values(fill_value), *extras) if extras else runs.values(fill_value)
