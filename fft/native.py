"""Batches of short complex transforms as native CPU code, with one signal in each lane of a vector.

The method is Stockham's, which needs no reordering: each stage reads one buffer and writes the other.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.extend import Spec, native, real_of

Pair = tuple[native.Value, native.Value]

_RADICES = (4, 2, 3, 5)
_LONGEST = 4096  # the two buffers then still fit the cache


def _stages(size: int) -> list[int]:
    """The radices whose product is `size`; none if it has another factor."""
    stages = []
    for radix in _RADICES:
        while size % radix == 0:
            stages.append(radix)
            size //= radix
    return stages if size == 1 else []


def _times(z: Pair, re: Any, im: Any) -> Pair:
    return z[0].intrinsic("fma", re, -(z[1] * im)), z[0].intrinsic("fma", im, z[1] * re)


def _dft(xs: Sequence[Pair]) -> list[Pair]:
    """The forward transform of 2, 3, 4 or 5 values."""
    if len(xs) == 2:
        (a, b), (c, d) = xs
        return [(a + c, b + d), (a - c, b - d)]
    if len(xs) == 4:
        even, odd = _dft(xs[::2]), _dft(xs[1::2])
        (y0, y2), (y1, y3) = _dft([even[0], odd[0]]), _dft([even[1], (odd[1][1], -odd[1][0])])
        return [y0, y1, y2, y3]
    results = []
    for k in range(len(xs)):
        re, im = xs[0]
        for j, x in enumerate(xs[1:], 1):
            root = cmath.exp(-2j * math.pi * (j * k % len(xs)) / len(xs))
            term = _times(x, root.real, root.imag) if k else x
            re, im = re + term[0], im + term[1]
        results.append((re, im))
    return results


def _stage(
    b: native.Builder, radix: int, x: Any, y: Any, roots: native.Pointer, rest: Any, done: Any
) -> None:
    """`x` and `y` are pairs of pointers, to the first real and imaginary parts."""
    with b.loop(0, rest, once=True) as j:
        twiddles = [(roots[2 * k * j * done], roots[2 * k * j * done + 1]) for k in range(1, radix)]
        with b.loop(0, done, once=True) as q:
            sources = (2 * (q + done * (j + k * rest)) for k in range(radix))
            for k, z in enumerate(_dft([(x[0][at], x[1][at]) for at in sources])):
                at = 2 * (q + done * (radix * j + k))
                y[0][at], y[1][at] = _times(z, *twiddles[k - 1]) if k else z


def _write(b: native.Builder, given: native.Pointer, task: Any, thread: Any, *key: Any) -> None:
    real, lanes, radices, last_axis = key
    source, target, roots = (given[i].pointer(real) for i in range(3))
    work, per_thread, plan, stages, size, width, groups, share, inverse, flip = (
        given[i] for i in range(3, 13)
    )
    work, across = work + thread * per_thread, (width + (lanes - 1)) // lanes
    with b.loop(task * share, (task * share + share).intrinsic("smin", groups)) as group:
        # The last lanes go back over signals that are done, so they need no mask.
        first = (group % across * lanes).intrinsic("smin", width - lanes)
        start = 2 * (first * size if last_axis else group // across * size * width + first)
        now, then, done = (
            b.variable(work),
            b.variable(work + size * (2 * lanes * real.itemsize)),
            b.variable(1),
        )
        if last_axis:
            b.call(flip, (source + start).address, 2 * size, work, lanes, lanes, 2 * size)
        else:
            with b.loop(0, size, once=True) as i:
                both = (source + start + 2 * i * width).load(2 * lanes)
                for part in range(2):
                    work.pointer(real, lanes)[2 * i + part] = both.shuffle(range(part, 2 * lanes, 2))
        with b.loop(0, stages, once=True) as stage:
            chosen, x, y, length = plan.pointer(size.dtype)[stage], now.value, then.value, done.value
            # With the two parts exchanged, the forward transform is the inverse one.
            buffers = [[at.pointer(real, lanes) + (inverse ^ part) for part in range(2)] for at in (x, y)]
            for radix in radices:
                with b.when(chosen == radix):
                    _stage(b, radix, buffers[0], buffers[1], roots, size // (length * radix), length)
            now.value, then.value, done.value = y, x, length * chosen
        if last_axis:
            b.call(flip, now.value, lanes, (target + start).address, 2 * size, 2 * size, lanes)
        else:
            result, mixed = now.value.pointer(real, lanes), [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
            with b.loop(0, size, once=True) as i:
                (target + start + 2 * i * width).store(result[2 * i].shuffle(mixed, result[2 * i + 1]))


def c2c(x: Spec, *, axes: tuple[int, ...], inverse: bool) -> native.Routine | None:
    """For sizes with small factors, where enough signals lie side by side to fill a vector."""
    real, passes = real_of(x.dtype), []
    lanes = native.vector_lanes(real)
    for axis in axes:
        size, after = x.shape[axis], math.prod(x.shape[axis + 1 :])
        width = after if after > 1 else x.size // size
        if width < lanes or size > _LONGEST or not _stages(size):
            return None
        passes.append((size, width, after == 1))
    per_thread = 2 * lanes * x.dtype.itemsize * max((size for size, _, _ in passes), default=0)
    buffers = per_thread * native.thread_count()

    def emit(
        code: native.Assembler, source: native.Address, out: native.Address, scratch: native.Address
    ) -> None:
        for i, (size, width, last_axis) in enumerate(passes):
            target, stages = out if (len(passes) - i) % 2 else scratch + buffers, _stages(size)
            turns = np.arange(size, dtype=np.longdouble) / size
            roots = np.exp(-2j * np.arccos(np.longdouble(-1)) * turns).astype(x.dtype)
            groups = x.size // (size * width) * -(-width // lanes)
            share = -(-groups // native.task_count(4 * x.size))
            tables = code.constant(roots), scratch, per_thread, code.constant(np.array(stages, np.int64))
            sizes = len(stages), size, width, groups, share, int(inverse), native.transposer(real.itemsize)
            key = real, lanes, tuple(dict.fromkeys(stages)), last_axis
            code.launch(_write, key, -(-groups // share), source, target, *tables, *sizes)
            source = target

    return native.Routine("kernel fft", emit, buffers + x.nbytes * (len(passes) > 1)) if passes else None
