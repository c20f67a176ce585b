"""Adds long rows in single precision into a table on CUDA, in an order that is the same in every run."""

from __future__ import annotations

import math

import numpy as np

from pullback.core.spec import Spec, dense_strides
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source, scratch_layout
from pullback.gpu.kernels.launch import ceil_div
from pullback.gpu.ops.sort import plan_argsort

SOURCE = cuda_source(__file__, "rows.cu")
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


def plan(engine: CudaEngine, index: Spec, x: Spec, axis: int) -> Step:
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
