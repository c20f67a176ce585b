"""How the threads of a generated kernel cover a region's rows and columns."""

from __future__ import annotations

import math
from typing import NamedTuple

from pullback.compiler.passes import stages
from pullback.compiler.region import Access, Region, Space
from pullback.gpu.kernels.launch import ceil_div

_THREADS = 256
_REGISTERS = 1 << 16  # of a multiprocessor
_MAX_ROW_BLOCKS = 65535
_ITEMS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # few choices, so that a new width rarely compiles
_SMALL = 1 << 12  # elements, below which the plainest kernel is as fast as any
_HELD_BYTES = 64  # of one value, per thread, where a row stays in registers
_HEAVY_WORDS = 72  # computed for each point; past these, one vector's temporaries fill a thread's registers
_HEAVY_REGISTERS = 128


class Tiling(NamedTuple):
    """A block is `across` threads along a row by `down` rows. It takes a tile of columns at a time."""

    across: int
    down: int
    vector: int  # neighbouring columns that a thread moves at once
    items: int  # vectors per thread in a tile
    grid: tuple[int, int]  # blocks along the columns, and along the rows
    looping: bool  # whether a block takes several tiles of a row; if not, values stay in registers
    rows_first: bool = False  # whether neighbouring threads take neighbouring rows
    residents: int = 0  # if set, blocks that must fit a multiprocessor at once, which caps the registers
    slow_doubles: bool = False  # whether a double addition for each element would show in the time

    @property
    def threads(self) -> int:
        return self.across * self.down

    @property
    def elements(self) -> int:
        """How many columns of a tile one thread takes."""
        return self.vector * self.items


def _power_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def is_packed(access: Access, vector: int) -> bool:
    """Whether `vector` neighbouring columns are one aligned load or store."""
    *outer, inner = (access.offset, *access.rows, *(access.columns or (0,)))
    return inner == 1 and not access.strays and not any(stride % vector for stride in outer)


def choose(region: Region, space: Space, multiprocessors: int) -> Tiling:
    rows, columns = math.prod(space.rows), math.prod(space.columns)
    varying = [a for a in space.accesses if a.buffer >= 0 and any(a.columns)]
    itemsize = max([4, *(region.buffers[a.buffer].itemsize for a in varying)])
    vector = 16 // itemsize if rows * columns >= _SMALL and space.columns else 1
    if 2 * sum(a.strays for a in varying) > len(varying):  # a stencil, whose loads are of single elements
        vector = 1
    while vector > 1 and (space.columns[-1] % vector or not any(is_packed(a, vector) for a in varying)):
        vector //= 2
    # Accesses for which the next row is nearer than the next column.
    full = [a for a in varying if any(a.rows)]
    turned = [a for a in full if 0 < abs(a.rows[-1]) < abs(a.columns[-1])]
    vectors, kinds = columns // vector, {sink.kind for sink in region.sinks}

    if any(node.kind == "reduce" for node in region.nodes):
        if 2 * len(turned) > len(full) and "columns" not in kinds:
            return _strided_rows(rows, columns, itemsize)
        return _rows(region, space, rows, vectors, vector, itemsize, multiprocessors)

    across = min(_power_above(vectors), _THREADS)
    if "columns" in kinds:
        across = 1 if 2 * len(turned) > len(full) else min(_power_above(space.columns[-1] // vector), 32)
        across = max(across, _THREADS // _power_above(ceil_div(rows, 4)))
        down, column_blocks = _THREADS // across, ceil_div(vectors, across)
        row_blocks = ceil_div(rows, 16 * down)
        if row_blocks > 1:  # a second kernel is due anyway, so shorter sums may fill the device
            row_blocks = max(row_blocks, min(ceil_div(rows, 2 * down), 4 * multiprocessors // column_blocks))
        row_blocks = min(row_blocks, max(1, 8 * multiprocessors // column_blocks))
        return Tiling(across, down, vector, 1, (column_blocks, row_blocks), False)

    if turned:  # a warp then reads whole sectors in both directions
        across = min(across, max(4, 8 // vector))
    large = rows * columns >= 1 << 20 and vectors >= 4 * across and len(region.nodes) < 200
    items, down = (2 if vector * itemsize == 16 else 4) if large else 1, _THREADS // across
    column_blocks, row_blocks = ceil_div(vectors, across * items), min(ceil_div(rows, down), _MAX_ROW_BLOCKS)
    totals = bool(kinds & {"total", "row_total"})
    if totals:  # each block leaves a partial result, and one block alone needs no second kernel
        limit = 1 if rows * columns <= _SMALL else 32 * multiprocessors
        row_blocks = min(row_blocks, limit)
        column_blocks = min(column_blocks, limit // row_blocks)
    return Tiling(across, down, vector, items, (column_blocks, row_blocks), totals)


def _computed_words(region: Region) -> int:
    return sum(ceil_div(n.dtype.itemsize, 4) for n in region.nodes if n.kind == "map" and not n.per_row)


def _held_words(region: Region, space: Space) -> int:
    """The most registers per column in use: across a reduction, or by the loads, which start together."""
    nodes, levels = region.nodes, stages(region.nodes)
    passes: list[list[int]] = [[] for _ in nodes]  # those that read each node
    for sink in region.sinks:
        for part in sink.nodes:
            passes[part].append(levels[part])
    held = [0] * max(levels)
    for number, node in reversed(list(enumerate(nodes))):
        if node.kind == "reduce":
            passes[node.args[0]].append(levels[number] - 1)
        elif not node.per_row and passes[number]:
            for arg in node.args:
                passes[arg].append(min(passes[number]))
            for level in range(0 if node.kind == "load" else min(passes[number]), max(passes[number])):
                held[level] += ceil_div(node.dtype.itemsize, 4)
    sums = (part for sink in region.sinks if sink.kind == "columns" for part in sink.nodes)
    loads = (node for node in nodes if node.kind == "load" and any(space.accesses[node.detail[0]].rows))
    requested = sum(ceil_div(node.dtype.itemsize, 4) for node in loads if not node.per_row)
    return max(1, requested, *held) + sum(ceil_div(nodes[part].dtype.itemsize, 4) for part in sums)


def _rows(
    region: Region, space: Space, rows: int, vectors: int, vector: int, itemsize: int, multiprocessors: int
) -> Tiling:
    """Each row belongs to some threads of one block, which reduce it together."""
    sums_columns, words = any(sink.kind == "columns" for sink in region.sinks), _held_words(region, space)
    held = max(1, _HELD_BYTES // (vector * itemsize))
    if vectors > 1024 * held and not sums_columns:
        return Tiling(1024, 1, vector, max(1, held // 2), (1, min(rows, _MAX_ROW_BLOCKS)), True)
    heavy = _computed_words(region) > _HEAVY_WORDS
    while held > 1 and (heavy or words * held * vector > 80):
        held //= 2
    across = max(_power_above(ceil_div(vectors, held)), min(8, _power_above(vectors + 1) // 2))
    while across < min(vectors, _THREADS) and rows * across < _THREADS * multiprocessors:
        across *= 2
    across = min(across, 512)
    items, down = next(n for n in _ITEMS if n * across >= vectors), max(1, _THREADS // across)
    # Left alone, the compiler spends registers that more blocks would put to better use.
    registers = words * items * vector + (24 if sums_columns else 16) + 16 * (itemsize > 4)
    registers = max(_HEAVY_REGISTERS if heavy else 64, registers)
    residents = max(1, _REGISTERS // (across * down * registers))
    row_blocks = min(ceil_div(rows, down), residents * multiprocessors if sums_columns else _MAX_ROW_BLOCKS)
    return Tiling(across, down, vector, items, (1, row_blocks), False, residents=residents)


def _strided_rows(rows: int, columns: int, itemsize: int) -> Tiling:
    """As `_rows`, where a row is strided in memory and its neighbours lie next to it."""
    held = _HELD_BYTES // itemsize
    across = 1 if columns <= held else min(max(8, _power_above(ceil_div(columns, held))), 64)
    down = _THREADS if across == 1 else 32 if across <= 8 else 512 // across
    looping = columns > 2 * held * across
    items = held // 2 if looping else next(n for n in _ITEMS if n * across >= columns)
    return Tiling(
        across,
        down,
        1,
        items,
        (1, min(ceil_div(rows, down), _MAX_ROW_BLOCKS)),
        looping,
        True,
        1024 // (across * down),
    )
