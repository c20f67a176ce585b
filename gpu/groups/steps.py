"""The `grouped` and `copies` ops on CUDA.

Each member is planned by its own op. If its step does nothing but launch kernels, those launches are merged
with the other members' launches of the same kernels. A factorization that calls a library gets a lane.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from pullback.compiler.groups.ops import Members, Piece, copies
from pullback.compiler.region import fused
from pullback.core.engine import BackendKind
from pullback.core.program import Atom, Equation, Literal, Program
from pullback.core.registry import registry
from pullback.core.spec import Spec
from pullback.gpu import graphs
from pullback.gpu.engine import CudaEngine
from pullback.gpu.groups import lanes
from pullback.gpu.groups.launches import copy_launch, product_launch
from pullback.gpu.groups.merging import MAX_OFFSET, Row, as_row, batches, can_merge, merged, stand_in
from pullback.gpu.groups.recording import Recorder
from pullback.gpu.kernels.launch import Launch
from pullback.gpu.step import Step, scratch_layout
from pullback.ops.contract import contract_op


def _planned(engine: CudaEngine, equation: Equation) -> Step:
    plan = registry.cell(equation.op, BackendKind.CUDA).plan
    assert plan is not None
    return plan(engine, *(atom.spec for atom in equation.inputs), **equation.params)  # type: ignore[no-any-return]


class Job(NamedTuple):
    """Launches that follow each other, on stand-ins. If there is a `member`, its own step makes them."""

    launches: Sequence[Launch]
    member: Equation | None = None


class Layout:
    """What a group's members do, and on which buffers. Nothing here needs a device.

    The buffers are the group's operands, results and scratch memory, and then the `literals`.
    """

    def __init__(self, engine: CudaEngine, members: Members) -> None:
        self.slots = members.places(range(len(members.operands) + len(members.results)))
        self.scratch_slot, self.scratch = len(self.slots), 0
        read = (x for equation in members if equation.op is not fused for x in equation.inputs)
        self.literals = list({x: None for x in read if isinstance(x, Literal)})
        self.slots |= {x: slot for slot, x in enumerate(self.literals, self.scratch_slot + 1)}
        self.scratches: dict[Atom, int] = {}  # the offset of each member's, by its first result
        self.jobs: list[Job] = []
        self.alone: list[Equation] = []  # members whose steps are not merged
        self._library: list[tuple[Equation, int]] = []  # those that use a vendor's handle, with their scratch
        for equation in members:
            self._add(engine, equation)
        # A factorization is a chain of small kernels, whose length goes with the matrix's side.
        costs = [math.sqrt(equation.inputs[0].spec.size) for equation, _ in self._library]
        self.lanes: list[list[Equation]] = []
        for share in lanes.shared_out(costs):
            self.lanes.append([self._library[number][0] for number in share])
            self._reserve(self.lanes[-1], max(self._library[number][1] for number in share))

    def _reserve(self, equations: Sequence[Equation], nbytes: int) -> None:
        """Scratch memory for members that run one after the other."""
        (_, start), self.scratch = scratch_layout(self.scratch, nbytes)
        self.scratches |= {equation.outputs[0]: start for equation in equations}

    def arguments(self, equation: Equation) -> Callable[[Callable[[int], int]], list[Any]]:
        """From each buffer's address to the arguments of a member's step. Fused kernels take literals."""
        atoms = (*equation.inputs, *equation.outputs)
        picks = [x if isinstance(x, Literal) and equation.op is fused else self.slots[x] for x in atoms]
        scratch_slot, offset = self.scratch_slot, self.scratches.get(equation.outputs[0], 0)
        return lambda address: [
            *[pick.value[()] if isinstance(pick, Literal) else address(pick) for pick in picks],
            address(scratch_slot) + offset,
        ]

    def _add(self, engine: CudaEngine, equation: Equation) -> None:
        op, inputs, outputs, params = equation
        if op is copies or op is contract_op:
            places = tuple(stand_in(self.slots[atom]) for atom in (*inputs, *outputs))
            if op is copies:
                dtype, pieces = outputs[0].spec.dtype, params["pieces"]
                self.jobs += [Job([copy_launch(p, dtype, places[p.source], places[-1])]) for p in pieces]
                return
            if launch := product_launch(inputs[0].spec, inputs[1].spec, places, **params):
                return self.jobs.append(Job([launch]))
        recorder = Recorder(engine)
        step = _planned(cast(CudaEngine, recorder), equation)
        if not (step.concurrent or op is contract_op):
            return self._library.append((equation, step.scratch))
        self._reserve([equation], step.scratch)
        in_reach = self.scratch < MAX_OFFSET
        launches = recorder.launches(step, self.arguments(equation)(stand_in)) if in_reach else []
        # A product that needs a launch of its own has work enough for it.
        if launches and all(map(can_merge, launches)) and op is not contract_op:
            self.jobs.append(Job(launches, equation))
        else:
            self.alone.append(equation)


def _merged_step(engine: CudaEngine, jobs: Sequence[Sequence[Row]], label: str) -> Step:
    parts = []
    for rows in zip(*jobs):
        launch, table, rows_at, addresses = merged(rows)
        parts.append((engine.bind(launch), addresses, engine.upload(table), rows_at))

    def run(*buffers: int) -> None:
        for launch, addresses, table, rows_at in parts:
            launch(addresses(buffers), table.ptr, table.ptr + rows_at)

    return Step(run, f"{len(jobs)} of {label}", launches=len(parts), concurrent=True)


def _member_step(engine: CudaEngine, layout: Layout, equation: Equation) -> Step:
    step, arguments = _planned(engine, equation), layout.arguments(equation)
    return step._replace(run=lambda *buffers: step.run(*arguments(buffers.__getitem__)))


def _steps(engine: CudaEngine, layout: Layout, owner: object) -> list[Step]:
    """Independent steps, each of which takes all the buffers. `owner` lives as long as they do."""

    def row(launch: Launch) -> Row:
        return as_row(launch._replace(args=tuple(engine.launcher.resolve(arg, owner) for arg in launch.args)))

    steps, alone, jobs = [], list(layout.alone), [list(map(row, job.launches)) for job in layout.jobs]
    for batch in batches(jobs):
        launches, member = layout.jobs[batch[0]]
        if member and len(batch) == 1:
            alone.append(member)
            continue
        names = ", ".join(dict.fromkeys(launch.name.partition("<")[0] for launch in launches))
        what = f": {member.params['region'].summary()}" if member and member.op is fused else ""
        steps.append(_merged_step(engine, [jobs[number] for number in batch], names + what))
    steps += [_member_step(engine, layout, equation) for equation in alone]
    if layout.lanes:
        planned = [
            [_member_step(lanes.lane(engine, number), layout, equation) for equation in share]
            for number, share in enumerate(layout.lanes)
        ]
        steps.append(lanes.side_by_side(engine, planned))
    return steps


def plan_group(engine: CudaEngine, *_: Spec, members: Members) -> Step:
    layout, queue = Layout(engine, members), engine.queue
    literals = [engine.upload(literal.value) for literal in layout.literals]

    def run(*addresses: int) -> None:
        works = [partial(step.run, *addresses, *[x.ptr for x in literals]) for step in steps]
        graphs.queue_branches(queue, works, lambda: waits)

    steps = _steps(engine, layout, run)
    exclusive = [number for number, step in enumerate(steps) if not step.concurrent]
    waits = [set[int]() for _ in steps]
    for earlier, later in itertools.pairwise(exclusive):
        waits[later].add(earlier)
    return Step(
        run,
        f"group: {'; '.join(step.label for step in steps)}",
        layout.scratch,
        all(step.capturable for step in steps),
        sum(step.launches for step in steps),
        not exclusive,
    )


def plan_copies(engine: CudaEngine, *operands: Spec, pieces: Sequence[Piece], result: Spec) -> Step:
    (equation,) = Program.of_op(copies, operands, [result], {"pieces": pieces, "result": result}).equations
    return plan_group(engine, members=Members([equation]))
