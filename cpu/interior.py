"""The stretch of a stencil's rows in which its tests for edges do not change, and can be left out."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pullback.compiler.region import Node, Region, Space
from pullback.ops import scalar

_ORDERS = {scalar.less: operator.lt, scalar.less_equal: operator.le}
_RIM = 0.2  # of a row, at each end
_FEW = 4  # vectors, which do not repay a loop of their own

Verdicts = tuple[tuple[int, bool], ...]  # nodes, each with its value


class Interior(NamedTuple):
    """`start` and `stop` are multiples of the lanes. With no `verdicts`, there is none."""

    verdicts: Verdicts = ()
    start: int = 0
    stop: int = 0


def _along(node: Node, space: Space, axis: int) -> Callable[[int], int] | None:
    """The value of a constant, or of an index that moves along this axis alone."""
    if node.kind == "const":
        constant = np.frombuffer(node.detail, node.dtype)[0].item()
        return lambda _: constant
    if node.kind != "index":
        return None
    access = space.accesses[node.detail]
    strides = access.rows + access.columns
    if any(stride for i, stride in enumerate(strides) if i != axis):
        return None
    return lambda position: access.offset + position * strides[axis]


def _edge_test(region: Region, node: Node, space: Space, axis: int) -> Callable[[int], bool] | None:
    """The node as a function of the position, if it compares such an index with a constant."""
    if node.kind != "map" or node.detail[0] not in _ORDERS:
        return None
    operands = [region.nodes[arg] for arg in node.args]
    if {x.kind for x in operands} != {"const", "index"}:
        return None
    left, right = (_along(x, space, axis) for x in operands)
    return left and right and (lambda position: _ORDERS[node.detail[0]](left(position), right(position)))


def find_interior(region: Region, space: Space, axis: int, lanes: int) -> Interior:
    """Along the dimension that fills the vectors. A test that changes far from both ends is left in."""
    length = (space.rows + space.columns)[axis]
    first, last, verdicts = 0, length, []
    for number, node in enumerate(region.nodes):
        if test := _edge_test(region, node, space, axis):
            edge = bisect.bisect_left(range(length), True, key=_differs_from_the_first(test))
            if edge <= _RIM * length:
                first = max(first, edge)
            elif edge >= (1 - _RIM) * length:
                last = min(last, edge)
            else:
                continue
            verdicts.append((number, test(length // 2)))
    start, stop = -(-first // lanes) * lanes, last // lanes * lanes
    return Interior(tuple(verdicts), start, stop) if stop - start >= _FEW * lanes else Interior()


def _differs_from_the_first(test: Callable[[int], bool]) -> Callable[[int], bool]:
    return lambda position: test(position) != test(0)
