"""The `grouped` op: its members are one list of tasks, which the threads take from the longest down."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from pullback.compiler.groups.ops import Members, copies
from pullback.compiler.region import fused
from pullback.core.dtypes import Array, is_complex
from pullback.core.program import Atom, Equation, Literal, Program
from pullback.core.spec import Spec
from pullback.cpu.assembler import Address, Assembler, Routine, aligned
from pullback.cpu.interpreter import Interpreter, Step, plan_step
from pullback.cpu.segment import Segment, routine_of
from pullback.cpu.threads import thread_count
from pullback.ops.contract import contract_op

_NAMED = 4  # members that a group's label lists
_CALL = 200  # cycles
_TASK_CYCLES = 4000  # the least. Workers are mostly awake, since groups follow each other closely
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


def share_out(equations: Sequence[Equation], threads: int) -> tuple[list[int], list[list[int]]]:
    """The numbers of the members that run first, one after the other, and of those in each task."""
    costs = list(map(cycles, equations))
    first, tasks, left, filled = list[int](), list[list[int]](), sum(costs), math.inf
    for number in sorted(range(len(costs)), key=lambda number: -costs[number]):
        # A member that would outlast all the other tasks does better with all threads, if it can use them.
        if not (tasks or equations[number].op.core_ranks) and costs[number] > max(
            _SPLIT_CYCLES, left / threads
        ):
            first.append(number)
        elif filled < _TASK_CYCLES:
            tasks[-1].append(number)
            filled += costs[number]
        else:
            tasks.append([number])
            filled = costs[number]
        left -= costs[number]
    if threads == 1 or len(tasks) < 2 + (filled < _TASK_CYCLES):
        return list(range(len(costs))), []
    return first, tasks


def routine(*_: Spec, members: Members) -> Routine | None:
    equations = members.equations
    routines = [found for equation in equations if (found := routine_of(equation))]
    if len(routines) < len(equations):
        return None
    first, tasks = share_out(equations, thread_count())
    sizes = [aligned(max(routines[number].scratch for number in task)) for task in tasks]
    *offsets, scratch = itertools.accumulate(sizes, initial=0)
    calls_blas = equations[0].op not in (copies, fused)

    def emit(code: Assembler, *addresses: Address) -> None:
        places = members.places(addresses)

        def place(atom: Atom) -> Address:
            return code.constant(atom.value) if isinstance(atom, Literal) else places[atom]

        def in_turn(numbers: Sequence[int], offset: int) -> None:
            for number in numbers:
                atoms = (*equations[number].inputs, *equations[number].outputs)
                routines[number].emit(code, *map(place, atoms), addresses[-1] + offset)

        in_turn(first, 0)
        if tasks:
            with code.serial_blas(calls_blas):
                code.side_by_side([partial(in_turn, task, offset) for task, offset in zip(tasks, offsets)])

    how = f"in {len(tasks)} tasks" if tasks else "in turn"
    labels = list(dict.fromkeys(r.label for r in routines))
    label = f"group of {len(members)} {how}: {'; '.join(labels[:_NAMED])}{'; ...' * (len(labels) > _NAMED)}"
    return Routine(label, emit, max(scratch, *(r.scratch for r in routines)))


def plan(*operands: Spec, members: Members) -> Step:
    """For a group with a member that runs in Python."""

    def native_if_possible(equation: Equation) -> Callable[..., Sequence[Array]]:
        if found := routine_of(equation):
            return Segment(found, len(equation.inputs), [var.spec for var in equation.outputs]).run
        return plan_step(equation)

    program = Program(members.operands, {}, members.equations, members.results)
    return Interpreter(program, native_if_possible).fastest()
