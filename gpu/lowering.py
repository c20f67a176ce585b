"""From a program to steps, with a place in memory for every value."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from pullback.compiler.memory import Lifetime, plan_arena
from pullback.core.caching import exact_key
from pullback.core.engine import BackendKind
from pullback.core.program import Atom, Equation, Literal, Program
from pullback.core.registry import registry
from pullback.errors import DTypeError, OutOfMemoryError
from pullback.gpu.driver import cupy
from pullback.gpu.step import ALIGNMENT, Step

if TYPE_CHECKING:
    from pullback.gpu.engine import CudaEngine
    from pullback.gpu.pool import Buffer

# A small buffer's place is not reused at once, since that would order steps that could overlap.
_SMALL, _REST = 256 << 10, 32


class Call(NamedTuple):
    """A step, with the slots that it reads, and those that it writes: its results and its scratch."""

    step: Step
    reads: tuple[int, ...]
    writes: tuple[int, ...]


class Lowered:
    """A scheduled program as calls on a table of addresses.

    The table's slots are the inputs, the results (the outputs that some step computes), the temporaries,
    and last what never changes: constants, and the literals that kernels take by value.
    """

    def __init__(self, engine: CudaEngine, program: Program, scalars: frozenset[int]) -> None:
        self.engine, self.scalars, self.input_specs = engine, scalars, program.input_specs
        self.output_specs = program.output_specs
        # A reshape only renames a buffer. Plans see each operand's own shape; memory follows the buffer.
        equations = [equation for equation in program.equations if equation.op.name != "reshape"]
        aliases: dict[Atom, Atom] = {}
        for op, operands, written, _ in program.equations:
            if op.name == "reshape":
                aliases[written[0]] = aliases.get(operands[0], operands[0])
        outputs = [aliases.get(atom, atom) for atom in program.outputs]
        steps = _plan_all(engine, equations)

        # Scratch is known by its step's index.
        born: dict[Hashable, Lifetime] = {}
        for index, (equation, step) in enumerate(zip(equations, steps)):
            read = (aliases.get(atom, atom) for atom in equation.inputs)
            born.update((atom, born[atom]._replace(last=index)) for atom in read if atom in born)
            born.update((var, Lifetime(var.spec.nbytes, index, index)) for var in equation.outputs)
            if step.scratch:
                born[index] = Lifetime(step.scratch, index, index)
        results = {atom: born.pop(atom).nbytes for atom in dict.fromkeys(outputs) if atom in born}
        rested = [b._replace(last=b.last + _REST) if b.nbytes <= _SMALL else b for b in born.values()]
        self.result_sizes = list(results.values())
        self.temporary_sizes = [buffer.nbytes for buffer in rested]
        self.offsets, self.arena_size = plan_arena(rested, ALIGNMENT)

        slots = {key: slot for slot, key in enumerate([*program.inputs, *results, *born])}
        self._first_fixed = len(slots)
        self.fixed: list[Any] = []
        self.constants: dict[int, Buffer] = {}

        def fix(value: Any) -> int:
            self.fixed.append(value)
            return self._first_fixed + len(self.fixed) - 1

        def slot_of(atom: Atom, by_value: bool = False) -> int:
            if isinstance(atom, Literal) and by_value:
                return fix(atom.value[()])
            atom = aliases.get(atom, atom)
            if atom not in slots:
                data = engine.upload(atom.value if isinstance(atom, Literal) else program.constants[atom])
                slots[atom] = fix(data.ptr)
                self.constants[slots[atom]] = data
            return slots[atom]

        no_scratch = fix(0)
        self.calls = [
            Call(
                step,
                tuple(slot_of(atom, equation.op.name == "fused") for atom in equation.inputs),
                (*map(slot_of, equation.outputs), slots.get(index, no_scratch)),
            )
            for index, (equation, step) in enumerate(zip(equations, steps))
        ]
        self.outputs = [slot_of(atom) for atom in outputs]
        self.constant_bytes = sum(array.nbytes for array in program.constants.values())
        self._runs = [(call.step.run, itemgetter(*call.reads, *call.writes)) for call in self.calls]

    @property
    def result_slots(self) -> range:
        return range(len(self.input_specs), len(self.input_specs) + len(self.result_sizes))

    @property
    def temporary_slots(self) -> range:
        return range(self.result_slots.stop, self._first_fixed)

    def table(self, operands: Sequence[Any], arena: int) -> list[Any]:
        """The content of every slot, given that of the inputs and results."""
        return [*operands, *map(arena.__add__, self.offsets), *self.fixed]

    def launch(self, table: Sequence[Any]) -> None:
        """Queues every step."""
        for run, arguments in self._runs:
            run(*arguments(table))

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
        count, copy = len(self.input_specs), self.engine.copy
        homes = [count + self.outputs.index(slot) for slot in self.result_slots]
        copies = [
            (position, slot, spec.nbytes)
            for position, (slot, spec) in enumerate(zip(self.outputs, self.output_specs), count)
            if spec.nbytes and position not in homes
        ]

        def run(*addresses: int) -> None:
            table = self.table([*addresses[:count], *map(addresses.__getitem__, homes)], addresses[-1])
            self.launch(table)
            for position, slot, nbytes in copies:
                copy(addresses[position], table[slot], nbytes)

        steps = [call.step for call in self.calls]
        return Step(
            run,
            steps[0].label if len(steps) == 1 else f"{len(steps)} steps",
            self.arena_size,
            capturable=all(step.capturable for step in steps),
            launches=sum(step.launches for step in steps) + len(copies),
            concurrent=all(step.concurrent for step in steps),
        )


def _plan_all(engine: CudaEngine, equations: Sequence[Equation]) -> list[Step]:
    """Each equation's step. Long programs repeat themselves, so equal equations share one."""
    planned: dict[Hashable, Step] = {}
    steps = []
    for equation in equations:
        key = equation.op, *(atom.spec for atom in equation.inputs), exact_key(equation.params)
        steps.append(planned.get(key) or planned.setdefault(key, _plan(engine, equation)))
    return steps


def _plan(engine: CudaEngine, equation: Equation) -> Step:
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
