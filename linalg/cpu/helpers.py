"""The steps of a script for which LAPACK has no routine: each in NumPy, and beside that as generated code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from pullback.extend import DType, is_complex, native
from pullback.linalg.cpu import lanes
from pullback.linalg.cpu.numbers import Matrix, Number
from pullback.linalg.cpu.script import Helper

Array: TypeAlias = NDArray[Any]
Builder = native.Builder
Value = native.Value
X = TypeVar("X", Array, Value)

PANEL = 64  # the columns that LAPACK works on at once, given the room


def _helper(numpy: Callable[..., object]) -> Callable[[Callable[..., None]], Helper]:
    """Decorates the function that writes what `numpy` does."""
    return functools.partial(Helper, numpy)


def _index(x: Matrix, i: Value) -> Value:
    return x[0, i].real.astype(i.dtype)


# Indices


@_helper(lambda x, number: np.add(x, number, out=x))
def add(b: Builder, x: Matrix, number: Value) -> None:
    with b.loop(0, x.columns) as i:
        x[0, i] = _index(x, i) + number


def _follow_swaps(pivots: Array, order: Array) -> None:
    """Loops over the matrices or over the steps, whichever are fewer."""
    size, swaps = order.shape[-1], pivots[:, 0, : order.shape[-1]]
    swaps = np.where((swaps >= 0) & (swaps < size), swaps, np.arange(swaps.shape[1]))
    if len(swaps) < swaps.shape[1]:
        for out, steps in zip(order, swaps.tolist()):
            rows = list(range(size))
            for i, other in enumerate(steps):
                rows[i], rows[other] = rows[other], rows[i]
            out[0] = rows
    else:
        order[:] = np.arange(size)
        for i, other in enumerate(swaps.T):
            _exchange(order[:, 0], i, other)


def _exchange(x: Array, i: int, others: Array) -> None:
    """In each item of a stack, row `i` with its own other row."""
    each = np.arange(len(x))
    x[:, i], x[each, others] = x[each, others], x[:, i].copy()


@_helper(_follow_swaps)
def follow_swaps(b: Builder, pivots: Matrix, order: Matrix) -> None:
    """The permutation that the swaps make. A pivot out of range swaps nothing."""
    with b.loop(0, order.columns) as i:
        order[0, i] = i
    with b.loop(0, b.value(pivots.columns).intrinsic("smin", order.columns)) as i:
        other = _index(pivots, i)
        with b.when((other >= 0) & (other < order.columns)):
            order[0, i], order[0, other] = order[0, other], order[0, i]


def _swap_rows(x: Array, pivots: Array, start: int, stop: int) -> None:
    for i in range(start, stop):
        _exchange(x, i, pivots[:, 0, i])


@_helper(_swap_rows)
def swap_rows(b: Builder, x: Matrix, pivots: Matrix, start: Value, stop: Value) -> None:
    """Makes a range of the swaps, in rows that are contiguous and at most `PANEL` long."""
    spare = b.array(np.dtype(np.uint8), PANEL * x.cells.dtype.itemsize).address
    with b.loop(start, stop) as i, b.when((other := _index(pivots, i)) != i):
        first, second = (x.cells.after(row * x.steps[0]).address for row in (i, other))
        for target, source in ((spare, first), (first, second), (second, spare)):
            b.call("memcpy", target, source, x.columns * x.cells.dtype.itemsize)


def _row_mover(scatter: bool) -> Helper:
    """`target = source[order]`, or `target[order] = source`."""

    def numpy(target: Array, source: Array, order: Array) -> None:
        rows = np.arange(len(order))[:, None], order[:, 0]
        target[rows if scatter else ...] = source if scatter else source[rows]

    @_helper(numpy)
    def move(b: Builder, target: Matrix, source: Matrix, order: Matrix) -> None:
        with b.loop(0, target.rows) as i:
            other = _index(order, i).intrinsic("umin", target.rows - 1)
            to, start = (other, i) if scatter else (i, other)
            ends = target.cells.after(to * target.columns), source.cells.after(start * target.columns)
            b.call("memcpy", *(end.address for end in ends), target.columns * target.cells.dtype.itemsize)

    return move


gather_rows, scatter_rows = _row_mover(False), _row_mover(True)


# Flags


def _peak(x: Array) -> Array:
    """The larger of |re| and |im|, or NaN."""
    return np.maximum(abs(x.real), abs(x.imag)) if is_complex(x.dtype) else abs(x)


def _finder(test: Callable[[Any], Any], keeps: bool = False) -> Helper:
    """Sets a flag to 1 + the first place in a row whose `_peak` passes `test`, or else to 0.

    If it `keeps` the flag, it only brings it forward.
    """

    def numpy(row: Array, flag: Array) -> None:
        found = test(_peak(row))
        if not keeps:
            flag[:] = 0
        if found.any():
            first = found.argmax(-1, keepdims=True) + 1
            np.copyto(flag, first, where=found.any(-1, keepdims=True) & ((flag == 0) | (first < flag)))

    @_helper(numpy)
    def find(b: Builder, row: Matrix, flag: Matrix) -> None:
        if not keeps:
            flag[0, 0] = b.value(0)
        known = _index(flag, b.value(0))
        with b.loop((known == 0).select(row.columns, known) - 1, -1, -1) as i, b.when(test(row[0, i].peak())):
            flag[0, 0] = i + 1

    return find


def _is_extreme(peak: X) -> X:
    """Whether a pivot's reciprocal, by which OpenBLAS multiplies, overflows or is subnormal."""
    tiny = float(np.finfo(peak.dtype).tiny)
    return ((peak > 0) & (peak < tiny)) | ((peak > 1 / tiny) & (peak < np.inf))


find_zero = _finder(lambda peak: peak == 0)
find_extreme = _finder(_is_extreme)
fail_earlier = _finder(lambda peak: ~(peak < np.inf), keeps=True)


@_helper(lambda x, flag: np.logical_not(np.logical_and.reduce(np.isfinite(x), (1, 2), keepdims=True), flag))
def screen(b: Builder, x: Matrix, flag: Matrix) -> None:
    """Flags a dense matrix that is not finite."""
    finite = b.variable(b.value(True, np.dtype(bool)))
    with b.loop(0, x.rows * x.columns, once=True) as i:
        for part in x.cells.at(i).parts:
            finite.value &= abs(part) < np.inf
    flag[0, 0] = ~finite.value


# Elimination and substitution that divide, for what LAPACK lacks and for extreme pivots


def _divide(x: Array, divisor: Array) -> None:
    """In place. NumPy's own complex division multiplies by a reciprocal."""
    if not is_complex(x.dtype):
        x /= divisor
        return
    peak = _peak(divisor)
    x /= divisor.real / peak + 1j * (divisor.imag / peak)
    x.real /= peak
    x.imag /= peak


def _eliminate(a: Array, x: Array, rows: Array, columns: Array | None = None) -> list[Array]:
    """LU with partial pivoting or, given `columns`, with full. Gives the row that each step swapped in."""
    x[:], rows[:], swaps = a, np.arange(a.shape[1]), []
    if columns is not None:
        columns[:] = np.arange(a.shape[2])
    for k in range(min(a.shape[1:])):
        rest = x[:, k:, k:]
        searched = rest[:, :, :1] if columns is None else rest
        size = abs(searched.real) + abs(searched.imag) if is_complex(a.dtype) else abs(searched)
        i, j = np.divmod(size.reshape(len(x), -1).argmax(1), searched.shape[2])
        swaps.append(k + i)
        _exchange(x, k, k + i)
        _exchange(rows[:, 0], k, k + i)
        if columns is not None:
            _exchange(x.mT, k, k + j)
            _exchange(columns[:, 0], k, k + j)
        pivot = rest[:, :1, :1]
        _divide(rest[:, 1:, :1], np.where(pivot == 0, 1, pivot))
        rest[:, 1:, 1:] -= rest[:, 1:, :1] * rest[:, :1, 1:]
    return swaps


@_helper(lambda a, x, pivots, rows, _: np.copyto(pivots[:, 0], np.stack(_eliminate(a, x, rows), -1)))
def eliminate(b: Builder, a: Matrix, *results: Matrix) -> None:
    packed, pivots, rows, status = (x.cells for x in results)
    lanes.lu(b, a.cells, packed, pivots, rows, status, status, b.value(a.rows), b.value(a.columns))


@_helper(_eliminate)
def eliminate_fully(b: Builder, a: Matrix, *results: Matrix) -> None:
    packed, rows, columns = (x.cells for x in results)
    lanes.full_pivot_lu(b, a.cells, packed, rows, columns, rows, b.value(a.rows), b.value(a.columns))


@functools.lru_cache(8)
def substitution(lower: bool, conj: bool, unit: bool) -> Helper:
    """Overwrites `x` with its solution by a triangle of `t`, or of its conjugate."""

    def numpy(t: Array, x: Array) -> None:
        t = t.conj() if conj else t
        t, x = (t, x) if lower else (t[:, ::-1, ::-1], x[:, ::-1])
        for j in range(x.shape[1]):
            if not unit:
                _divide(x[:, j], t[:, j, j : j + 1])
            x[:, j + 1 :] -= t[:, j + 1 :, j : j + 1] * x[:, j : j + 1]

    return Helper(numpy, lambda b, t, x: lanes.substitute(b, t, x, lower, conj, unit))


# Around geev


def _safe(dtype: DType) -> float:
    """geev leaves a matrix as it is within this factor of 1."""
    limits = np.finfo(dtype)
    return float(2.0 ** (limits.maxexp // 2 - limits.nmant - 4))


def _into_range(x: Array, unit: Array) -> None:
    peak, safe = _peak(x).max((1, 2), keepdims=True), _safe(x.dtype)
    power = np.maximum(np.ldexp(peak > 0, np.frexp(peak)[1] - 1, dtype=peak.dtype), np.finfo(x.dtype).tiny)
    unit[:] = power = np.where(power > safe, power / safe, np.where(power < 1 / safe, power, 1))
    x *= 1 / power


@_helper(_into_range)
def into_range(b: Builder, x: Matrix, unit: Matrix) -> None:
    """Divides by a power of two. Some versions of geev scale a matrix, and do not scale its values back."""
    power, safe = lanes.scale_of(b, x, (0, x.rows), (0, x.columns)), _safe(x.cells.dtype)
    unit[0, 0] = power = (power > safe).select(power / safe, (power < 1 / safe).select(power, 1))
    lanes.filled(b, x, lambda i, j: x[i, j] * (1 / power))


def _pair_up(v: Array, packed: Array, heights: Array) -> None:
    before, after = np.roll(packed, 1, -1), np.roll(packed, -1, -1)
    v.real = np.where(heights < 0, before, packed)
    v.imag = np.where(heights < 0, -packed, np.where(heights > 0, after, 0))


@_helper(_pair_up)
def pair_up(b: Builder, v: Matrix, packed: Matrix, heights: Matrix) -> None:
    """Conjugate vectors come as their real and imaginary parts, under the values above and below the axis."""

    def entry(i: Value, j: Value) -> Number:
        height, own = heights[0, j].real, packed[i, j].real
        before = packed[i, (j - 1).intrinsic("smax", 0)].real
        after = packed[i, (j + 1).intrinsic("smin", v.columns - 1)].real
        return Number(before, -own).where(height < 0, Number(own, (height > 0).select(after, 0)))

    lanes.filled(b, v, entry)
