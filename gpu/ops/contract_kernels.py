"""Launches of the kernels in contract.cu, each with an estimate of its time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pullback.core.dtypes import DType, as_dtype, float64, is_complex, real_of
from pullback.gpu import Launch, catalogue, ctype, cuda_source
from pullback.gpu.kernels.launch import ceil_div
from pullback.gpu.ops.walk import Digit, across, choose_box, pack_walk, points, run_length, whole
from pullback.ops.gemm import Axis, Conj, by_role, extent, strided_axes

SOURCE = cuda_source(__file__, "walk.cuh", "contract.cu")

# Estimates are in microseconds on an H100. Only their ratios matter, which vary less between devices,
# but for the speed of float64: see `Problem.arithmetic_time`.
LAUNCH = 2.0
_BRIEF = 10.0  # a kernel that gains by working out its offsets while the one before it runs
BYTES = 2.6e6  # through memory
_STREAMED = 4.5e6  # bytes of each operand through `contract_stream`'s loop
_TILED = {True: 12e6, False: 6.5e6}  # real multiply-adds, with tensor cores and without
_FLOAT32_PEAK = 30e6  # real multiply-adds
FAST_FLOAT64 = 1 / 2  # the `float64_rate` of the device that these were measured on
_OWN_COST = 1.25  # of our kernels' slow arithmetic over cuBLAS's: a margin, so that a tie goes to cuBLAS
_TILES = 2e3  # set up and stored
_BLOCKS, _LEVELS = 700, 3300  # of `contract_stream`: blocks started, and levels of their sums across lanes

_THREADS, _SECTOR = 256, 32


class Problem(NamedTuple):
    """A contraction with no empty axis, on a device of `multiprocessors`."""

    axes: Sequence[Axis]
    dtype: DType
    conj: Conj
    multiprocessors: int
    float64_rate: float = FAST_FLOAT64

    @property
    def sizes(self) -> list[int]:
        """Of the operands and the result."""
        return [extent(axis for axis in self.axes if axis.strides[i]) for i in range(3)]

    def swapped(self) -> Problem:
        axes = [Axis(size, (b, a, c)) for size, (a, b, c) in self.axes]
        return self._replace(axes=axes, conj=self.conj[::-1])

    def arithmetic_time(self, terms: int) -> float:
        """Where float64 is slow, it bounds every method, and terms that only pad a tile cost in full."""
        if real_of(self.dtype) is not float64 or self.float64_rate >= FAST_FLOAT64:
            return 0
        return terms * (4 if is_complex(self.dtype) else 1) / (_FLOAT32_PEAK * self.float64_rate)

    def memory_time(self, box: dict[Axis, int]) -> float:
        """To move each tensor once, a box at a time. Runs shorter than a sector waste the rest of it."""
        item = self.dtype.itemsize
        return (
            sum(size * max(item, _SECTOR / run_length(box, i)) for i, size in enumerate(self.sizes)) / BYTES
        )


class Method(NamedTuple):
    """A launch that takes the operands, in reverse if `swapped`, and room for `slices` results to add up."""

    launch: Launch
    slices: int
    swapped: bool
    time: float


def _method(launch: Launch, slices: int, time: float) -> Method:
    launch = launch._replace(overlaps=time < _BRIEF)
    return Method(launch, slices, False, time + LAUNCH * (1 + (slices > 1)))


def stream(problem: Problem) -> Method:
    axes, sizes, item = problem.axes, problem.sizes, problem.dtype.itemsize
    box = _stream_box(problem)
    largest = sizes.index(max(sizes))
    kept = [axis for axis in axes if axis.strides[2]]
    summed = sorted((axis for axis in axes if not axis.strides[2]), key=lambda a: a.size % box[a] > 0)
    marks, threads = {}, 1
    for axis in kept + summed:
        marks[axis], threads = threads, threads * box[axis]
    outputs = math.prod(box[axis] for axis in kept)
    ragged = summed[-1] if summed and summed[-1].size % box[summed[-1]] else None
    limit = ragged.size * marks[ragged] if ragged else threads

    def order(digit: Digit) -> tuple[int, int]:
        """First the axes that repeat a large operand, so that the repeats find it in the cache."""
        repeated = max((size for size, stride in zip(sizes[:2], digit.strides) if not stride), default=0)
        return -repeated * (repeated * item > 1 << 22), digit.step * digit.strides[largest]

    inside = [Digit(box[axis], axis.strides, marks[axis]) for axis in axes]
    inside.sort(key=lambda digit: digit.strides[largest] or math.inf)
    boxes = sorted((across(axis, box[axis]) for axis in kept), key=order)
    rounds = [across(a, box[a])._replace(mark=marks[a] * (a is ragged), last=None) for a in summed]
    rounds.sort(key=order)

    full = 8 * problem.multiprocessors
    each = 8 if points(boxes) >= 2 * full and points(rounds) < 32 else 1
    blocks = ceil_div(points(boxes), each)
    wanted = min(2 * full // blocks, points(rounds) // 8) if points(rounds) > 32 else 1
    rounds_each = ceil_div(points(rounds), max(wanted, 1))
    slices = ceil_div(points(rounds), rounds_each)
    types, walk = pack_walk([inside, boxes, rounds], max(*sizes, slices * sizes[2], limit))
    launch = Launch(
        SOURCE,
        f"contract_stream<{ctype(problem.dtype)}, {each}, {types}>",
        (blocks, slices),
        threads,
        (..., ..., ..., walk, points(rounds), rounds_each, limit, outputs, sizes[2], *problem.conj),
        each * threads * item * (outputs < threads),
    )
    # A warp's load takes a pass for each cache line that it touches.
    warp = _leading(sorted(axes, key=lambda axis: axis.strides[largest] or math.inf), box, 32)
    lines = [math.prod(w for a, w in warp.items() if a.strides[i]) / run_length(warp, i) for i in range(2)]
    passes = sum(max(count, item / 4) for count in lines) * 2
    setup = blocks * slices * (1 / _BLOCKS + each * math.log2(threads / outputs) / _LEVELS)
    loading = extent(axes) * passes / _STREAMED + setup / 2
    across_lanes = blocks * slices * each * threads * (outputs < threads)
    arithmetic = _OWN_COST * problem.arithmetic_time(extent(axes) + across_lanes)
    time = max(problem.memory_time(box), loading, arithmetic, setup, rounds_each * 0.06)
    return _method(launch, slices, time)


def _stream_box(problem: Problem) -> dict[Axis, int]:
    axes, sizes = problem.axes, problem.sizes
    kept = [axis for axis in axes if axis.strides[2]]
    if extent(axes) <= 4 * sizes[2]:  # each thread does a short sum alone
        return dict.fromkeys(axes, 1) | choose_box(kept, sizes, _THREADS)
    box = choose_box(axes, sizes, _THREADS)
    if sizes[2] < _THREADS * problem.multiprocessors:  # too few outputs to keep the device busy
        few = choose_box([axis for axis in kept if box[axis] > 1], sizes, 16)
        if math.prod(box[axis] for axis in kept) > 16:
            summed = [axis for axis in axes if not axis.strides[2]]
            box = (
                dict.fromkeys(axes, 1) | few | choose_box(summed, sizes, _THREADS // math.prod(few.values()))
            )
    # Boxes may overlap along kept axes but not along summed ones, and the kernel masks only one of those.
    ragged = [axis for axis in axes if not axis.strides[2] and axis.size % box[axis]]
    for axis in sorted(ragged, key=box.__getitem__)[:-1]:
        box[axis] = max(width for width in range(1, box[axis]) if axis.size % width == 0)
    return box


def _leading(axes: Sequence[Axis], box: dict[Axis, int] | None, count: int) -> dict[Axis, int]:
    """The widths that the first `count` points of a box span, if `axes` go from fastest to slowest."""
    widths = {}
    for axis in axes:
        widths[axis] = min(count, box[axis] if box else axis.size)
        count = ceil_div(count, widths[axis])
    return widths


def tiles(problem: Problem) -> Method:
    _, rows, columns, _ = by_role(problem.axes)
    if extent(columns) > extent(rows):
        return tiles(problem.swapped())._replace(swapped=True)
    sizes, dtype = problem.sizes, problem.dtype

    def urgency(axis: Axis) -> float:
        """Low for the axes that are innermost in a large tensor."""
        return min(stride / size for stride, size in zip(axis.strides, sizes) if stride)

    batch, rows, columns, inner = by_role(sorted(problem.axes, key=urgency))
    count, m, n, k = map(extent, (batch, rows, columns, inner))
    full = 8 * problem.multiprocessors  # warps
    high, wide = _eighths(m, 2 if dtype.itemsize == 16 else 4), _eighths(n, 4)
    while (
        high * wide > 1
        and count * ceil_div(m, 8 * high) * ceil_div(n, 8 * wide) * ceil_div(k, 128)
        < 3 * problem.multiprocessors
    ):
        high, wide = (ceil_div(high, 2), wide) if high > wide else (high, ceil_div(wide, 2))
    down, along = ceil_div(m, 8 * high), ceil_div(n, 8 * wide)
    total = count * down * along

    parts = max(1, min(k // 16, 2 * full // total))
    depth = min(parts, 16 if high * wide == 1 else 4)
    slices = parts // depth if k > 128 * depth else 1
    terms_each = 4 * ceil_div(k, 4 * depth * slices)
    slices = ceil_div(k, terms_each * depth)
    breadth = 1 if depth > 1 else min(4, ceil_div(total, problem.multiprocessors))

    # Matrices that are interleaved in memory go to neighbouring warps, which share a cache.
    close = [axis for axis in batch if axis.strides[sizes.index(max(sizes))] * dtype.itemsize < _SECTOR]
    places = [Digit(along, (0, 0, 0), 1), Digit(down, (0, 0, 0), along)]
    places = [*whole(close), *places, *whole([axis for axis in batch if axis not in close])]
    types, walk = pack_walk([places, *map(whole, (rows, columns, inner))], max(*sizes, slices * sizes[2]))
    down_rows = not columns or rows[0].strides[2] < columns[0].strides[2]
    launch = Launch(
        SOURCE,
        f"contract_tiles<{ctype(dtype)}, {high}, {wide}, {types}>",
        (ceil_div(total, breadth), slices),
        (32, breadth, depth),
        (..., ..., ..., walk, m, n, k, terms_each, total, sizes[2], down_rows, *problem.conj),
        depth * 64 * high * wide * dtype.itemsize * (depth > 1),
    )
    box = _leading(rows, None, 8 * high) | _leading(columns, None, 8 * wide) | _leading(inner, None, 32)
    terms = total * 64 * high * wide * 4 * ceil_div(k, 4)
    reuse = min(1, high * wide / (high + wide) * (1 if is_complex(dtype) else 0.5))
    tiled = terms * (4 if is_complex(dtype) else 1) / (_TILED[real_of(dtype) is float64] * reuse)
    arithmetic = max(tiled, _OWN_COST * problem.arithmetic_time(terms))
    time = max(1.05 * problem.memory_time(box), arithmetic + total / _TILES)
    return _method(launch, slices, time)


def _eighths(size: int, most: int) -> int:
    """The side, in eights, of the fewest tiles that cover `size`, with the least left over."""
    return ceil_div(size, 8 * ceil_div(size, 8 * most))


@catalogue.entry("contract.add_slices", samples=[(as_dtype("float32"), 9, 500)])
def add_slices(dtype: DType, size: int, count: int) -> Launch:
    """Adds up the results of the slices of a long sum, in a fixed order."""
    lanes = min(1 << max(count // 4, 1).bit_length() - 1, _THREADS // min(8, 1 << size.bit_length() - 1))
    width = _THREADS // lanes
    name = f"add_slices<{ctype(dtype)}>"
    return Launch(SOURCE, name, ceil_div(size, width), (width, lanes), (..., ..., size, count), overlaps=True)


@catalogue.entry(
    "contract", samples=[("float64", 1 << 14, 19, 19), ("complex128", 8, 8, 64), ("int16", 1 << 28, 8, 8)]
)
def _matmul_launches(dtype: str, m: int, n: int, k: int) -> tuple[Launch, Launch]:
    """Contracts tensors with any strides: element by element, or in tiles that each belong to a warp."""
    axes = strided_axes(((0, 2), (2, 1), (0, 1)), {0: m, 1: n, 2: k})
    problem = Problem(axes, as_dtype(dtype), (False, False), 132)
    return stream(problem).launch, tiles(problem).launch
