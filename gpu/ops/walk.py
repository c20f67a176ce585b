"""Plans the index arithmetic of kernels that follow strided axes: `Walk` in walk.cuh, and boxes of axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.core.dtypes import Array
from pullback.gpu.kernels.launch import ceil_div
from pullback.ops.gemm import Axis

_CAPACITIES = (8, 24, 60)  # digits; parameters cost launch time, so small walks get a small struct
_MAX_OVERLAP = 1.125


class Digit(NamedTuple):
    """`count` coordinates along an axis, `step` apart and none past `last`. `mark` is a spare stride."""

    count: int  # type: ignore[assignment]
    strides: Sequence[int]
    mark: int = 0
    step: int = 1
    last: int | None = None


def whole(axes: Sequence[Axis]) -> list[Digit]:
    return [Digit(axis.size, axis.strides) for axis in axes]


def across(axis: Axis, width: int) -> Digit:
    """The starts of boxes that are `width` long. The last overlaps its neighbour, so none is ragged."""
    return Digit(ceil_div(axis.size, width), axis.strides, step=width, last=axis.size - width)


def points(digits: Sequence[Digit]) -> int:
    return math.prod([digit.count for digit in digits])


def pack_walk(groups: Sequence[Sequence[Digit]], largest: int) -> tuple[str, Array]:
    """The template arguments and the value of a `Walk`, for indices and offsets up to `largest`."""
    narrow, starts, words = largest < 1 << 30, [0], list[int]()
    for group in groups:
        for count, strides, mark, step, last in group:
            if count > 1:
                magic = (1 << 32) * ((1 << (count - 1).bit_length()) - count) // count + 1
                words += count, magic * narrow, step, count * step if last is None else last
                words += *(*strides, 0)[:3], mark
        starts.append(len(words) // 8)
    capacity = next(size for size in _CAPACITIES if size >= starts[-1])
    packed = np.zeros(8 + 8 * capacity, np.uint32 if narrow else np.uint64)
    packed[: len(starts)], packed[8 : 8 + len(words)] = starts, words
    return f"{'unsigned' if narrow else 'u64'}, {capacity}", packed


def in_memory_order(axes: Sequence[Axis], tensor: int) -> list[Axis]:
    """The axes that a tensor has, innermost first."""
    return sorted((axis for axis in axes if axis.strides[tensor]), key=lambda axis: axis.strides[tensor])


def run_length(box: dict[Axis, int], tensor: int) -> int:
    """How many consecutive elements of a tensor lie in a box that has these widths."""
    length = 1
    for axis in in_memory_order(list(box), tensor):
        if axis.strides[tensor] != length:
            break
        length *= box[axis]
    return length


def choose_box(axes: Sequence[Axis], weights: Sequence[float], capacity: int) -> dict[Axis, int]:
    """A width for each axis, such that the box holds a run of each tensor in proportion to its weight."""
    box = dict.fromkeys(axes, 1)
    orders = {tensor: in_memory_order(axes, tensor) for tensor in range(len(weights))}

    def covered(tensor: int) -> float:
        length = 1
        for axis in orders[tensor]:
            length *= box[axis]
            if box[axis] < axis.size:
                break
        return length / weights[tensor]

    while orders:
        tensor = min(orders, key=covered)
        axis = next((axis for axis in orders[tensor] if box[axis] < axis.size), None)
        width = axis and _wider(axis.size, box[axis], capacity * box[axis] // math.prod(box.values()))
        if axis and width:
            box[axis] = width
        else:
            del orders[tensor]
    return box


def _wider(size: int, width: int, most: int) -> int | None:
    """About twice `width`, and at most `most`, without boxes that overlap by much."""
    most = min(most, size)
    for wider in itertools.chain(range(2 * width, most + 1), range(min(most, 2 * width - 1), width, -1)):
        if ceil_div(size, wider) * wider <= _MAX_OVERLAP * size:
            return wider
    return None
