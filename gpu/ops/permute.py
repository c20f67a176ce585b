"""`transpose` on CUDA."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.core.dtypes import Array
from pullback.core.spec import Shape, Spec
from pullback.gpu import CudaEngine, Launch, Step, catalogue, cuda_source
from pullback.gpu.kernels.launch import ceil_div
from pullback.gpu.ops.walk import across, choose_box, in_memory_order, pack_walk, points, run_length, whole
from pullback.ops.gemm import Axis, extent, strided_axes

SOURCE = cuda_source(__file__, "walk.cuh", "permute.cu")

_UNITS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "u64", 16: "Pack<int, 4>"}  # by size
_THREADS = 256
_LINE = 128  # bytes
_FEW, _MANY = 1 << 17, 1 << 23  # elements


class Permutation(NamedTuple):
    """A launch that takes the two tensors and then, if there is one, the address of `table`."""

    launch: Launch
    table: Array | None


def plan_permutation(x: Spec, order: Shape, multiprocessors: int) -> Permutation:
    axes, unit = _widened(
        strided_axes((tuple(range(x.ndim)), order), dict(enumerate(x.shape))), x.dtype.itemsize
    )
    size, kind, each = extent(axes), _UNITS[unit], min(8, 64 // unit)
    if size <= _FEW:
        types, walk = pack_walk([whole(in_memory_order(axes, 1))], size)
        name, grid = f"permute_elements<{kind}, {types}>", ceil_div(size, _THREADS)
        return Permutation(Launch(SOURCE, name, grid, _THREADS, (..., ..., walk, size)), None)
    axes, lanes = _in_words(axes, unit)
    box = _box(axes, unit, each * lanes)
    corners = [across(axis, box[axis]) for axis in axes]
    corners.sort(key=lambda digit: digit.step * min(digit.strides))  # neighbours share cache lines
    types, walk = pack_walk([corners], size)
    moves = _moves(box, unit, lanes)
    threads = 32 * ceil_div(len(moves), 32 * each * lanes)
    table = np.resize(moves[::lanes], (threads * each, 4)).astype(walk.dtype)  # repeats do no harm
    # With small units, two boxes share the work of setting up.
    turns = 2 if unit < 8 and points(corners) > 32 * multiprocessors else 1
    name = f"permute_boxes<{kind}, {_UNITS[unit * lanes]}, {each}, {types}>"
    args = ..., ..., ..., walk, points(corners), turns, int(moves[1, 3] - moves[0, 3])
    shared = (int(moves[:, 2].max()) + 1) * unit
    return Permutation(Launch(SOURCE, name, ceil_div(points(corners), turns), threads, args, shared), table)


def _widened(axes: Sequence[Axis], unit: int) -> tuple[Sequence[Axis], int]:
    """The same move in units of up to 16 bytes, as far as the innermost axis stays in place."""
    if not axes or axes[0].strides != (1, 1):
        return axes, unit
    factor = math.gcd(axes[0].size, 16 // unit)
    outer = [Axis(size, (a // factor, b // factor)) for size, (a, b) in axes[1:]]
    return [Axis(axes[0].size // factor, (1, 1))] * (axes[0].size > factor) + outer, unit * factor


def _in_words(axes: Sequence[Axis], unit: int) -> tuple[Sequence[Axis], int]:
    """How many elements move together in a word of up to 4 bytes, and the axes with those split off."""
    inner = [axis for axis in axes if 1 in axis.strides]
    lanes = math.gcd(max(4 // unit, 1), *(axis.size for axis in inner))
    if lanes == 1:
        return axes, 1
    words = [Axis(size // lanes, (a * lanes, b * lanes)) for size, (a, b) in inner if size > lanes]
    return [*(axis._replace(size=lanes) if axis in inner else axis for axis in axes), *words], lanes


def _box(axes: Sequence[Axis], unit: int, each: int) -> dict[Axis, int]:
    """The box of the smallest block that moves whole cache lines, if its threads take `each` elements."""
    narrow = unit < 8
    blocks = (_THREADS, 2 * _THREADS, 4 * _THREADS)
    for threads in blocks[1:] if narrow and extent(axes) > _MANY else blocks:
        box = choose_box(axes, (1, 1.01), threads * each)  # a tie goes to the writes, which suffer more
        if min(run_length(box, 0), run_length(box, 1)) * unit >= (_LINE if narrow else 2 * _LINE):
            break
    return box


def _moves(box: dict[Axis, int], unit: int, lanes: int) -> Array:
    """A box's `Move`s, one for each element."""
    inside = [axis for axis, width in box.items() if width > 1]
    reading, writing = in_memory_order(inside, 0), in_memory_order(inside, 1)
    spans = list(itertools.accumulate((box[axis] for axis in reading), operator.mul, initial=1))

    def offsets(order: Sequence[Axis], strides: Sequence[int]) -> Array:
        total = np.zeros(1, np.int64)
        for axis, stride in zip(order, strides):
            total = np.add.outer(np.arange(box[axis]) * stride, total).ravel()
        return total

    def padded(slots: Array, period: int) -> Array:
        """With a gap of a word after each `period` slots."""
        return np.asarray(slots + slots // period * lanes)

    taken = offsets(writing, [spans[reading.index(axis)] for axis in writing])
    banks = min(32, 128 // unit)

    def conflicts(period: int) -> int:
        """The passes over shared memory that writing a box takes."""
        used = padded(taken[::lanes], period) // lanes % banks
        warps = np.resize(used, (ceil_div(len(used), banks), banks))
        return int((warps[..., None] == np.arange(banks)).sum(1).max(1).sum())

    # Only gaps between whole axes leave the elements of every word evenly spaced.
    periods = [banks] * (lanes == 1) + [span for span in spans if span >= min(banks, spans[-1])]
    period = min(periods, key=conflicts)
    source, target = (offsets(way, [a.strides[i] for a in way]) for i, way in enumerate((reading, writing)))
    return np.stack([source, target, padded(np.arange(spans[-1]), period), padded(taken, period)], axis=1)


@catalogue.entry(
    "permute",
    samples=[
        (Spec((3, 4, 5), "float32"), (2, 0, 1)),
        (Spec((300, 40, 50), "float64"), (2, 0, 1)),
        (Spec((1 << 16, 1 << 16), "int8"), (1, 0)),
    ],
)
def _permute_launch(x: Spec, order: Shape) -> Launch:
    """Reorders axes, through shared memory if the tensor is large."""
    return plan_permutation(x, order, 1).launch


def plan(engine: CudaEngine, x: Spec, *, axes: Shape) -> Step:
    launch, table = plan_permutation(x, axes, engine.multiprocessors)
    label = f"permute {x} by {axes}"
    if table is None:
        return engine.kernel_step(launch, label)
    permute, moves = engine.bind(launch), engine.upload(table)
    return Step(lambda source, target, _: permute(source, target, moves.ptr), label, concurrent=True)
