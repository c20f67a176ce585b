"""Choosing the loops of a fused region: which dimension fills the vectors, and how work is cut into tasks.

A kernel has an outer walk, an inner walk, and a loop over the vector dimension. Usually vectors run along
the last column dimension, and the order is outer (rows), inner (other columns), vector. Where rows are
short or strided, vectors run `across` the last row dimension: outer (other rows), vector, inner (columns).
Sums of such columns run `down` them instead: outer (columns), inner (other rows), vector.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from pullback.compiler.region import Node, Region, Space
from pullback.core.dtypes import is_complex, is_float
from pullback.core.spec import Shape
from pullback.cpu.assembler import task_count
from pullback.cpu.interior import Verdicts, find_interior
from pullback.cpu.machine import processor
from pullback.cpu.templates import calls_a_series
from pullback.cpu.walks import Dimension, walk_table
from pullback.ops import scalar

STRIDED = 2
NEAR = 17  # a stride below which a gather uses its cache lines well. Others are transposed first
_CHEAP = {scalar.add, scalar.subtract, scalar.multiply, scalar.negative, scalar.abs, scalar.zmul}
_CHEAP |= {scalar.maximum, scalar.minimum, scalar.where, scalar.cast, scalar.bitcast}
_CHEAP |= {scalar.equal, scalar.not_equal, scalar.less, scalar.less_equal}
_CHEAP |= {scalar.bitwise_and, scalar.bitwise_or, scalar.bitwise_xor, scalar.bitwise_invert}
_MAX_OUTER_BLOCKS = 256  # that keep partial sums of the columns
_FEW_ROWS = 32
_MAX_TILED = 16  # lanes of a vector that spans tiny dimensions, as those of spins are
_LOOP = 8  # cycles to start a loop, and as many for a last vector where masks are slow
_LONG = 1 << 18  # points over all runs, from which a faster kernel pays for its longer compilation
_MANY = 1 << 12  # points, from which a kernel for their shape alone does
_TILE = 64  # elements of the vector dimension: a block is a multiple of it, and a transposed block just one

_runs = ContextVar("runs", default=1)


class Stream(NamedTuple):
    """An access, as far as a kernel's code depends on it."""

    buffer: int
    pattern: int
    strays: bool


class Nest(NamedTuple):
    """What a kernel's code depends on, besides its region. Accesses with equal strides share a pattern."""

    lanes: int
    across: bool
    down: bool
    ranks: tuple[int, int]  # of the outer and inner walks: 0, 1, or 2 for any more
    accesses: tuple[Stream, ...]
    steps: Shape  # each pattern's stride in the vector dimension: 0, 1, -1 or STRIDED
    per_row: tuple[bool, ...]  # whether each pattern stands still within a row
    tiles: tuple[Shape, ...]  # if a vector spans several tiny dimensions, each pattern's offset in each lane
    whole: bool = False  # whether every vector is full
    short: bool = False  # whether a block has so few rows that its sums of columns may stay in float32
    prefetches: bool = False
    verdicts: Verdicts = ()  # of the tests for edges, in the interior


class Extents(NamedTuple):
    """What a kernel reads of its loops when it runs. A task is a block of `outer` and a block of `length`."""

    outer: int
    outer_block: int
    outer_blocks: int
    length: int
    block: int
    blocks: int
    inner: int
    padded: int  # `length` in whole tiles
    outer_rank: int
    inner_rank: int
    interior_start: int = 0
    interior_stop: int = 0


class Loops(NamedTuple):
    """`table` has the vector dimension's size and strides, then the two walks' tables."""

    nest: Nest
    extents: Extents
    table: list[int]
    vector: int | None  # which of the space's dimensions fills the vectors, counting rows first


def is_costly(node: Node) -> bool:
    return node.kind == "lookup" or (node.kind == "map" and node.detail[0] not in _CHEAP)


def is_series(node: Node) -> bool:
    """Whether it takes some tens of instructions."""
    return node.kind == "map" and calls_a_series(node.detail[1])


def _is_a_chain(nodes: Sequence[Node]) -> bool:
    """Whether so many instructions wait for each other that the processor has room for a second vector."""
    costly = [node for node in nodes if is_costly(node) and not node.per_row]
    return len(costly) >= 4 or any(map(is_series, costly))


@contextmanager
def repeated(times: int) -> Iterator[None]:
    """The kernels that are planned meanwhile will run that many times a call."""
    token = _runs.set(_runs.get() * times)
    try:
        yield
    finally:
        _runs.reset(token)


def _cycles(nodes: Sequence[Node]) -> float:
    """Roughly, for one vector."""
    return 2 + sum(12 if is_costly(node) else 0.5 for node in nodes)


class _Costs(NamedTuple):
    """What prices a choice of the vector dimension."""

    lanes: int
    work: float  # the cycles of one vector's arithmetic
    streams: Sequence[int]  # for each pattern, the vectors that its accesses move

    def along(self, dimension: Dimension) -> float:
        """Cycles for each point."""
        lanes, memory = self.lanes, 0.0
        for distance, streams in zip(map(abs, dimension.strides), self.streams):
            each = 0.5 if distance == 0 else 2 if distance == 1 else (1.5 if distance < NEAR else 4) * lanes
            memory += streams * each
        masked = _LOOP * (dimension.size % lanes > 0 and not processor().masks)
        return (-(-dimension.size // lanes) * (self.work + memory) + _LOOP + masked) / dimension.size


def _arranged(
    region: Region, rows: list[Dimension], columns: list[Dimension], costs: _Costs
) -> tuple[bool, list[Dimension], Dimension, list[Dimension]]:
    """`across`, and the outer, vector and inner dimensions."""
    kinds, reductions = {s.kind for s in region.sinks}, sum(node.kind == "reduce" for node in region.nodes)
    if not reductions and kinds <= {"store", "total"}:  # rows and columns mean nothing, so any order will do
        rest = rows + columns
        best = rest.pop(min(reversed(range(len(rest))), key=lambda i: costs.along(rest[i])))
        return False, sorted(rest, key=lambda d: -min(filter(None, map(abs, d.strides)), default=0)), best, []
    if rows and columns and "columns" not in kinds:
        row_work = 15 * reductions + _cycles([node for node in region.nodes if node.per_row])
        along = costs.along(columns[-1]) + row_work / math.prod(d.size for d in columns)
        across = costs.along(rows[-1]) < along
    else:
        across = not columns
    return (True, rows[:-1], rows[-1], columns) if across else (False, rows, columns[-1], columns[:-1])


def _runs_down(region: Region, rows: list[Dimension], columns: list[Dimension], costs: _Costs) -> bool:
    kinds = {sink.kind for sink in region.sinks} | {node.kind for node in region.nodes}
    if "columns" not in kinds or kinds & {"reduce", "row_store", "row_total"} or not (rows and columns):
        return False
    return rows[-1].size >= _TILE and costs.along(rows[-1]) < costs.along(columns[-1])


def _suits_tiles(region: Region, space: Space) -> bool:
    """Whether it only maps, and over dimensions so tiny that any two fit a vector."""
    sizes = space.rows + space.columns
    return (
        math.prod(sizes) >= _MANY
        and max(sizes) ** 2 <= _MAX_TILED
        and all(sink.kind == "store" for sink in region.sinks)
        and not any(node.kind in ("reduce", "guard") for node in region.nodes)
        and not any(access.strays for access in space.accesses)
    )


def _tiled(dimensions: list[Dimension]) -> tuple[list[Dimension], Dimension, tuple[Shape, ...]]:
    """The other dimensions, the one that stands for the innermost few, and the patterns' offsets in that."""
    rest = sorted(dimensions, key=lambda d: -abs(d.strides[-1]))
    tiles: list[Shape] = [(0,)] * len(dimensions[0].strides)
    while len(tiles[0]) * rest[-1].size <= _MAX_TILED:
        size, strides = rest.pop()
        tiles = [tuple(i * s + at for i in range(size) for at in tile) for s, tile in zip(strides, tiles)]
    dense = tuple(range(len(tiles[0])))
    steps = tuple(1 if tile == dense else STRIDED if any(tile) else 0 for tile in tiles)
    return rest, Dimension(len(dense), steps), tuple(tiles)


def _cut(region: Region, nest: Nest, outer: Shape, length: int, inner: Shape, tasks: int) -> Extents:
    """The loops of these sizes, in about so many tasks."""
    count, padded, strided = math.prod(outer), -(-length // _TILE) * _TILE, STRIDED in nest.steps
    if nest.down:  # strided columns share their cache lines, and a total has one result for each block
        most = 1 if strided or any(sink.kind == "total" for sink in region.sinks) else count
    elif any(sink.kind == "columns" for sink in region.sinks):  # each outer block has sums of its own
        most = min(-(-count // _FEW_ROWS), _MAX_OUTER_BLOCKS)
    else:
        most = count
    if not nest.across and any(node.kind == "reduce" for node in region.nodes):
        block = padded
    elif strided and count >= 8 and not (nest.across or nest.down):
        block = _TILE
    else:
        block = -(-padded // _TILE // -(-tasks // min(most, tasks))) * _TILE
    blocks = -(-length // block)
    outer_block = -(-count // min(most, -(-tasks // blocks)))
    outer_blocks, ranks = -(-count // outer_block), (len(outer), len(inner))
    return Extents(count, outer_block, outer_blocks, length, block, blocks, math.prod(inner), padded, *ranks)


def plan_loops(region: Region, space: Space, *, may_run_down: bool = True) -> Loops:
    """The loops for one size of a region. Few of its sizes differ in their `Nest`."""
    patterns = list(dict.fromkeys((access.rows, access.columns) for access in space.accesses))
    accesses = tuple(Stream(a.buffer, patterns.index((a.rows, a.columns)), a.strays) for a in space.accesses)
    rows, columns = (
        [Dimension(size, tuple(pattern[side][i] for pattern in patterns)) for i, size in enumerate(sizes)]
        for side, sizes in enumerate((space.rows, space.columns))
    )
    sizes = [node.dtype.itemsize for node in region.nodes if is_float(node.dtype)]
    lanes = processor().vector_bytes // max(sizes or [4, *(node.dtype.itemsize for node in region.nodes)])
    if not rows and not columns:
        lanes, rows = 1, [Dimension(1, (0,) * len(patterns))]
    streams = [0] * len(patterns)
    for buffer, pattern, _ in accesses:
        streams[pattern] += 1 + (buffer >= 0 and is_complex(region.buffers[buffer]))
    costs, points = _Costs(lanes, _cycles(region.nodes), streams), math.prod(space.rows + space.columns)

    tiles: tuple[Shape, ...] = ()
    if down := may_run_down and _runs_down(region, rows, columns, costs):
        across, outer, vector, inner = False, columns, rows[-1], rows[:-1]
    else:
        across, outer, vector, inner = _arranged(region, rows, columns, costs)
    long = points * _runs.get() >= _LONG
    if _suits_tiles(region, space):
        outer, vector, tiles = _tiled(rows + columns)
        lanes = vector.size
    elif long and (vector.size >= 16 * lanes or vector.size % (2 * lanes) == 0) and _is_a_chain(region.nodes):
        lanes *= 2

    within, outer_sizes = inner if across else [*inner, vector], tuple(d.size for d in outer)
    nest = Nest(
        lanes,
        across,
        down,
        ranks=(min(len(outer), 2), min(len(inner), 2)),
        accesses=accesses,
        steps=tuple(stride if abs(stride) <= 1 else STRIDED for stride in vector.strides),
        per_row=tuple(not any(d.strides[i] for d in within) for i in range(len(patterns))),
        tiles=tiles,
    )
    tasks = task_count(points * costs._replace(lanes=lanes).along(vector))
    extents = _cut(region, nest, outer_sizes, vector.size, tuple(d.size for d in inner), tasks)
    # Small kernels do without these, so that one serves all their sizes.
    whole = (long or bool(tiles)) and vector.size % lanes == 0
    by_column = any(sink.kind == "columns" for sink in region.sinks) and not down
    short = points >= _LONG and by_column and extents.outer_block <= _FEW_ROWS
    nest = nest._replace(whole=whole, short=short, prefetches=whole and points >= _LONG)
    position = next((i for i, dimension in enumerate(rows + columns) if dimension is vector), None)
    if long and position is not None and not tiles and lanes > 1:
        verdicts, start, stop = find_interior(region, space, position, lanes)
        nest = nest._replace(verdicts=verdicts)
        extents = extents._replace(interior_start=start, interior_stop=stop)
    return Loops(
        nest, extents, [vector.size, *vector.strides, *walk_table(outer), *walk_table(inner)], position
    )
