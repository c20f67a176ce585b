"""The `grouped` op: its members are one list of tasks, which the threads take from the longest down."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from pullback.compiler.groups.ops import Members, copies
from pullback.core.dtypes import Array, is_complex
from pullback.core.program import Atom, Equation, Literal, Program
from pullback.core.spec import Spec
from pullback.cpu.assembler import Address, Assembler, Routine, aligned
from pullback.cpu.interpreter import Interpreter, Step, plan_step
from pullback.cpu.segment import Segment, routine_of
from pullback.cpu.threads import thread_count
from pullback.ops.contract import contract_op

_CALL = 200  # cycles
_LEAST_CYCLES = 10_000  # of a list. Its workers are mostly awake, since groups follow each other closely
_SPLIT_CYCLES = 160_000  # from here on, a product or a kernel keeps several threads busy by itself
_PRODUCT_RATE, _FACTOR_RATE = 8, 1  # multiply-adds in a cycle, for small matrices


def cycles(equation: Equation) -> float:
    """A rough cost, by which tasks are ordered."""
    op, inputs, outputs, _ = equation
    sizes = [atom.spec.size for atom in (*inputs, *outputs)]
    parts = 1 + is_complex(outputs[0].spec.dtype)
    if op is contract_op:
        return _CALL + math.sqrt(math.prod(sizes)) * parts**2 / _PRODUCT_RATE
    if op.core_ranks:
        side = min(inputs[0].spec.shape[-op.core_ranks[0] :], default=1)
        return _CALL + max(sizes) * side * parts**2 / _FACTOR_RATE
    return _CALL + parts * (2 * sizes[-1] if op is copies else sum(sizes) / 2)


def routine(*_: Spec, members: Members) -> Routine | None:
    equations = sorted(members, key=cycles, reverse=True)
    routines = [found for equation in equations if (found := routine_of(equation))]
    if len(routines) < len(equations):
        return None
    costs = list(map(cycles, equations))
    # The first few may each outlast all the rest, and then do better with all threads in turn.
    first = 0
    while (
        first < len(costs)
        and not equations[first].op.core_ranks
        and costs[first] > max(_SPLIT_CYCLES, sum(costs[first:]) / thread_count())
    ):
        first += 1
    if thread_count() == 1 or sum(costs[first + 1 :]) < _LEAST_CYCLES / 2:
        first = len(costs)
    offsets = [0] * first + list(
        itertools.accumulate((aligned(r.scratch) for r in routines[first:]), initial=0)
    )

    def emit(code: Assembler, *addresses: Address) -> None:
        places = members.places(addresses)

        def place(atom: Atom) -> Address:
            return code.constant(atom.value) if isinstance(atom, Literal) else places[atom]

        tasks = [
            partial(
                its.emit, code, *map(place, (*equation.inputs, *equation.outputs)), addresses[-1] + offset
            )
            for equation, its, offset in zip(equations, routines, offsets)
        ]
        for task in tasks[:first]:
            task()
        if tasks[first:]:
            with code.serial_blas(equations[0].op is contract_op or bool(equations[0].op.core_ranks)):
                code.side_by_side(tasks[first:])

    how = "in turn" if first == len(costs) else "as tasks"
    label = f"group of {len(members)} {how}: {'; '.join(dict.fromkeys(r.label for r in routines))}"
    return Routine(label, emit, max(offsets[-1], *(r.scratch for r in routines)))


def plan(*operands: Spec, members: Members) -> Step:
    """For a group with a member that runs in Python."""

    def native_if_possible(equation: Equation) -> Callable[..., Sequence[Array]]:
        if found := routine_of(equation):
            return Segment(found, len(equation.inputs), [var.spec for var in equation.outputs]).run
        return plan_step(equation)

    program = Program(members.operands, {}, members.equations, members.results)
    return Interpreter(program, native_if_possible).fastest()
