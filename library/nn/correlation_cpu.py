"""`slide` and `overlap` on the CPU: native kernels over packed tiles."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import pullback as pb
from pullback.extend import DType, Spec, is_float, native
from pullback.nn.correlation import Axes, Axis, Geometry, Role
from pullback.nn.correlation_tiles import MOST_VECTORS, Tile, Tiling, Vector, strides, tiling

Builder: TypeAlias = native.Builder
Pointer: TypeAlias = native.Pointer
Value: TypeAlias = native.Value

_ROWS = 4  # output channels that share each loaded vector
_MOST_COLUMNS = 9  # each column takes an address register
_SLIDE_SHARE, _OVERLAP_SHARE = 0.75, 0.6  # of the vector registers, for sums; with more, LLVM spills them
_RUN = 1024  # terms that are added in a row; longer sums have a second level, to stay accurate
_CHUNK = 144  # taps, over all its channels, that a task of `overlap` takes
_TASKS = 64


class _Variant(NamedTuple):
    """All that a kernel is compiled for. Its sums are a block of `rows` by `columns` vectors."""

    dtype: DType
    lanes: int
    rank: int
    rows: int
    columns: int


class _Arguments(NamedTuple):
    """A kernel's arguments. Each axis's size, stride in `x` and packed size follow."""

    x: Any
    w: Any
    y: Any
    scratch: Any
    tiles: Any
    vectors: Any
    offsets: Any
    scratch_per_thread: Any
    tile_count: Any
    groups: Any
    inputs: Any
    outputs: Any
    elements: Any
    positions: Any
    taps: Any
    phases: Any
    stride: Any
    chunk: Any  # the channels of a task: outputs for `slide`, and inputs for `overlap`
    chunks: Any
    parts: Any  # into how many sums `overlap` splits the tiles


def _least(a: Value, b: Value | int) -> Value:
    return (a < b).select(a, b)


class _Kernel:
    """What both kernels are written with."""

    def __init__(self, b: Builder, given: Pointer, thread: Value, variant: _Variant) -> None:
        count = len(_Arguments._fields)
        self.b, self.variant, self.given = b, variant, _Arguments(*(given[i] for i in range(count)))
        self._axes = [[given[count + 3 * i + j] for j in range(3)] for i in range(variant.rank)]
        self.x, self.w, self.y = (address.pointer(variant.dtype) for address in self.given[:3])
        scratch = self.given.scratch + thread * self.given.scratch_per_thread
        self.packed = scratch.pointer(variant.dtype)
        # At the end of the scratch: for each phase, where a packed row's elements start and stop.
        self._ends = (scratch + self.given.scratch_per_thread).pointer(pb.int64) + -2 * self.given.phases
        self.offsets = self.given.offsets.pointer(pb.int64)
        self.zero = b.value(0, variant.dtype).spread(variant.lanes)

    def tile(self, index: Value) -> tuple[Any, list[Value]]:
        """A `Tile`, and its first element along each axis."""
        width = len(Tile._fields) + self.variant.rank
        row = self.given.tiles.pointer(pb.int64) + index * width
        values: list[Any] = [row[i] for i in range(width)]
        return Tile(*values[: len(Tile._fields)]), values[len(Tile._fields) :]

    def vector(self, index: Value) -> Any:
        row = self.given.vectors.pointer(pb.int64) + index * len(Vector._fields)
        values: list[Any] = [row[i] for i in range(len(Vector._fields))]
        return Vector(*values)

    @contextlib.contextmanager
    def _rows(self, channels: Value, origin: Sequence[Value]) -> Iterator[tuple[Value, Value, Value]]:
        """For each packed row: its number, where it starts in `x`, and whether it lies inside."""
        b = self.b
        with contextlib.ExitStack() as loops:
            row = loops.enter_context(b.loop(0, channels, once=True))
            offset, inside = row * self.given.elements, b.value(True, pb.bool)
            for (size, step, count), first in zip(self._axes[:-1], origin):
                i = loops.enter_context(b.loop(0, count, once=True))
                row, offset = row * count + i, offset + (first + i) * step
                inside = inside & (first + i >= 0) & (first + i < size)
            yield row, offset, inside

    def pack(self, source: Pointer, channels: Value, origin: Sequence[Value]) -> None:
        """Copy the elements under a tile. Stores may run over a row's end, into what is written later."""
        b, lanes, stride, phases = self.b, self.variant.lanes, self.given.stride, self.given.phases
        size, _, width = self._axes[-1]

        def before(element: Value | int, first: Value) -> Value:
            count: Value = (element - first + stride - 1) // stride
            return (count < 0).select(0, _least(count, width))

        ends = self._ends
        with b.loop(0, phases, once=True) as phase:
            ends[2 * phase], ends[2 * phase + 1] = (before(end, origin[-1] + phase) for end in (0, size))
        with self._rows(channels, origin) as (row, offset, inside), b.loop(0, phases, once=True) as phase:
            target, line = (
                self.packed + (row * phases + phase) * width,
                source + (offset + origin[-1] + phase),
            )
            start, stop = (inside.select(ends[2 * phase + i], 0) for i in range(2))
            with b.loop(0, start, lanes) as j:
                (target + j).store(self.zero)
            with b.when(stride == 1), b.loop(start, stop, lanes) as j:
                (target + j).store((line + j).load(lanes, _least(stop - j, lanes)))
            with b.when(stride == 2), b.loop(start, stop, lanes) as j:
                counts = (_least(2 * (stop - j) - 1 - skip, lanes) for skip in (0, lanes))
                low, high = ((line + (2 * j + i * lanes)).load(lanes, n) for i, n in enumerate(counts))
                (target + j).store(low.shuffle(range(0, 2 * lanes, 2), high))
            with b.when(stride > 2), b.loop(start, stop) as j:
                target[j] = line[j * stride]
            with b.loop(stop, width, lanes) as j:
                (target + j).store(self.zero)

    def block(self) -> list[list[native.Variable]]:
        return [
            [self.b.variable(self.zero) for _ in range(self.variant.columns)]
            for _ in range(self.variant.rows)
        ]

    def accumulate(
        self, block: Sequence[Sequence[native.Variable]], rows: Iterator[Value], columns: list[Value]
    ) -> None:
        """Add the outer product. The rows are loaded one by one, so that all else stays in registers."""
        for sums, a in zip(block, rows):
            for total, c in zip(sums, columns):
                fused = is_float(self.variant.dtype)
                total.value = a.intrinsic("fmuladd", c, total.value) if fused else a * c + total.value


def _write_slide(b: Builder, given: Pointer, task: Value, thread: Value, variant: _Variant) -> None:
    """A task is a chunk of the outputs, for one tile of one group."""
    k, lanes = _Kernel(b, given, thread, variant), variant.lanes
    n, terms = k.given, k.given.inputs * k.given.taps
    first, group = task % n.chunks * n.chunk, task // n.chunks % n.groups
    tile, origin = k.tile(task // n.chunks // n.groups)
    k.pack(k.x + group * n.inputs * n.elements, n.inputs, origin)
    stop = _least(first + n.chunk, n.outputs)
    with b.loop(first, stop, variant.rows) as output, b.loop(tile.start, tile.stop, variant.columns) as index:
        # A block that overhangs repeats its last row or column.
        channels = [group * n.outputs + _least(output + i, stop - 1) for i in range(variant.rows)]
        vectors = [k.vector(_least(index + j, tile.stop - 1)) for j in range(variant.columns)]
        weights, lines = [k.w + c * terms for c in channels], [k.packed + v.packed for v in vectors]
        totals = k.block()
        with b.loop(0, terms, _RUN, once=True) as run:
            sums = k.block()
            with b.loop(run, _least(run + _RUN, terms), once=True) as term:
                offset = k.offsets[term]
                k.accumulate(sums, (w[term] for w in weights), [(x + offset).load(lanes) for x in lines])
            for total, part in zip(*(sum(block, []) for block in (totals, sums))):  # noqa: RUF017
                total.value = total.value + part.value
        for j, vector in enumerate(vectors):
            for count in None, vector.count:  # a masked store is slow on some processors
                with b.when(vector.count == lanes if count is None else count < lanes):
                    for channel, row in zip(channels, totals):
                        (k.y + (channel * n.positions + tile.result + vector.result)).store(
                            row[j].value, count
                        )


def _write_overlap(b: Builder, given: Pointer, task: Value, thread: Value, variant: _Variant) -> None:
    """A task is a chunk of the inputs of one group, for a part of the tiles. It adds to that part's sums."""
    k, lanes = _Kernel(b, given, thread, variant), variant.lanes
    n = k.given
    first, group, part = task % n.chunks * n.chunk, task // n.chunks % n.groups, task // n.chunks // n.groups
    inputs = _least(n.inputs - first, n.chunk)
    terms = inputs * n.taps
    results = b.array(
        variant.dtype, MOST_VECTORS * variant.rows, lanes
    )  # a tile of `y`, with idle lanes zero
    block = b.array(variant.dtype, variant.rows * variant.columns, lanes)
    with b.loop(part * n.tile_count // n.parts, (part + 1) * n.tile_count // n.parts) as index:
        tile, origin = k.tile(index)
        k.pack(k.x + (group * n.inputs + first) * n.elements, inputs, origin)
        with b.loop(0, n.outputs, variant.rows) as output:
            channels = [group * n.outputs + _least(output + i, n.outputs - 1) for i in range(variant.rows)]
            with b.loop(tile.start, tile.stop) as row:
                vector = k.vector(row)
                for i, channel in enumerate(channels):
                    source = k.y + (channel * n.positions + tile.result + vector.result)
                    results[(row - tile.start) * variant.rows + i] = source.load(lanes, vector.count)
            with b.loop(0, terms, variant.columns) as term:
                lines = [k.packed + k.offsets[_least(term + j, terms - 1)] for j in range(variant.columns)]
                # Idle lanes multiply whatever lies beside by zero. Only if that gives NaN are they masked.
                total = _products(k, tile, lines, results, block, masked=False)
                with b.when((total != total).any()):
                    _products(k, tile, lines, results, block, masked=True)
                with b.loop(0, _least(n.outputs - output, variant.rows), once=True) as r:
                    channel = (part * n.groups + group) * n.outputs + output + r
                    sums = k.w + ((channel * n.inputs + first) * n.taps + term)
                    with b.loop(0, _least(terms - term, variant.columns), once=True) as j:
                        sums[j] = sums[j] + block[r * variant.columns + j].fold(Value.__add__)


def _products(
    k: _Kernel, tile: Any, lines: Sequence[Pointer], results: Pointer, block: Pointer, masked: bool
) -> Value:
    """Fill `block` with each row of `results` times each line, summed over a tile. Gives their total."""
    sums, rows = k.block(), k.variant.rows
    with k.b.loop(0, tile.stop - tile.start, once=True) as row:
        vector = k.vector(tile.start + row)
        columns = [(x + vector.packed).load(k.variant.lanes, vector.count if masked else None) for x in lines]
        k.accumulate(sums, (results[row * rows + i] for i in range(rows)), columns)
    values = [total.value for row_sums in sums for total in row_sums]
    for i, value in enumerate(values):
        block[i] = value
    return functools.reduce(Value.__add__, (block[i] for i in range(len(values))))


def _write_mend(b: Builder, given: Pointer, task: Value, thread: Value, dtype: DType, rank: int) -> None:
    """See `Mending`. A task is an output channel."""
    values: Iterator[Any] = (given[i] for i in itertools.count())
    x, other, result, w = (next(values).pointer(dtype) for _ in range(4))
    outputs, per_group, terms = itertools.islice(values, 3)
    kept, summed = (Role(*itertools.islice(values, len(Role._fields))) for _ in range(2))
    axes = [Axis(*itertools.islice(values, len(Axis._fields))) for _ in range(rank)]
    positions, taps = math.prod(axis.positions for axis in axes), math.prod(axis.taps for axis in axes)
    suspect = b.variable(b.value(False, pb.bool))
    with b.loop(task * terms, (task + 1) * terms) as i:
        suspect.value = suspect.value | ~(abs(w[i]) < math.inf)
    with b.when(suspect.value), b.loop(0, kept.size) as n, b.loop(0, positions) as position:
        place = result + (task * kept.per_output + n * kept.in_other + position)
        with b.when(place[0] != place[0]):
            total, term = b.variable(b.value(0, pb.float64)), b.variable(b.value(0))
            with b.repeat() as proceed:
                proceed((term.value < summed.size * taps) & (total.value == total.value))
                m, tap = term.value // taps, term.value % taps
                offset, step, inside = (
                    task // outputs * per_group + n * kept.in_x + m * summed.in_x,
                    1,
                    b.value(True, pb.bool),
                )
                p, k = position, tap
                for axis in reversed(axes):
                    at = p % axis.positions * axis.stride + k % axis.taps * axis.dilation - axis.low
                    offset, inside = offset + at * step, inside & (at >= 0) & (at < axis.size)
                    p, k, step = p // axis.positions, k // axis.taps, step * axis.size
                with b.when(inside):
                    factor = other[task * summed.per_output + m * summed.in_other + tap]
                    total.value = total.value + (x[offset] * factor).astype(pb.float64)
                term.value = term.value + 1
            place[0] = total.value.astype(dtype)


def _mend(
    code: native.Assembler, shape: Geometry, dtype: DType, sliding: bool, places: Sequence[native.Address]
) -> None:
    if is_float(dtype) and (roles := shape.mending(sliding)):
        sizes = shape.outputs, shape.inputs * shape.elements, shape.inputs * shape.taps
        given: tuple[Any, ...] = (
            *places[:3],
            places[1 if sliding else 2],
            *sizes,
            *roles.kept,
            *roles.summed,
            *itertools.chain(*roles.axes),
        )
        code.launch(_write_mend, (dtype, len(roles.axes)), shape.groups * shape.outputs, *given)


def _zeros(nbytes: int) -> native.Routine:
    return native.Routine("kernel zero", lambda code, *places: code.zero(places[2], nbytes))


def _variant(dtype: DType, shape: Geometry, columns: int, share: float) -> _Variant:
    """A block that takes that `share` of the registers, narrowed to divide `columns` about evenly."""
    lanes, rows = native.vector_lanes(dtype), min(shape.outputs, _ROWS)
    registers = lanes * dtype.itemsize // 2  # AVX2 has 16 of 32 bytes, and AVX-512 has 32 of 64
    widest = min(int(share * registers) // rows, _MOST_COLUMNS)
    return _Variant(dtype, lanes, len(shape.axes) + 1, rows, -(-columns // -(-columns // widest)))


def _launcher(
    write: Callable[..., None], variant: _Variant, shape: Geometry, cut: Tiling, channels: int
) -> tuple[Callable[..., None], int]:
    """A function that launches the kernel, and the scratch bytes that it needs."""
    packed = (channels * math.prod(cut.packed) + 2 * variant.lanes) * variant.dtype.itemsize
    per_thread = (
        -(-(packed + 2 * pb.int64.itemsize * cut.packed[-2]) // 64) * 64
    )  # threads share no cache line
    steps = [shape.groups * shape.inputs * shape.elements, *strides([axis.size for axis in shape.axes])]
    counts = (*cut.packed[:-2], cut.packed[-1])
    axes = [n for axis, step, count in zip(cut.axes, steps, counts) for n in (axis.size, step, count)]

    def launch(
        code: native.Assembler, places: Sequence[native.Address], chunk: int, chunks: int, parts: int
    ) -> None:
        tables = (code.constant(table) for table in (cut.tiles, cut.vectors, cut.offsets))
        sizes = (
            *shape[1:4],
            shape.elements,
            shape.positions,
            shape.taps,
            cut.packed[-2],
            cut.axes[-1].stride,
        )
        given = _Arguments._make((*places, *tables, per_thread, len(cut.tiles), *sizes, chunk, chunks, parts))
        code.launch(write, (variant,), shape.groups * chunks * parts, *given, *axes)

    return launch, per_thread * native.thread_count()


def slide_routine(x: Spec, w: Spec, *, axes: Axes) -> native.Routine:
    shape = Geometry.of(x, w.shape[1], axes)
    if not shape.work:
        return _zeros(shape.batch * shape.groups * shape.outputs * shape.positions * x.dtype.itemsize)
    cut = tiling(shape, shape.inputs, x.dtype.itemsize, native.vector_lanes(x.dtype))
    variant = _variant(x.dtype, shape, int(Tile._make(cut.tiles[0, : len(Tile._fields)]).stop), _SLIDE_SHARE)
    launch, scratch = _launcher(_write_slide, variant, shape, cut, shape.inputs)
    # Each chunk packs the tile again, so the outputs are split only to give the threads enough tasks.
    pieces = max(1, min(2 * native.thread_count() // (shape.groups * len(cut.tiles)), shape.outputs // 16))
    chunk = -(-shape.outputs // (pieces * variant.rows)) * variant.rows

    def emit(code: native.Assembler, *places: native.Address) -> None:
        launch(code, places, chunk, -(-shape.outputs // chunk), len(cut.tiles))
        _mend(code, shape, x.dtype, True, places)

    return native.Routine(f"kernel slide {x} by {w}", emit, scratch)


def overlap_routine(x: Spec, y: Spec, *, axes: Axes) -> native.Routine:
    shape = Geometry.of(x, y.shape[2], axes)
    if not shape.work:
        return _zeros(shape.weights * x.dtype.itemsize)
    chunks = -(-shape.inputs // max(1, _CHUNK // shape.taps))
    chunk = -(-shape.inputs // chunks)
    chunks = -(-shape.inputs // chunk)
    cut = tiling(shape, chunk, x.dtype.itemsize, native.vector_lanes(x.dtype))
    variant = _variant(x.dtype, shape, chunk * shape.taps, _OVERLAP_SHARE)
    launch, scratch = _launcher(_write_overlap, variant, shape, cut, chunk)
    # The parts do not depend on the threads, so neither does the result. They take less memory than `y`.
    parts = max(1, min(_TASKS // (shape.groups * chunks), len(cut.tiles), y.size // (4 * shape.weights)))
    sums = x.with_shape((parts, shape.weights))
    total = native.traced(lambda sums: [pb.sum(sums, 0)], sums) if parts > 1 else None
    stored = -(-sums.nbytes // 64) * 64 if total else 0

    def emit(code: native.Assembler, *places: native.Address) -> None:
        source, results, weights, spare = places
        code.zero(spare if total else weights, sums.nbytes)
        launch(code, (source, spare if total else weights, results, spare + stored), chunk, chunks, parts)
        if total:
            total.emit(code, spare, weights, spare + stored)
        _mend(code, shape, x.dtype, False, places)

    return native.Routine(
        f"kernel overlap {x} with {y}", emit, stored + max(scratch, total.scratch if total else 0)
    )
