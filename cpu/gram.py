"""Native code for `gram_product`. A few rows give their products, and are then added in from the cache."""

from __future__ import annotations

from collections.abc import Callable

from pullback.core.dtypes import DType, is_complex, real_of
from pullback.core.spec import Spec
from pullback.cpu.assembler import Address, Assembler, Routine, aligned, task_count
from pullback.cpu.ir import Builder, Pointer, Value
from pullback.cpu.machine import vector_lanes
from pullback.cpu.numbers import elements, times
from pullback.cpu.packed import Dot, add_slices, exchanged, signed
from pullback.ops.gemm import Conj

_TASK_ROWS = 64  # at least, since each task has a row of sums of its own
_REAL_ROWS = 4  # at a time, which hides the latency of their sums. Half as many complex ones do


def _each_vector(b: Builder, width: Value, lanes: int, body: Callable[[Value, Value | None], None]) -> None:
    whole = width & -lanes
    with b.loop(0, whole, lanes) as j:
        body(j, None)
    with b.when(whole < width):
        body(whole, width - whole)


def _write(
    b: Builder, given: Pointer, task: Value, _: Value, dtype: DType, conj: Conj, weighted: bool
) -> None:
    real, parts, lanes = real_of(dtype), 1 + is_complex(dtype), vector_lanes(real_of(dtype))
    matrix, vector, sums = (given[i].pointer(real) for i in range(3))
    rows, width, stride, share = (given[i] for i in range(3, 7))
    sums, zero = sums + task * stride, b.value(0, real).spread(lanes)
    first, second = (-1 if flag else 1 for flag in conj)

    def take(top: Value, count: int) -> None:
        starts, dots = (
            [matrix + (top + i) * width for i in range(count)],
            [Dot(b, zero, parts > 1) for _ in range(count)],
        )

        def multiply(j: Value, left: Value | None) -> None:
            factor = (vector + j).load(lanes, left)
            for start, dot in zip(starts, dots):
                dot.add((start + j).load(lanes, left), factor)

        _each_vector(b, width, lanes, multiply)
        factors = []
        for i, dot in enumerate(dots):
            y = dot.value(first)
            while y.lanes > parts:
                y = y.shuffle(range(y.lanes // 2)) + y.shuffle(range(y.lanes // 2, y.lanes))
            y = times(elements(given[7], dtype)[top + i], y) if weighted else y
            if parts == 1:
                factors.append([y.spread(lanes)])
            else:  # of a row, and of it with its parts exchanged
                factors.append(
                    [signed(y.shuffle([0] * lanes), 1, second), signed(y.shuffle([1] * lanes), -second, 1)]
                )

        def add(j: Value, left: Value | None) -> None:
            total = (sums + j).load(lanes)
            for start, of_row in zip(starts, factors):
                x = (start + j).load(lanes, left)
                (start + j + count * width).prefetch()
                for i, factor in enumerate(of_row):
                    total = (exchanged(x) if i else x).intrinsic("fmuladd", factor, total)
            (sums + j).store(total)

        _each_vector(b, width, lanes, add)

    with b.loop(0, width, lanes) as j:
        (sums + j).store(zero)
    start, count = task * share, _REAL_ROWS // parts
    stop = (start + share).intrinsic("smin", rows)
    with b.loop(start, stop & -count, count) as top:
        take(top, count)
    with b.loop(stop & -count, stop) as top:
        take(top, 1)


def _write_total(b: Builder, given: Pointer, _: Value, __: Value, real: DType) -> None:
    lanes, out, (width, stride, count) = (
        vector_lanes(real),
        given[1].pointer(real),
        (given[i] for i in range(2, 5)),
    )

    def add(j: Value, left: Value | None) -> None:
        (out + j).store(
            add_slices(b, (given[0].pointer(real) + j).cast(real, lanes), count, stride // lanes), left
        )

    _each_vector(b, width, lanes, add)


def routine(matrix: Spec, vector: Spec, *weights: Spec, conj: Conj) -> Routine:
    rows, real = matrix.shape[0], real_of(matrix.dtype)
    width, tasks = vector.nbytes // real.itemsize, min(task_count(matrix.nbytes / 16), -(-rows // _TASK_ROWS))
    share, stride = -(-rows // (tasks * _REAL_ROWS)) * _REAL_ROWS, aligned(vector.nbytes) // real.itemsize
    tasks, key = -(-rows // share), (matrix.dtype, conj, bool(weights))

    def emit(code: Assembler, a: Address, v: Address, *others: Address) -> None:
        *scales, out, scratch = others
        code.launch(_write, key, tasks, a, v, scratch, rows, width, stride, share, *scales)
        code.launch(_write_total, (real,), 1, scratch, out, width, stride, tasks)

    return Routine("kernel gram_product", emit, tasks * stride * real.itemsize)
