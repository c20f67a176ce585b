"""A kernel for contractions of tensors where they lie, whatever the order of their axes.

Tables give the offset of each row, column and term in each tensor. The kernel copies a block of the second
operand into panels two vectors wide, and multiplies each by a few rows of the first, in registers. So it
needs no permuted copy, and seldom copies the first operand at all, where BLAS would copy both.

It sees real numbers only. A complex term is two: `a.real * b` and `a.imag * (1j * b)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.core.dtypes import Array, DType, int32, int64, is_complex, real_of
from pullback.cpu.assembler import Address, Assembler, Routine, task_count
from pullback.cpu.ir import Builder, Pointer, Value
from pullback.cpu.machine import vector_lanes
from pullback.cpu.packed import exchanged, joined
from pullback.cpu.threads import thread_count
from pullback.ops.gemm import Axis, Conj, by_role, extent, offsets

_VECTORS, _HEIGHT = 2, 6  # of a tile. Its twelve sums and their factors fill AVX2's sixteen registers
_DEPTH = 256  # terms at a time, so that a tile's rows stay in the first-level cache
_BLOCK_BYTES = 1 << 18  # of panels, which stay in the second-level cache
_SHALLOW_BLOCK_BYTES = 1 << 14  # or in the first, if that leaves the block wide enough
_MIN_COLUMNS = 128  # of a block, among which the cost of fetching a row is shared
_STRIP = 16  # terms that are copied side by side, whose lines are then read to their ends
_MAX_TABLE = 1 << 18  # entries
_LINE = 64  # bytes
_CACHE_BYTES, _FETCHED = 1 << 22, 4  # a larger tensor comes in short runs, at so many bytes a cycle


class _Sizes(NamedTuple):
    """The kernel's integer arguments. Rows count tiles, and columns count panels."""

    tiles: int
    panels: int
    terms: int
    depth: int
    tiles_each: int
    panels_each: int
    row_blocks: int
    column_blocks: int
    copies_rows: int


def _ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def _even_share(size: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return _ceil_div(size, _ceil_div(size, most))


def _table(
    axes: Sequence[Axis], tensors: Sequence[int], group: int = 1, lanes: int = 1, unit: int = 1
) -> Array:
    """For each `lanes` points: their offsets in each tensor, then for each whether those are consecutive.

    `axes` are innermost first. The last `unit` points are repeated, up to a multiple of `group`.
    """
    places = np.stack([offsets(axes, i) for i in tensors])
    places = np.hstack([places, np.tile(places[:, -unit:], -places.shape[1] % group // unit)])
    places = places.reshape(len(tensors), -1, lanes).swapaxes(0, 1)
    parts = [places.reshape(len(places), -1), *[(np.diff(places) == 1).all(-1)] * (lanes > 1)]
    return np.concatenate(parts, axis=1, dtype=int32)


def _run(axes: Sequence[Axis], tensor: int) -> int:
    """How many of the leading points of `axes` are consecutive in a tensor."""
    length = 1
    for size, strides in axes:
        if strides[tensor] != length:
            break
        length *= size
    return length


class Tiling:
    """One way to run a contraction: with vectors along the second operand, or the first if `swapped`."""

    def __init__(self, axes: Sequence[Axis], dtype: DType, conj: Conj, swapped: bool) -> None:
        self.dtype, self.swapped, self.parts = dtype, swapped, 1 + is_complex(dtype)
        self.conj = conj[::-1] if swapped else conj
        order = (1, 0, 2) if swapped else (0, 1, 2)
        axes = [Axis(size, tuple(self.parts * strides[i] for i in order)) for size, strides in axes]
        self.batch, self.rows, self.columns, self.inner = by_role(sorted(axes, key=lambda a: a.strides[2]))
        self.rows.sort(key=lambda axis: axis.strides[0 if extent(self.inner) > extent(self.columns) else 2])
        self.inner.sort(key=lambda axis: axis.strides[extent(self.columns) > extent(self.rows)])
        if self.parts > 1:
            self.columns.insert(0, Axis(2, (0, 1, 1)))
            self.inner.insert(0, Axis(2, (1, 0, 0)))
        self.lanes = vector_lanes(real_of(dtype))
        self.height = max(2, _even_share(extent(self.rows), _HEIGHT))
        self.width = _VECTORS * self.lanes
        tiles, panels = _ceil_div(extent(self.rows), self.height), _ceil_div(extent(self.columns), self.width)
        terms, item = extent(self.inner), real_of(dtype).itemsize
        depth = self.parts * _even_share(terms // self.parts, _DEPTH // self.parts)
        most = max(_SHALLOW_BLOCK_BYTES // (depth * item), _MIN_COLUMNS * 8 // item) // self.width
        panels_each = _even_share(panels, min(most, _BLOCK_BYTES // (depth * self.width * item)))
        # Terms that each lie in a line of their own would evict one another before the next panel came.
        copies = depth > 32 and panels_each > 1 and _run(self.inner, 0) * item < _LINE
        blocks = _ceil_div(panels, panels_each)
        self.sizes = _Sizes(tiles, panels, terms, depth, tiles, panels_each, 1, blocks, int(copies))

    @property
    def fits(self) -> bool:
        """Whether its tables are small, and its offsets 32-bit."""
        groups = self.batch, self.rows, self.columns, self.inner
        reach = max(axis.size * max(axis.strides) for group in groups for axis in group)
        return max(map(extent, groups)) <= _MAX_TABLE and reach < 1 << 31

    def cycles(self) -> float:
        tiles, panels, terms, depth, _, _, _, blocks, copies = self.sizes
        rows, vectors = tiles * self.height, panels * _VECTORS

        def moving(tensor: int) -> float:
            """The cycles for one vector, which is moved lane by lane unless it lies within a run."""
            run = _run(self.columns, tensor)
            whole = 1 if not run % self.lanes else max(0, 1 - self.lanes / run)
            return 2 * whole + (1 - whole) * 1.5 * self.lanes

        products = tiles * panels * terms * max(self.height, 4)  # two a cycle, each of four cycles
        stores = _ceil_div(terms, depth) * (rows * vectors * moving(2) + 20 * tiles * panels)
        copying = terms // self.parts * vectors * moving(1) + copies * blocks * rows * terms
        # The first operand comes again for each block, and the result for each depth.
        passes = (
            (blocks, rows * terms),
            (1, terms * vectors * self.lanes),
            (_ceil_div(terms, depth), rows * vectors * self.lanes),
        )
        item = real_of(self.dtype).itemsize
        fetching = sum(count * size * item for count, size in passes if size * item > _CACHE_BYTES) / _FETCHED
        return extent(self.batch) * (products + stores + copying + fetching + 60 * blocks)

    def routine(self) -> Routine:
        count, sizes = extent(self.batch), self.sizes
        # Each block of rows copies the panels again, so there are only enough to share the work evenly.
        wanted = min(task_count(self.cycles()), 2 * thread_count() if thread_count() > 1 else 1)
        tiles_each = _ceil_div(sizes.tiles, _ceil_div(wanted, count * sizes.column_blocks))
        sizes = sizes._replace(tiles_each=tiles_each, row_blocks=_ceil_div(sizes.tiles, tiles_each))
        blocks = count * sizes.row_blocks * sizes.column_blocks
        share = _ceil_div(blocks, task_count(self.cycles()))
        tables = [
            _table(self.batch, (0, 1, 2)),
            _table(self.rows, (0, 2), self.height, self.height),
            _table(self.columns, (1, 2), self.width, self.lanes, self.parts),
            _table(self.inner, (0,)),
            _table(self.inner, (1,)),
            np.arange(sizes.depth, dtype=int32) * self.height,  # of the terms of copied rows
        ]
        # What multiplies the parts of `b`, and then those parts exchanged, to give `b` and `1j * b`.
        flip_a, flip_b = (-1 if flag else 1 for flag in self.conj)
        signs = np.tile(
            np.array([[1, flip_b], [-flip_a * flip_b, flip_a]], real_of(self.dtype)), self.lanes // 2
        )

        def emit(code: Assembler, a: Address, b: Address, out: Address, _: Address) -> None:
            operands = (b, a) if self.swapped else (a, b)
            constants = map(code.constant, (*tables, signs))
            key = self.dtype, self.height
            code.launch(
                _write, key, _ceil_div(blocks, share), *operands, out, *constants, blocks, share, *sizes
            )

        m, n, k = extent(self.rows), extent(self.columns) // self.parts, sizes.terms // self.parts
        return Routine(f"kernel contract {m}x{n}x{k}{f', {count} times' * (count > 1)}", emit)


def _write(b: Builder, given: Pointer, task: Value, _: Value, dtype: DType, height: int) -> None:
    """A task takes `share` blocks, each of some rows and some columns of one matrix."""
    writer, blocks, share = _Writer(b, given, dtype, height), given[10], given[11]
    with b.loop(task * share, _least(task * share + share, blocks), once=True) as block:
        writer.block(block)


class _Writer:
    def __init__(self, b: Builder, given: Pointer, dtype: DType, height: int) -> None:
        self.b, self.height, self.complex, self.real = b, height, is_complex(dtype), real_of(dtype)
        self.lanes = lanes = vector_lanes(self.real)
        self.tensors = [given[i].pointer(self.real) for i in range(3)]
        tables = [given[i].pointer(int32) for i in range(3, 9)]
        self.batch, self.rows, self.columns, self.of_a, self.of_b, self.of_copy = tables
        self.signs = given[9].pointer(self.real, lanes)
        self.sizes = [given[12 + i] for i in range(len(_Sizes._fields))]
        self.packed = b.array(self.real, _BLOCK_BYTES // (lanes * self.real.itemsize), lanes)
        self.copied = b.array(self.real, _DEPTH * height)
        self.spilled = b.array(self.real, height * _VECTORS, lanes)

    def block(self, number: Value) -> None:
        tiles, panels, terms, depth, tiles_each, panels_each, down, across, copies = self.sizes
        b, height, matrix = self.b, self.height, number // across // down
        x, y, out = (start + self.batch[3 * matrix + i].astype(int64) for i, start in enumerate(self.tensors))
        top, left = number // across % down * tiles_each, number % across * panels_each
        bottom, right = _least(top + tiles_each, tiles), _least(left + panels_each, panels)
        with b.loop(0, (terms + depth - 1) // depth, once=True) as layer:
            first = layer * depth
            count = _least(terms - first, depth)
            with (
                b.loop(0, count, _STRIP, once=True) as k,
                b.loop(left * _VECTORS, right * _VECTORS, once=True) as vector,
            ):
                target = (
                    self.packed + ((vector // _VECTORS - left) * count + k) * _VECTORS + vector % _VECTORS
                )
                self.copy_columns(target, y, vector, self.of_b + first + k, _least(count - k, _STRIP))
            with b.loop(top, bottom, once=True) as tile:
                entry = self.rows + tile * (2 * height + 2)
                rows = [x + entry[i].astype(int64) for i in range(height)]
                with b.when(copies != 0):
                    self.copy_rows(self.copied, rows, entry[2 * height] != 0, self.of_a + first, count)
                rows = [_either(copies != 0, self.copied + i, row) for i, row in enumerate(rows)]
                terms_at = _either(copies != 0, self.of_copy, self.of_a + first)
                with b.loop(left, right, once=True) as panel:
                    sums = self.multiply(
                        rows, terms_at, self.packed + (panel - left) * count * _VECTORS, count
                    )
                    self.store(out, entry + height, panel, sums, first > 0)

    def column_entry(self, vector: Value) -> Pointer:
        return self.columns + vector * (2 * self.lanes + 2)

    def copy_columns(
        self, target: Pointer, y: Pointer, vector: Value, terms_at: Pointer, count: Value
    ) -> None:
        b, lanes, entry = self.b, self.lanes, self.column_entry(vector)
        whole, signs = entry[2 * lanes] != 0, [self.signs[i] for i in range(2 * self.complex)]
        for consecutive in True, False:
            with b.when(whole if consecutive else ~whole):
                places = [y + entry[i].astype(int64) for i in range(1 if consecutive else lanes)]
                with b.loop(0, count, 1 + self.complex, once=True) as k:
                    offset = terms_at[k].astype(int64)
                    value = (
                        (places[0] + offset).load(lanes)
                        if consecutive
                        else joined([p[offset] for p in places])
                    )
                    target[k * _VECTORS] = value * signs[0] if self.complex else value
                    if self.complex:
                        target[(k + 1) * _VECTORS] = exchanged(value) * signs[1]

    def copy_rows(
        self, target: Pointer, rows: Sequence[Pointer], whole: Value, terms_at: Pointer, count: Value
    ) -> None:
        b, height = self.b, self.height
        with b.when(whole), b.loop(0, count, once=True) as k:
            source = rows[0] + terms_at[k].astype(int64)
            (source + _LINE // self.real.itemsize + height).prefetch()  # for the next tile
            (target + k * height).store(source.load(height))
        with b.when(~whole), b.loop(0, count, once=True) as k:
            offset = terms_at[k].astype(int64)
            for i, row in enumerate(rows):
                target[k * height + i] = row[offset]

    def multiply(
        self, rows: Sequence[Pointer], terms_at: Pointer, panel: Pointer, count: Value
    ) -> list[list[Value]]:
        b, zero = self.b, self.b.value(0, self.real).spread(self.lanes)
        sums = [[b.variable(zero) for _ in range(_VECTORS)] for _ in rows]
        with b.loop(0, count, once=True) as k:
            offset, factors = terms_at[k].astype(int64), [panel[k * _VECTORS + j] for j in range(_VECTORS)]
            for row, totals in zip(rows, sums):
                value = row[offset].spread(self.lanes)
                for total, factor in zip(totals, factors):
                    total.value = value.intrinsic("fmuladd", factor, total.value)
        return [[total.value for total in totals] for totals in sums]

    def store(self, out: Pointer, rows: Pointer, panel: Value, sums: list[list[Value]], adds: Value) -> None:
        """An edge repeats a row or a column, so all that is to be added to is read before any is written."""
        b, lanes, height = self.b, self.lanes, self.height
        entries = [self.column_entry(panel * _VECTORS + j) + lanes for j in range(_VECTORS)]
        whole = (entries[0][lanes + 1] & entries[1][lanes + 1]) != 0
        with b.when(whole):
            starts = [out + entry[0].astype(int64) for entry in entries]
            places = [start + rows[i].astype(int64) for i in range(height) for start in starts]
            values = [value for row in sums for value in row]
            with b.when(adds):
                for place, value in zip(places, [v + p.load(lanes) for p, v in zip(places, values)]):
                    place.store(value)
            with b.when(~adds):
                for place, value in zip(places, values):
                    place.store(value)
        with b.when(~whole):
            for i, value in enumerate(value for row in sums for value in row):
                self.spilled[i] = value
            spilled, starts = (
                self.spilled.cast(self.real),
                [out + rows[i].astype(int64) for i in range(height)],
            )
            for writing in False, True:
                with b.when(adds | writing), b.loop(0, _VECTORS * lanes, once=True) as j:
                    column = entries[0][j + j // lanes * (lanes + 2)].astype(int64)
                    for i, start in enumerate(starts):
                        if writing:
                            start[column] = spilled[i * _VECTORS * lanes + j]
                        else:
                            spilled[i * _VECTORS * lanes + j] += start[column]


def _least(a: Value, b: Value | int) -> Value:
    return a.intrinsic("smin", b)


def _either(condition: Value, first: Pointer, second: Pointer) -> Pointer:
    return condition.select(first.address, second.address).pointer(first.dtype)


def tiling(axes: Sequence[Axis], dtype: DType, conj: Conj) -> Tiling:
    """The faster way. No axis may be empty."""
    return min((Tiling(axes, dtype, conj, swapped) for swapped in (False, True)), key=Tiling.cycles)
