"""Finding the steps of a fused program that can run together.

It is list scheduling. Of the steps whose operands are ready, the one with the longest way to the end leads,
and all ready steps of its kind go with it. So a block that needs fewer steps than the others waits for them,
and work that nothing waits for joins the next group that has room. Once too many bytes have been computed
before their turn, the program's own order leads instead.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from pullback.compiler.groups.limits import MAX_BUFFERS, GroupLimits, GroupTarget
from pullback.compiler.groups.ops import Members, copies, grouped
from pullback.compiler.region import fused
from pullback.core.program import Equation, Program, peak_bytes
from pullback.ops import views
from pullback.ops.contract import contract_op
from pullback.ops.higher_order import HigherOrderPrimitive

_LIGHT = (contract_op, copies, fused)  # a small one takes about as long as starting it
_AHEAD_SHARE = 4  # steps run ahead by at most this part of the peak memory, or a checkpoint would save none
_ALWAYS_AHEAD = 1 << 21  # bytes


def _may_move(equation: Equation, limits: GroupLimits) -> bool:
    op, inputs, outputs, params = equation
    if op.has_effects(params) or isinstance(op, HigherOrderPrimitive):
        return False
    # A slice of a large operand is a small step too.
    atoms = outputs if op is copies else (*inputs, *outputs)
    return all(atom.spec.size <= limits.elements for atom in atoms)


def _kind(equation: Equation) -> Hashable:
    """What the members of a group have in common, or None for a step that stays alone."""
    op, inputs, outputs, params = equation
    if not (op in _LIGHT or op.groupable) or not all(x.spec.size for x in inputs):
        return None
    return op, params["region"] if op is fused else outputs[0].spec.dtype


class _Agenda:
    """Steps are known by their place in the program."""

    def __init__(self, equations: Sequence[Equation], limits: GroupLimits) -> None:
        self.equations, self.limits = equations, limits
        self.movable = [e.op is views.reshape or _may_move(e, limits) for e in equations]
        numbers: dict[Hashable, int | None] = {None: None}  # a region takes long to hash
        kinds = (_kind(e) if movable else None for e, movable in zip(equations, self.movable))
        self.kinds = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
        self.nbytes = [
            0 if e.op is views.reshape else sum(y.spec.nbytes for y in e.outputs) for e in equations
        ]

        maker = {var: step for step, e in enumerate(equations) for var in e.outputs}
        needs = [{maker[x] for x in e.inputs if x in maker} for e in equations]
        self.missing = list(map(len, needs))
        self.readers: list[list[int]] = [[] for _ in equations]
        self.heights = [0] * len(equations)  # steps on the longest way from here to the end
        for step in reversed(range(len(equations))):
            self.heights[step] += equations[step].op is not views.reshape
            for needed in needs[step]:
                self.readers[needed].append(step)
                self.heights[needed] = max(self.heights[needed], self.heights[step])

        self.done = [False] * len(equations)
        self.oldest = self.ahead = 0  # the first step that has not run, and the bytes of later ones that have
        # Heaps of (-height, step), from which a step that has run is dropped when it comes up.
        self.ready: list[tuple[float, int]] = []
        self.ready_of: defaultdict[int, list[tuple[float, int]]] = defaultdict(list)

    def least_members(self, step: int) -> int:
        return self.limits.min_members if self.equations[step].op in _LIGHT else 2

    def has_candidates(self) -> bool:
        counts = Counter(self.kinds)
        return any(kind and counts[kind] >= self.least_members(i) for i, kind in enumerate(self.kinds))

    def __iter__(self) -> Iterator[list[int]]:
        """The groups, and the steps that stay alone, in order."""
        for step, missing in enumerate(self.missing):
            if not missing:
                self.offer(step)
        while self.oldest < len(self.equations):
            steps = self.with_followers(self.leader())
            yield steps
            self.finish(steps)

    def offer(self, step: int) -> None:
        is_free = self.equations[step].op is views.reshape
        entry = -float("inf") if is_free else -self.heights[step], step
        if self.movable[step]:
            heapq.heappush(self.ready, entry)
        if kind := self.kinds[step]:
            heapq.heappush(self.ready_of[kind], entry)

    def leader(self) -> int:
        ready, oldest = self.ready, self.oldest
        while ready and self.done[ready[0][1]]:
            heapq.heappop(ready)
        if not ready:
            return oldest
        urgency, step = ready[0]
        has_room = self.ahead + self.nbytes[step] <= self.limits.ahead_bytes or not self.nbytes[step]
        return step if has_room and -urgency > self.heights[oldest] else oldest

    def with_followers(self, leader: int) -> list[int]:
        if not (kind := self.kinds[leader]):
            return [leader]
        ready, followers = self.ready_of[kind], list[int]()
        room = 2 * self.limits.ahead_bytes - self.ahead  # more than leaders get, so that groups stay whole
        room -= self.nbytes[leader] * (leader != self.oldest)
        buffers = 0
        while ready and len(followers) + 1 < self.limits.max_members:
            step = ready[0][1]
            if step != leader and not self.done[step]:
                room -= self.nbytes[step]
                buffers += len(self.equations[step].inputs + self.equations[step].outputs)
                if room < 0 or buffers > MAX_BUFFERS:
                    break
                followers.append(step)
            heapq.heappop(ready)
        if len(followers) + 1 >= self.least_members(leader):
            return sorted([leader, *followers])
        for step in followers:
            heapq.heappush(ready, (-self.heights[step], step))
        return [leader]

    def finish(self, steps: Sequence[int]) -> None:
        for step in steps:
            self.done[step] = True
            self.ahead += self.nbytes[step]
            for reader in self.readers[step]:
                self.missing[reader] -= 1
                if not self.missing[reader]:
                    self.offer(reader)
        while self.oldest < len(self.done) and self.done[self.oldest]:
            self.ahead -= self.nbytes[self.oldest]
            self.oldest += 1


def group_steps(program: Program, target: GroupTarget) -> Program:
    """An equal program in which independent small steps of one kind are one `grouped` op."""
    if len(program.equations) < 2 or not target.groups.elements:
        return program
    if not (agenda := _Agenda(program.equations, target.groups)).has_candidates():
        return program
    ahead = min(target.groups.ahead_bytes, max(_ALWAYS_AHEAD, peak_bytes(program) // _AHEAD_SHARE))
    agenda.limits = target.groups._replace(ahead_bytes=ahead)
    if len(order := list(agenda)) == len(program.equations):
        return program
    equations = [_joined([program.equations[step] for step in steps]) for steps in order]
    return Program(program.inputs, program.constants, equations, program.outputs)


def _joined(equations: Sequence[Equation]) -> Equation:
    if len(equations) == 1:
        return equations[0]
    members = Members(equations)
    return Equation(grouped, members.operands, members.results, {"members": members})
