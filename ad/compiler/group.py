"""The ops of one kernel, with the iteration space that they share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pullback.compiler.addressing import Address
from pullback.core.engine import BackendKind
from pullback.core.program import Atom, Equation, Var

_MAX_WEIGHT = 400  # nodes, after expansion: compile time grows faster than this
_MAX_OPS = 96
_MAX_BUFFERS = 32
_MAX_REDUCTIONS = 10
_HELD_BYTES = 1 << 16  # of a row's column sums, which a kernel holds while it reduces that row


class Result(NamedTuple):
    """A buffer that the kernel writes, at `address`, while the dimensions `over` run.

    With a `reducer`, `source` is reduced into it. Otherwise it holds `source`, which is `var`.
    """

    var: Var
    address: Address
    over: frozenset[int]
    source: tuple[Atom, Address]
    reducer: str = ""


class Group:
    """A kernel as it grows, from its results back to its operands. `order` counts from the program's end."""

    def __init__(self, order: int, sizes: Sequence[int], backend: BackendKind) -> None:
        self.order, self.sizes, self.backend = order, list(sizes), backend
        self.columns: tuple[int, ...] | None = None  # the dimensions within a row, once something fixes them
        self.results: list[Result] = []
        # Each op, last first, with the address of its result and of each operand.
        self.steps: list[tuple[Equation, Address, Sequence[Address | None]]] = []
        self.wanted: set[Var] = set()
        self.weight = self.reductions = self.held = 0
        self.strided = False  # whether it reduces rows that are not contiguous

    @property
    def dims(self) -> range:
        return range(len(self.sizes))

    def others(self, dims: Sequence[int]) -> tuple[int, ...]:
        return tuple(dim for dim in self.dims if dim not in dims)

    def count(self, dims: Sequence[int]) -> int:
        return math.prod(self.sizes[dim] for dim in dims)

    def has_room(self, weight: int) -> bool:
        buffers = len(self.wanted) + len(self.results)
        return self.weight + weight <= _MAX_WEIGHT and len(self.steps) < _MAX_OPS and buffers < _MAX_BUFFERS

    def split(self, columns: tuple[int, ...]) -> bool:
        """Make `columns` the dimensions within a row, if no others are."""
        if self.columns is None:
            self.columns = columns
        return self.columns == columns

    def may_run_over(self, dims: Sequence[int]) -> bool:
        """Whether a result can be written while only `dims` run. If so, the split is fixed to allow it."""
        columns = self.others(dims)
        if not columns or columns == self.columns:
            return True
        return bool(dims) and max(dims) < min(columns) and self.split(columns)

    def reduce_rows(self, columns: tuple[int, ...], strided: bool) -> bool:
        """Take on a reduction within each row, if that suits."""
        rows, width = self.count(self.others(columns)), self.count(columns)
        if self.reductions >= _MAX_REDUCTIONS or not suits_rows(self.backend, rows, width, strided):
            return False
        if (self.held and (strided or self.held > _HELD_BYTES)) or not self.split(columns):
            return False
        self.reductions += 1
        self.strided |= strided
        return True

    def reduce_columns(self, columns: tuple[int, ...], nbytes: int) -> bool:
        """Take on a reduction over the rows, with a result of `nbytes`, if that suits."""
        held = self.held + max(nbytes, 4 * self.count(columns)) * 2
        if (self.reductions and (self.strided or held > _HELD_BYTES)) or not self.split(columns):
            return False
        self.held = held
        return True


def suits_rows(backend: BackendKind, rows: int, width: int, strided: bool) -> bool:
    """Whether there is parallel work enough when no row is shared between thread blocks, or cores."""
    if backend is BackendKind.CPU:
        return rows * width <= 256 if strided else rows >= 8 or width <= 1 << 15
    return width <= 1024 or rows >= 1024 if strided else width <= 8192 or rows >= 128
