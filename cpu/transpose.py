"""Transposing copies, a tile of registers at a time. They take a fifth of the time of gathers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from pullback.core.dtypes import int32, int64
from pullback.cpu.assembler import Address, Assembler, task_count
from pullback.cpu.ir import Builder, Pointer, Value, module
from pullback.cpu.machine import Library, Symbol, processor
from pullback.cpu.walks import Dimension, share, walk, walk_table

ITEMSIZES = (4, 8, 16)
_STRIP = 64  # rows that are read side by side


def _tile(
    b: Builder, source: Sequence[Pointer], target: Sequence[Pointer], words: int, edge: Sequence[Value]
) -> None:
    """Swap ever smaller blocks across the diagonal. A tile at an `edge` has only those rows and columns."""
    side = len(source)

    def count(i: int, lines: int) -> Value | None:
        return (edge[lines] > i).select(edge[1 - lines] * words, 0) if edge else None

    rows = [pointer.load(side * words, count(i, 0)) for i, pointer in enumerate(source)]
    for bit in (1 << level for level in range(side.bit_length() - 1)):
        picks = [(k & ~bit) + side * bool(k & bit) for k in range(side)]
        rows = [
            rows[i & ~bit].shuffle(
                ((k + (i & bit)) * words + w for k in picks for w in range(words)), rows[i | bit]
            )
            for i in range(side)
        ]
    for i, pointer in enumerate(target):
        pointer.store(rows[i], count(i, 1))


def _plane(itemsize: int) -> Builder:
    b, words = Builder("plane", 6), max(itemsize // 8, 1)
    source, source_step, target, target_step, rows, columns = b.parameters
    dtype, side = int32 if itemsize == 4 else int64, 8 // words

    def square(i: Value, j: Value, size: int, edge: Sequence[Value] = ()) -> None:
        read = [(source + ((i + k) * source_step + j) * itemsize).pointer(dtype) for k in range(size)]
        written = [(target + ((j + k) * target_step + i) * itemsize).pointer(dtype) for k in range(size)]
        _tile(b, read, written, words, edge)

    with b.loop(0, rows, _STRIP, once=True) as strip, b.loop(0, columns, side, once=True) as j:
        stop, width = (strip + _STRIP).intrinsic("smin", rows), (columns - j).intrinsic("smin", side)
        with b.loop(strip, stop, side, once=True) as i:
            height = (rows - i).intrinsic("smin", side)
            with b.when(whole := height + width == 2 * side):
                square(i, j, side)
            with b.when(~whole):
                if processor().masks:
                    square(i, j, side, (height, width))
                else:
                    with b.loop(j, j + width, once=True) as column, b.loop(i, i + height, once=True) as row:
                        square(row, column, 1)
    return b


def _planes() -> Builder:
    b = Builder("planes", 3)
    given, task = b.parameters[0].pointer(int64), b.parameters[1]
    source, target, table = given[0], given[1], given[2].pointer(int64)
    itemsize, source_step, target_step, rows, columns, block, blocks, count, each, rank = (
        given[i] for i in range(3, 13)
    )
    start, stop = share(task % blocks, block, rows)
    base = source + start * source_step * itemsize, target + start * itemsize
    with walk(table, rank, *share(task // blocks, each, count), base) as (_, places):
        b.call("plane", places[0], source_step, places[1], target_step, stop - start, columns)
    return b


@functools.lru_cache(len(ITEMSIZES))
def _library(itemsize: int) -> Library:
    return Library(module(_plane(itemsize), _planes()), ("plane", "planes"))


def transposer(itemsize: int) -> int:
    """The address of `f(source, step, target, step, rows, columns)`, which copies a matrix's transpose.

    Elements have 4, 8 or 16 bytes. A step counts those from one row to the next. No size may be 0.
    """
    return _library(itemsize).addresses["plane"]


def transposing(
    dimensions: Sequence[Dimension], itemsize: int
) -> Callable[[Assembler, Address, Address], None] | None:
    """What copies by these (source, target) strides, if each is 1 in its own, not tiny, dimension."""
    columns, rows = (next((d for d in dimensions if d.strides[i] == 1), None) for i in (0, 1))
    if (
        not columns
        or not rows
        or columns is rows
        or min(rows.size, columns.size) < 3
        or itemsize not in ITEMSIZES
    ):
        return None
    others = [d for d in dimensions if d is not rows and d is not columns] or [Dimension(1, (0, 0))]
    others.sort(key=lambda d: -min(map(abs, d.strides)))
    table = np.array(
        walk_table([Dimension(d.size, tuple(s * itemsize for s in d.strides)) for d in others]), int64
    )
    count = math.prod(d.size for d in others)
    tasks = task_count(count * rows.size * columns.size * itemsize / 4)
    each = -(-count // tasks)
    block = -(-rows.size // -(-tasks // count) // _STRIP) * _STRIP
    blocks = -(-rows.size // block)
    sizes = (
        rows.strides[0],
        columns.strides[1],
        rows.size,
        columns.size,
        block,
        blocks,
        count,
        each,
        len(others),
    )

    def emit(code: Assembler, source: Address, target: Address) -> None:
        kernel = Symbol(_library(itemsize), "planes")
        code.launch_at(
            kernel, -(-count // each) * blocks, source, target, code.constant(table), itemsize, *sizes
        )

    return emit
