"""Adds long rows in single precision into a table on CUDA: by atomics where few meet, and else sorted."""

from __future__ import annotations

import math

import numpy as np

from pullback.core.spec import Spec, dense_strides
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source, scratch_layout
from pullback.gpu.kernels.launch import ceil_div
from pullback.gpu.ops.sort import plan_argsort
from pullback.ops.gather import SHORT_SUM

SOURCE = cuda_source(__file__, "rows.cu")
_SPREAD_SOURCE = cuda_source(__file__, "scatter.cu", "spread_rows.cu")
_EACH = 4  # packs that a thread has in flight
_THREADS = 256
_CHUNK = 32  # rows that a thread sums in turn, and so how many times fewer each launch leaves


def _places(x: Spec, count: int, axis: int) -> Spec:
    return Spec((count,), np.min_scalar_type(x.shape[axis] - 1))


def _counts(count: int) -> list[int]:
    """How many rows each launch adds."""
    return [count] + (_counts(ceil_div(count, _CHUNK)) if count > _CHUNK else [])


@catalogue.entry(
    "core.add_rows", samples=[(Spec((9, 64), "float32"), 200, 0), (Spec((2, 999, 65), "complex64"), 200, 1)]
)
def rows_launches(x: Spec, count: int, axis: int) -> list[Launch]:
    """The launch that clamps the index, and those that add `count` rows to a table that holds `x` already."""
    length, kind = x.shape[axis], ctype(_places(x, count, axis).dtype)
    floats = dense_strides(x.shape)[axis] * x.dtype.itemsize // 4
    pack = math.gcd(floats, 4)
    launches = [
        Launch(
            SOURCE, f"clamp_places<{kind}>", ceil_div(count, _THREADS), _THREADS, (..., ..., count, length)
        )
    ]
    for rows in _counts(count):
        threads = x.nbytes // (4 * pack * length) * ceil_div(rows, _CHUNK)
        args = (*[...] * 6, threads, rows, length, floats // pack, _CHUNK)
        launches.append(
            Launch(SOURCE, f"add_rows<{kind}, {pack}>", ceil_div(threads, _THREADS), _THREADS, args)
        )
    return launches


@catalogue.entry("core.spread_rows", samples=[(Spec((99, n), "float32"), 200, 0) for n in (64, 65)])
def spread_launches(x: Spec, count: int, axis: int) -> tuple[Launch, Launch, Launch]:
    """They find the hot places, add the rows, and add the hot places' sums."""
    length = x.shape[axis]
    floats = x.nbytes // length // 4
    pack = math.gcd(floats, 4)
    packs, hot_floats = count * floats // pack, count // SHORT_SUM * floats
    find = "find_hot", ceil_div(count, _THREADS), (*[...] * 4, count, length, SHORT_SUM)
    add = (
        f"add_spread<{pack}, {_EACH}>",
        ceil_div(packs, _THREADS * _EACH),
        (*[...] * 5, packs, length, floats // pack),
    )
    finish = "add_hot", min(ceil_div(hot_floats, _THREADS), _THREADS), (..., ..., ..., floats)
    first, second, third = (
        Launch(_SPREAD_SOURCE, name, grid, _THREADS, args) for name, grid, args in (find, add, finish)
    )
    return first, second, third


def _plan_spread(engine: CudaEngine, count: int, x: Spec, axis: int) -> Step:
    find, add, finish = map(engine.bind, spread_launches(x, count, axis))
    length, most_hot = x.shape[axis], count // SHORT_SUM
    offsets, total = scratch_layout(
        4 * length, 4 * length, 4 * (1 + most_hot), most_hot * 2 * x.nbytes // length
    )

    def run(index: int, x_at: int, rows: int, result: int, scratch: int) -> None:
        counts, slots, hot, sums = (scratch + offset for offset in offsets)
        engine.fill(scratch, 0, total)
        find(index, counts, slots, hot)
        engine.copy(result, x_at, x.nbytes)
        add(index, slots, rows, result, sums)
        finish(hot, sums, result)

    return Step(run, "scatter add of rows", total, launches=5, concurrent=True, overwrites=1)


def plan(engine: CudaEngine, index: Spec, x: Spec, axis: int) -> Step:
    """Atomics need a counter for each place, and pay if most places get a short sum."""
    count, length = index.size, x.shape[axis]
    is_plain = math.prod(x.shape[:axis]) == 1 and count * (x.nbytes // length // 4) < 2**31
    if is_plain and count >= SHORT_SUM and length // 16 <= count <= length * SHORT_SUM // 2:
        return _plan_spread(engine, count, x, axis)
    return _plan_sorted(engine, index, x, axis)


def _plan_sorted(engine: CudaEngine, index: Spec, x: Spec, axis: int) -> Step:
    clamp, *adds = map(engine.bind, rows_launches(x, index.size, axis))
    keys, row_bytes = _places(x, index.size, axis), x.nbytes // x.shape[axis]
    sort = plan_argsort(engine, keys, axis=0)
    rests = [size * rows for rows in _counts(index.size)[1:] for size in (keys.dtype.itemsize, row_bytes)]
    offsets, total = scratch_layout(keys.nbytes, index.nbytes, sort.scratch, *rests, 0, 0)

    def run(index_at: int, x_at: int, rows: int, result: int, scratch: int) -> None:
        places, order, work, *left = (scratch + offset for offset in offsets)
        clamp(index_at, places)
        sort.run(places, order, work)
        engine.copy(result, x_at, x.nbytes)
        for add, rest_places, rest in zip(adds, left[::2], left[1::2]):
            add(places, order, rows, result, rest_places, rest)
            places, order, rows = rest_places, 0, rest

    launches = sort.launches + len(adds) + 2
    return Step(run, "scatter add of sorted rows", total, launches=launches, concurrent=True, overwrites=1)
