"""The ops of one kernel, with the iteration space that they share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pullback.compiler.addressing import Index, Window
from pullback.compiler.assembly import Part
from pullback.compiler.target import Target
from pullback.core.program import Atom, Equation, Var
from pullback.ops.reduce import Reduction


class Result(NamedTuple):
    """A buffer that the kernel writes, at the index `at`, while the dimensions `over` run.

    With a `reducer`, `source` is reduced into it. Otherwise it holds `source`, which is `var`, or the
    slice of it that `pick` describes.
    """

    var: Var
    at: Index
    over: frozenset[int]
    source: tuple[Atom, Index]
    reducer: Reduction | None = None
    pick: Part | None = None


class Member(NamedTuple):
    """An op of a kernel, with the index of its result and of each value that it reads."""

    equation: Equation
    at: Index
    operands: Sequence[tuple[Atom, Index | None]]  # None for one whose whole buffer it needs
    window: Window | None = None  # for a reshape that looks its elements up, where they are in its operand
    repeated: bool = False  # whether the op is computed elsewhere too, and must give the same bits


class Group:
    """A kernel as it grows, from its results back to its operands. `order` counts from the program's end."""

    def __init__(self, order: int, sizes: Sequence[int], target: Target) -> None:
        self.order, self.sizes, self.target = order, list(sizes), target
        self.columns: tuple[int, ...] | None = None  # the dimensions within a row, once something fixes them
        self.results: list[Result] = []
        self.members: list[Member] = []  # last first
        self.wanted: set[Var] = set()
        self.ops = self.weight = self.reductions = self.held = 0
        self.strided = False  # whether it reduces rows that are not contiguous

    @property
    def dims(self) -> range:
        return range(len(self.sizes))

    def others(self, dims: Sequence[int]) -> tuple[int, ...]:
        return tuple(dim for dim in self.dims if dim not in dims)

    def count(self, dims: Sequence[int]) -> int:
        return math.prod(self.sizes[dim] for dim in dims)

    def _fits(self, weight: int, ops: int, buffers: int) -> bool:
        target = self.target
        return weight <= target.max_nodes and ops <= target.max_ops and buffers <= target.max_buffers

    def _can_reduce(self, reductions: int, held: int, strided: bool) -> bool:
        """Whether one kernel can make these reductions within a row, and hold these bytes of column sums."""
        clash = reductions and held and (strided or held > self.target.max_held_bytes)
        return reductions <= self.target.max_reductions and not clash

    def has_room(self, weight: int) -> bool:
        """For one more op, and one more buffer."""
        return self._fits(self.weight + weight, self.ops + 1, len(self.wanted) + len(self.results) + 1)

    def has_room_for(self, other: Group) -> bool:
        buffers = len(self.wanted | other.wanted) + len(self.results) + len(other.results)
        fits = self._fits(self.weight + other.weight, self.ops + other.ops, buffers)
        strided = self.strided or other.strided
        return fits and self._can_reduce(self.reductions + other.reductions, self.held + other.held, strided)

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
        if not self.target.suits_rows(rows, width, strided):
            return False
        if not (self._can_reduce(self.reductions + 1, self.held, strided) and self.split(columns)):
            return False
        self.reductions += 1
        self.strided |= strided
        return True

    def reduce_columns(self, columns: tuple[int, ...], nbytes: int) -> bool:
        """Take on a reduction over the rows, with a result of `nbytes`, if that suits."""
        held = self.held + max(nbytes, 4 * self.count(columns)) * 2
        if not (self._can_reduce(self.reductions, held, self.strided) and self.split(columns)):
            return False
        self.held = held
        return True
