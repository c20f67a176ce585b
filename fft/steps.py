"""The steps of a transform in native code, on a buffer that holds one signal in each lane of a vector.

Each step is a kernel of its own, `step(words, buffer, first signal)`, so a few of them serve every size.
The stages decimate in frequency, in place, and leave the terms in an order that `write_scatter` undoes.
A real transform of even size is a complex one of half that size, on the even and odd samples as its parts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.extend import DType, native

Builder = native.Builder
Pointer = native.Pointer
Value = native.Value

WRITTEN_OUT = (8, 4, 2, 3, 5, 7)  # the radices whose butterflies have no loop
MAX_RADIX = 100  # past this, Bluestein's method takes fewer operations


class Complex(NamedTuple):
    re: Value
    im: Value

    def plus(self, other: Complex) -> Complex:
        return Complex(self.re + other.re, self.im + other.im)

    def minus(self, other: Complex) -> Complex:
        return Complex(self.re - other.re, self.im - other.im)

    def plus_scaled(self, other: Complex, factor: Value | float) -> Complex:
        return Complex(*(x.intrinsic("fmuladd", factor, total) for total, x in zip(self, other)))

    def scaled(self, factor: float) -> Complex:
        return Complex(self.re * factor, self.im * factor)

    def times(self, other: Complex) -> Complex:
        return Complex(-(self.im * other.im), self.im * other.re).plus_scaled(other, self.re)

    def conj(self) -> Complex:
        return Complex(self.re, -self.im)

    def over_i(self) -> Complex:
        return Complex(self.im, -self.re)


class _Array:
    """Complex numbers, or vectors of them, whose parts alternate."""

    def __init__(self, parts: Pointer) -> None:
        self._parts = parts

    def __add__(self, index: Value | int) -> _Array:
        return _Array(self._parts + 2 * index)

    def __getitem__(self, index: Value | int) -> Complex:
        at = self._parts + 2 * index
        return Complex(at[0], at[1])

    def __setitem__(self, index: Value | int, z: Complex) -> None:
        at = self._parts + 2 * index
        at[0], at[1] = z


def _buffer(address: Value, real: DType) -> _Array:
    return _Array(address.pointer(real, native.vector_lanes(real)))


def write_steps(b: Builder, given: Pointer, task: Value, thread: Value, lanes: int) -> None:
    """Takes each vector of a task's signals through the steps: an address, a count, and that many words."""
    scratch, per_thread, signals, share, steps = (given[i] for i in range(5))
    buffer = scratch + thread * per_thread
    with b.loop(task * share, (task * share + share).intrinsic("smin", signals), lanes, once=True) as first:
        place = b.variable(5)
        with b.loop(0, steps, once=True):
            step = given + place.value
            b.call(step[0], (step + 2).address, buffer, first)
            place.value += step[1] + 2


# Between memory and the buffer


class Signals(NamedTuple):
    """Where signals are, in real numbers. Signal `i * width + j` starts at `i * outer + j * inner`."""

    width: int
    outer: int
    inner: int
    step: int  # from one complex number to the next
    part: int  # from its real part to its imaginary one


def _starts(given: Pointer, first: Value, real: DType) -> tuple[list[Pointer], Value, Value]:
    """Each lane's signal, its `step` and its `part`. Lanes past the last signal repeat it."""
    memory, last = given[0].pointer(real), given[1]
    width, outer, inner, step, part = (given[2 + i] for i in range(len(Signals._fields)))
    row, column, starts = first // width, first % width, []
    for lane in range(native.vector_lanes(real)):
        starts.append(memory + (row * outer + column * inner))
        column += (first + lane < last).astype(column.dtype)
        row, column = row + (column == width).astype(row.dtype), (column == width).select(0, column)
    return starts, step, part


def _are_neighbours(starts: Sequence[Pointer], paired: bool) -> Value:
    """Whether the lanes' numbers are one run in memory."""
    found = starts[0].builder.value(paired, np.dtype(bool))
    for lane, start in enumerate(starts[1:], 1):
        found &= start.address == (starts[0] + 2 * lane).address
    return found


def _loaded(starts: Sequence[Pointer], at: Value, part: Value | None = None) -> Complex:
    """A number of each lane's signal. Its parts are neighbours, unless `part` is given."""
    if part is not None:
        return Complex(*(at.builder.joined([start[at + k] for start in starts]) for k in (0, part)))
    # Of two vectors that take the lanes in turns, each part is one shuffle that stays within 16 bytes.
    run, lanes = 8 // starts[0].dtype.itemsize, len(starts)
    order = sorted(range(lanes), key=lambda lane: lane // run % 2)
    pairs = [(starts[lane] + at).load(2) for lane in order]
    low, high = at.builder.joined(pairs[: lanes // 2]), at.builder.joined(pairs[lanes // 2 :])
    return Complex(*(low.shuffle((2 * order.index(lane) + k for lane in range(lanes)), high) for k in (0, 1)))


def write_gather(b: Builder, given: Pointer, buffer: Value, first: Value, real: DType, paired: bool) -> None:
    """Its words are the count of complex numbers, an address, the last signal, and the `Signals`."""
    x, (starts, step, part) = _buffer(buffer, real), _starts(given + 1, first, real)
    dense, lanes = _are_neighbours(starts, paired), len(starts)
    with b.when(dense), b.loop(0, given[0], once=True) as i:
        both = (starts[0] + i * step).load(2 * lanes)
        x[i] = Complex(*(both.shuffle(range(k, 2 * lanes, 2)) for k in (0, 1)))
    with b.when(~dense), b.loop(0, given[0], once=True) as i:
        x[i] = _loaded(starts, i * step, None if paired else part)


def write_scatter(b: Builder, given: Pointer, buffer: Value, first: Value, real: DType, paired: bool) -> None:
    """Its words are the table of where each term is, and then as those of `write_gather`."""
    x, order = _buffer(buffer, real), given[0].pointer(first.dtype)
    starts, step, part = _starts(given + 2, first, real)
    dense, lanes = _are_neighbours(starts, paired), len(starts)
    with b.when(dense), b.loop(0, given[1], once=True) as i:
        re, im = x[order[i]]
        (starts[0] + i * step).store(re.shuffle((k // 2 + k % 2 * lanes for k in range(2 * lanes)), im))
    with b.when(~dense), b.loop(0, given[1], once=True) as i:
        re, im = x[order[i]]
        for lane, start in reversed(list(enumerate(starts))):  # so the last signal's own lane wins
            if paired:
                (start + i * step).store(re.shuffle([lane, lane + re.lanes], im))
            else:
                start[i * step], start[i * step + part] = re.shuffle([lane]), im.shuffle([lane])


def write_twist(b: Builder, given: Pointer, buffer: Value, first: Value, real: DType) -> None:
    """Multiplies signal `i` by row `i // repeats % rows` of a table."""
    x, table, size, repeats, rows = (
        _buffer(buffer, real),
        given[0].pointer(real),
        given[1],
        given[2],
        given[3],
    )
    row, turn, starts = first // repeats % rows, first % repeats, []
    for _ in range(native.vector_lanes(real)):
        starts.append(table + 2 * size * row)
        row, turn = row + (turn + 1 == repeats).astype(row.dtype), (turn + 1 == repeats).select(0, turn + 1)
        row = (row == rows).select(0, row)
    with b.loop(0, size, once=True) as i:
        x[i] = x[i].times(_loaded(starts, 2 * i))


# Stages


def _mirrored(even: Complex, odd: Complex) -> tuple[Complex, Complex]:
    """Terms `k` and `-k`, from the sums over cosines and over sines."""
    return even.plus(odd.over_i()), even.minus(odd.over_i())


def _butterfly(xs: Sequence[Complex]) -> list[Complex]:
    """The forward transform of 8, 4, 2 or an odd number of values."""
    radix, half, ys = len(xs), len(xs) // 2, list(xs)
    if radix % 2 == 0:
        for k, (even, odd) in enumerate(zip(_butterfly(xs[::2]), _butterfly(xs[1::2]))):
            quarters, eighths = divmod(8 * k // radix, 2)
            odd = odd.over_i() if quarters else odd
            if eighths:
                odd, root = odd.plus(odd.over_i()), math.sqrt(0.5)
                ys[k], ys[k + half] = even.plus_scaled(odd, root), even.plus_scaled(odd, -root)
            else:
                ys[k], ys[k + half] = even.plus(odd), even.minus(odd)
        return ys
    for k in range(1, half + 1):
        angles = [2 * math.pi * math.remainder(j * k, radix) / radix for j in range(half + 1)]
        even, odd = xs[0], xs[1].minus(xs[-1]).scaled(math.sin(angles[1]))
        for j in range(1, half + 1):
            even = even.plus_scaled(xs[j].plus(xs[-j]), math.cos(angles[j]))
            odd = odd.plus_scaled(xs[j].minus(xs[-j]), math.sin(angles[j])) if j > 1 else odd
        ys[0] = ys[0].plus(xs[k].plus(xs[-k]))
        ys[k], ys[-k] = _mirrored(even, odd)
    return ys


def write_stage(
    b: Builder, given: Pointer, buffer: Value, _: Value, real: DType, radix: int, last: bool
) -> None:
    """Splits each of `blocks` transforms into `radix` of size `rest`. The last one has no twiddles."""
    blocks, rest, twiddles = given[0], b.value(1) if last else given[1], _Array(given[2].pointer(real))
    with b.loop(0, blocks, once=True) as block, b.loop(0, rest, once=True) as j:
        x, row = _buffer(buffer, real) + (block * rest * radix + j), twiddles + j * radix
        for k, z in enumerate(_butterfly([x[k * rest] for k in range(radix)])):
            x[k * rest] = z.times(row[k]) if k and not last else z


def write_odd_stage(b: Builder, given: Pointer, buffer: Value, _: Value, real: DType) -> None:
    """As `write_stage`, for any odd radix. It takes that too, and its roots."""
    blocks, rest, radix, half = given[0], given[1], given[3], given[3] >> 1
    twiddles, roots = _Array(given[2].pointer(real)), _Array(given[4].pointer(real))
    pairs = _Array(b.array(real, 2 * MAX_RADIX, native.vector_lanes(real)))
    with b.loop(0, blocks, once=True) as block, b.loop(0, rest, once=True) as j:
        x, row = _buffer(buffer, real) + (block * rest * radix + j), twiddles + j * radix
        centre = x[0]
        with b.loop(1, half + 1, once=True) as i:
            up, down = x[i * rest], x[(radix - i) * rest]
            pairs[2 * i - 1], pairs[2 * i], x[0] = up.plus(down), up.minus(down), x[0].plus(up.plus(down))
        with b.loop(1, half + 1, once=True) as k:
            zero, turn = b.value(0, real).spread(centre.re.lanes), b.variable(0)
            sums = [b.variable(first) for first in (*centre, zero, zero)]

            def totals() -> tuple[Complex, Complex]:
                return Complex(sums[0].value, sums[1].value), Complex(sums[2].value, sums[3].value)

            with b.loop(1, half + 1, once=True) as i:
                turn.value = (turn.value + k >= radix).select(turn.value + k - radix, turn.value + k)
                (even, odd), (cosine, minus_sine) = totals(), roots[turn.value]
                even, odd = (
                    even.plus_scaled(pairs[2 * i - 1], cosine),
                    odd.plus_scaled(pairs[2 * i], minus_sine),
                )
                for total, new in zip(sums, (*even, *odd)):
                    total.value = new
            for term, z in zip((radix - k, k), _mirrored(*totals())):
                x[term * rest] = z.times(row[term])


# Real signals


def write_unfold(b: Builder, given: Pointer, buffer: Value, _: Value, real: DType) -> None:
    """From the transform of a real signal's `half` pairs, that of the signal, whose roots it takes."""
    x, half, roots = _buffer(buffer, real), given[0], _Array(given[1].pointer(real))
    order, (re, im) = given[2].pointer(half.dtype), x[0]
    zero = b.value(0, real).spread(re.lanes)
    x[0], x[half] = Complex(re + im, zero), Complex(re - im, zero)
    with b.loop(1, (half >> 1) + 1) as k:
        low, high = x + order[k], x + order[half - k]
        own, mirror = low[0].scaled(0.5), high[0].scaled(0.5).conj()
        even, odd = own.plus(mirror), own.minus(mirror).over_i().times(roots[k])
        low[0], high[0] = even.plus(odd), even.minus(odd).conj()


def write_fold(b: Builder, given: Pointer, buffer: Value, _: Value, real: DType) -> None:
    """The reverse of `write_unfold`, times two. It drops the imaginary parts that no real signal has."""
    x, half, roots = _buffer(buffer, real), given[0], _Array(given[1].pointer(real))
    x[0] = Complex(x[0].re + x[half].re, x[0].re - x[half].re)
    with b.loop(1, (half >> 1) + 1) as k:
        own, mirror = x[k], x[half - k].conj()
        even, odd = own.plus(mirror), own.minus(mirror).times(roots[k].conj()).over_i()
        x[k], x[half - k] = even.minus(odd), even.plus(odd).conj()
