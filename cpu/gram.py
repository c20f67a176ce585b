"""Native code for `gram_product`. While a few rows come from memory, those before them are added in."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pullback.core.dtypes import DType, is_complex, real_of
from pullback.core.spec import Spec
from pullback.cpu.assembler import Address, Assembler, Routine, aligned, task_count
from pullback.cpu.ir import Builder, Pointer, Value, Variable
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


class _Writer:
    def __init__(
        self, b: Builder, given: Pointer, task: Value, dtype: DType, conj: Conj, weighted: bool
    ) -> None:
        self.b, self.parts, real = b, 1 + is_complex(dtype), real_of(dtype)
        self.matrix, self.vector, self.width = given[0].pointer(real), given[1].pointer(real), given[4]
        self.sums, self.zero = (
            given[2].pointer(real) + task * given[5],
            b.value(0, real).spread(vector_lanes(real)),
        )
        self.weights, self.signs = (
            elements(given[7], dtype) if weighted else None,
            [1 - 2 * flag for flag in conj],
        )

    def rows(self, start: Value, stop: Value, count: int) -> None:
        """Takes these rows, `count` at a time."""
        with self.b.when(start < stop):
            factors = [[self.b.variable(self.zero) for _ in range(self.parts)] for _ in range(count)]
            self.sweep(None, start, factors)
            with self.b.loop(start + count, stop, count) as top:
                self.sweep(top - count, top, factors)
            self.sweep(stop - count, None, factors)

    def sweep(self, old: Value | None, new: Value | None, factors: Sequence[Sequence[Variable]]) -> None:
        """Adds in the rows from `old` on, times `factors`, which then become those of the rows from `new`."""
        lanes, held = self.zero.lanes, [[factor.value for factor in of_row] for of_row in factors]
        olds, news = (
            [] if top is None else [self.matrix + (top + i) * self.width for i in range(len(held))]
            for top in (old, new)
        )
        dots = [Dot(self.b, self.zero, self.parts > 1) for _ in news]

        def step(j: Value, left: Value | None) -> None:
            factor, total = (self.vector + j).load(lanes, left), (self.sums + j).load(lanes)
            for row, dot in zip(news, dots):
                dot.add((row + j).load(lanes, left), factor)
            for row, of_row in zip(olds, held):
                x = (row + j).load(lanes, left)
                for i, y in enumerate(of_row):
                    total = (exchanged(x) if i else x).intrinsic("fmuladd", y, total)
            (self.sums + j).store(total)

        _each_vector(self.b, self.width, lanes, step)
        for i, dot in enumerate(dots):
            assert new is not None
            for factor, value in zip(factors[i], self.factors(dot, new + i)):
                factor.value = value

    def factors(self, dot: Dot, row: Value) -> list[Value]:
        """Of a row and, if it is complex, of that row with its parts exchanged."""
        y, lanes, sign = dot.value(self.signs[0]), self.zero.lanes, self.signs[1]
        while y.lanes > self.parts:
            y = y.shuffle(range(y.lanes // 2)) + y.shuffle(range(y.lanes // 2, y.lanes))
        y = times(self.weights[row], y) if self.weights else y
        if self.parts == 1:
            return [y.spread(lanes)]
        return [signed(y.shuffle([0] * lanes), 1, sign), signed(y.shuffle([1] * lanes), -sign, 1)]


def _write(
    b: Builder, given: Pointer, task: Value, _: Value, dtype: DType, conj: Conj, weighted: bool
) -> None:
    writer, rows, share = _Writer(b, given, task, dtype, conj, weighted), given[3], given[6]
    with b.loop(0, writer.width, writer.zero.lanes) as j:
        (writer.sums + j).store(writer.zero)
    stop, count = (task * share + share).intrinsic("smin", rows), _REAL_ROWS // writer.parts
    writer.rows(task * share, stop & -count, count)
    writer.rows(stop & -count, stop, 1)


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
