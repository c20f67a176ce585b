"""The `copies` op: one kernel for each dtype, which follows a table of pieces."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.compiler.groups.ops import Piece
from pullback.core.dtypes import DType, as_dtype, int64, is_complex, real_of
from pullback.core.spec import Spec
from pullback.cpu.assembler import Address, Assembler, Routine, task_count
from pullback.cpu.interpreter import Step
from pullback.cpu.ir import Builder, Pointer, Value
from pullback.cpu.machine import vector_lanes
from pullback.cpu.segment import Segment
from pullback.cpu.walks import Dimension, walk, walk_table

_LONG = 8  # elements of a loop that repays setting it up


class _Row(NamedTuple):
    """A piece in the table: planes of `rows` by `columns`. The `walk_table` of the planes follows it.

    Starts and steps count bytes.
    """

    source: int
    source_start: int
    target_start: int
    rows: int
    source_row_step: int
    target_row_step: int
    columns: int
    source_step: int
    target_step: int
    flips_real: int
    flips_imag: int
    adds_zero: int
    planes: int
    rank: int


def _row(piece: Piece, itemsize: int) -> list[int]:
    strides = zip(piece.source_strides, piece.target_strides)
    loops = [Dimension(size, (a * itemsize, b * itemsize)) for size, (a, b) in zip(piece.shape, strides)]
    loops = [Dimension(1, (0, 0))] * (3 - len(loops)) + loops
    inner: list[int] = []
    for _ in range(2):  # the target's order, unless that leaves a loop short
        size, steps = loops.pop(max(range(len(loops)), key=lambda i: (min(loops[i].size, _LONG), i)))
        inner = [size, *steps, *inner]
    starts = piece.source_start * itemsize, piece.target_start * itemsize
    planes = math.prod(loop.size for loop in loops)
    return [
        piece.source,
        *starts,
        *inner,
        *piece.flips,
        piece.adds_zero,
        planes,
        len(loops),
        *walk_table(loops),
    ]


def _write_piece(b: Builder, entry: Pointer, row: _Row, base: Sequence[Value], dtype: DType) -> None:
    """Elements move as integers, so that no bit of a NaN changes."""
    real, parts = real_of(dtype), 1 + is_complex(dtype)
    bits, lanes = as_dtype(f"int{8 * real.itemsize}"), max(parts, vector_lanes(real))
    of_real, of_imag, zero = (
        (b.value(flag).astype(bits) * int(np.iinfo(bits).min)).spread(lanes)
        for flag in (row.flips_real, row.flips_imag, row.adds_zero)
    )
    signs = (b.vector([i % parts for i in range(lanes)], bits) == 0).select(of_real, of_imag)

    def move(source: Value, target: Value, width: int) -> None:
        flipped, replaced = (x.shuffle(range(width)) if width < lanes else x for x in (signs, zero))
        x = source.pointer(bits).load(width) ^ flipped
        target.pointer(bits).store((x == replaced).select(0, x))  # adding zero changes only -0.0

    last = b.value(row.columns) * dtype.itemsize - lanes * real.itemsize  # where a row's last vector starts
    dense = (last >= 0) & (b.value(row.source_step) == dtype.itemsize) & (row.target_step == row.source_step)
    with walk(entry + len(row), row.rank, 0, b.value(row.planes), base) as (_, plane):
        with b.when(dense), b.loop(0, row.rows, once=True) as i:
            source, target = plane[0] + i * row.source_row_step, plane[1] + i * row.target_row_step
            with b.loop(0, last, lanes * real.itemsize) as at:
                move(source + at, target + at, lanes)
            move(source + last, target + last, lanes)  # it may overlap the one before, and needs no mask
        with b.when(~dense), b.loop(0, row.rows, once=True) as i:
            source, target = plane[0] + i * row.source_row_step, plane[1] + i * row.target_row_step
            with b.loop(0, row.columns, once=True) as j:
                move(source + j * row.source_step, target + j * row.target_step, parts)


def _write_kernel(b: Builder, given: Pointer, task: Value, _: Value, dtype: DType) -> None:
    """It takes the table, where each task starts in that, the result, and the sources."""
    table, bounds = given[0].pointer(int64), given[1].pointer(int64)
    position = b.variable(bounds[task])
    with b.repeat() as proceed:
        proceed(position.value < bounds[task + 1])
        entry = table + position.value
        row = _Row(*(entry[i] for i in range(len(_Row._fields))))  # type: ignore[arg-type]
        position.value += len(row) + 3 * row.rank
        base = given[3 + row.source] + row.source_start, given[2] + row.target_start
        _write_piece(b, entry, row, base, dtype)


def routine(*_: Spec, pieces: Sequence[Piece], result: Spec) -> Routine:
    rows = [_row(piece, result.dtype.itemsize) for piece in pieces]
    table = np.array([word for row in rows for word in row], int64)
    starts = np.array(list(itertools.accumulate(map(len, rows), initial=0)), int64)
    written = np.cumsum([0, *(math.prod(piece.shape) for piece in pieces)])
    shares = np.linspace(0, result.size, task_count(result.nbytes / 4) + 1)
    bounds = starts[np.unique(np.searchsorted(written, shares))]

    def emit(code: Assembler, *addresses: Address) -> None:
        *sources, target, _ = addresses
        tables = code.constant(table), code.constant(bounds)
        code.launch(_write_kernel, (result.dtype,), len(bounds) - 1, *tables, target, *sources)

    return Routine(f"kernel copies of {len(pieces)} pieces", emit)


def plan(*operands: Spec, pieces: Sequence[Piece], result: Spec) -> Step:
    run = Segment(routine(pieces=pieces, result=result), len(operands), [result]).run
    return lambda *arrays: run(*arrays)[0]  # type: ignore[return-value]
