"""From a program to steps, with a place in memory for every value."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any

from pullback.compiler.memory import plan_arena
from pullback.compiler.region import fused
from pullback.compiler.storage import plan_storage
from pullback.core.caching import exact_key
from pullback.core.engine import BackendKind
from pullback.core.program import Atom, Equation, Literal, Program, Var
from pullback.core.registry import registry
from pullback.errors import DTypeError, OutOfMemoryError
from pullback.gpu import graphs
from pullback.gpu.device import CudaDevice
from pullback.gpu.driver import cupy
from pullback.gpu.ordering import Call, dependencies, with_rests
from pullback.gpu.pool import Buffer
from pullback.gpu.step import ALIGNMENT, Step
from pullback.ops import views


class Lowered:
    """A scheduled program as calls on a table of addresses.

    The table's slots are the inputs, the results (the outputs that some step computes), the temporaries,
    and last what never changes: constants, and the literals that kernels take by value.
    """

    def __init__(
        self, engine: CudaDevice, program: Program, scalars: frozenset[int], spare: Sequence[Var] = ()
    ) -> None:
        self.engine, self.program, self.scalars = engine, program, scalars
        self.input_specs, self.output_specs = program.input_specs, program.output_specs
        steps = _plan_all(engine, program.equations)
        self.storage = storage = plan_storage(program, steps, spare)
        rested = with_rests(storage.temporaries.values())
        self.result_sizes = [atom.spec.nbytes for atom in storage.results]
        self.offsets, self.arena_size = plan_arena(rested, ALIGNMENT)

        slots = {
            key: slot for slot, key in enumerate([*program.inputs, *storage.results, *storage.temporaries])
        }
        places = zip(storage.temporaries, self.offsets, rested)
        self.extents = {slots[key]: (offset, offset + buffer.nbytes) for key, offset, buffer in places}
        self._first_fixed = len(slots)
        self.fixed: list[Any] = []
        self.constants: dict[int, Buffer] = {}

        def fix(value: Any) -> int:
            self.fixed.append(value)
            return self._first_fixed + len(self.fixed) - 1

        def slot_of(atom: Atom, by_value: bool = False) -> int:
            if isinstance(atom, Literal) and by_value:
                return fix(atom.value[()])
            atom = storage.root(atom)
            if atom not in slots:
                data = engine.upload(atom.value if isinstance(atom, Literal) else program.constants[atom])
                slots[atom] = fix(data.ptr)
                self.constants[slots[atom]] = data
            return slots[atom]

        no_scratch = fix(0)
        planned = [(index, e, step) for index, (e, step) in enumerate(zip(program.equations, steps)) if step]
        self.calls = [
            Call(
                step,
                tuple(slot_of(atom, equation.op is fused) for atom in equation.inputs),
                (*map(slot_of, equation.outputs), slots.get(index, no_scratch)),
            )
            for index, equation, step in planned
        ]
        self.outputs = [slot_of(atom) for atom in program.outputs]
        # Fused kernels move a single element as one, so a slot that only they touch needs no more alignment.
        touched = (
            (e, atom) for _, e, _ in planned for atom in (*e.inputs, *e.outputs) if isinstance(atom, Var)
        )
        self.loose = set(slots.values()) - {
            slot_of(a) for e, a in touched if e.op is not fused or a.spec.size > 1
        }
        self.constant_bytes = sum(array.nbytes for array in program.constants.values())
        self._runs = [(call.step.run, itemgetter(*call.reads, *call.writes)) for call in self.calls]

    @property
    def result_slots(self) -> range:
        return range(len(self.input_specs), len(self.input_specs) + len(self.result_sizes))

    def table(self, operands: Sequence[Any], arena: int) -> list[Any]:
        """The content of every slot, given that of the inputs and results."""
        return [*operands, *map(arena.__add__, self.offsets), *self.fixed]

    def launch(self, table: Sequence[Any]) -> None:
        """Queues every step."""
        for run, arguments in self._runs:
            run(*arguments(table))

    def bound(self, calls: Sequence[Call], table: Sequence[Any]) -> list[graphs.Work]:
        """What queues each of `calls`."""
        return [partial(step.run, *map(table.__getitem__, reads + writes)) for step, reads, writes in calls]

    def collector(self, result_slots: Sequence[int]) -> Callable[[Sequence[Any], list[Buffer]], list[Buffer]]:
        """A function that picks the outputs from the inputs, the results in this order, and the constants."""
        slots = [*range(len(self.input_specs)), *result_slots, *self.constants]
        position = {slot: index for index, slot in enumerate(slots)}
        picks, constants = [position[slot] for slot in self.outputs], list(self.constants.values())
        returned_scalars = self.scalars.intersection(self.outputs)

        def collect(inputs: Sequence[Any], results: list[Buffer]) -> list[Buffer]:
            buffers = [*inputs, *results, *constants]
            for slot in returned_scalars:
                buffers[slot] = self.engine.upload(buffers[slot])
            return list(map(buffers.__getitem__, picks))

        return collect

    def as_step(self) -> Step:
        """The whole program as one step, whose scratch is the arena."""
        count, copy, queue = len(self.input_specs), self.engine.copy, self.engine.queue
        waits = cache(partial(dependencies, self.calls, self.extents))
        homes = [count + self.outputs.index(slot) for slot in self.result_slots]
        copies = [
            (position, slot, spec.nbytes)
            for position, (slot, spec) in enumerate(zip(self.outputs, self.output_specs), count)
            if spec.nbytes and position not in homes
        ]

        def run(*addresses: int) -> None:
            table = self.table([*addresses[:count], *map(addresses.__getitem__, homes)], addresses[-1])
            if queue.capturing:
                graphs.queue_branches(queue, self.bound(self.calls, table), waits)
            else:
                self.launch(table)
            for position, slot, nbytes in copies:
                copy(addresses[position], table[slot], nbytes)

        steps = [call.step for call in self.calls]
        return Step(
            run,
            "; ".join(step.label for step in steps) or "copy",
            self.arena_size,
            capturable=all(step.capturable for step in steps),
            launches=sum(step.launches for step in steps) + len(copies),
            concurrent=all(step.concurrent for step in steps),
        )


def _plan_all(engine: CudaDevice, equations: Sequence[Equation]) -> list[Step | None]:
    """Each equation's step, or None for a reshape. Long programs repeat, so equal equations share one."""
    planned: dict[Hashable, Step] = {}
    steps: list[Step | None] = []
    for equation in equations:
        if equation.op is views.reshape:
            steps.append(None)
            continue
        key = equation.op, *(atom.spec for atom in equation.inputs), exact_key(equation.params)
        steps.append(planned.get(key) or planned.setdefault(key, _plan(engine, equation)))
    return steps


def _plan(engine: CudaDevice, equation: Equation) -> Step:
    op = equation.op
    for var in equation.outputs:
        if var.spec.nbytes > engine.info.memory:
            raise OutOfMemoryError(
                f"{op.name}: a result of type {var.spec} takes {var.spec.nbytes:,} bytes, "
                f"and {engine} has {engine.info.memory:,}"
            )
    plan = registry.cell(op, BackendKind.CUDA).plan
    step = plan and plan(engine, *(atom.spec for atom in equation.inputs), **equation.params)
    if not isinstance(step, Step):
        raise DTypeError(f"the CUDA plan of {op.name} must return a pullback.gpu.Step; got {step!r}")
    if os.environ.get("PULLBACK_NVTX", "0") not in ("", "0"):
        return step._replace(run=named(step), capturable=False)  # a replayed graph would lose the names
    return step


def named(step: Step) -> Callable[..., None]:
    """The step's `run`, inside an NVTX range that profilers show."""
    nvtx = cupy().cuda.nvtx

    def run(*addresses: Any) -> None:
        nvtx.RangePush(step.label)
        try:
            step.run(*addresses)
        finally:
            nvtx.RangePop()

    return run
