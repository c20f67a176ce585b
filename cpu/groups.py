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
from pullback.cpu.assembler import Address, Assembler, Routine, aligned, task_count
from pullback.cpu.interpreter import Interpreter, Step, plan_step
from pullback.cpu.segment import Segment, routine_of
from pullback.cpu.threads import thread_count
from pullback.ops.contract import contract_op

_NAMED = 4  # members that a group's label lists
_CALL = 200  # cycles
_TASK_CYCLES = 4000  # the least. Workers are mostly awake, since groups follow each other closely
_THREAD_ROWS = 128  # of a factorization, for each thread that LAPACK can use
_PRODUCT_RATE, _FACTOR_RATE = 8, 1  # multiply-adds in a cycle, for small matrices


def _side(equation: Equation) -> int:
    """The shorter one, of the matrix that an op with core ranks takes."""
    assert equation.op.core_ranks
    shape = equation.inputs[0].spec.shape
    return min(shape[len(shape) - equation.op.core_ranks[0] :], default=1)


def cycles(equation: Equation) -> float:
    """A rough cost, by which tasks are ordered."""
    op, inputs, outputs, _ = equation
    sizes = [atom.spec.size for atom in (*inputs, *outputs)]
    parts = 1 + is_complex(outputs[0].spec.dtype)
    if op is contract_op:
        return _CALL + math.sqrt(math.prod(sizes)) * parts**2 / _PRODUCT_RATE
    if op.core_ranks:
        return _CALL + max(sizes) * _side(equation) * parts**2 / _FACTOR_RATE
    return _CALL + parts * (2 * sizes[-1] if op is copies else sum(sizes) / 2)


def _speedup(equation: Equation, threads: int) -> float:
    """What all threads gain on one member. A factorization has long serial parts."""
    if equation.op.core_ranks:
        return math.sqrt(min(threads, max(1, _side(equation) / _THREAD_ROWS)))
    return min(threads, task_count(cycles(equation) / 2))


def share_out(equations: Sequence[Equation], threads: int) -> tuple[list[int], list[list[int]]]:
    """The numbers of the members that run first, one after the other, and of those in each task.

    The costliest few may outlast all other tasks, and then do better with all threads in turn.
    """
    order = sorted(range(len(equations)), key=lambda number: -cycles(equations[number]))
    costs = [cycles(equations[number]) for number in order]
    times, before, left = [], 0.0, sum(costs)
    for number, cost in zip(order, costs):
        times.append(before + max(cost, left / threads))
        before, left = before + cost / _speedup(equations[number], threads), left - cost
    first, tasks, filled = times.index(min(times)), list[list[int]](), math.inf
    for number, cost in zip(order[first:], costs[first:]):
        if filled >= _TASK_CYCLES:
            tasks.append([])
            filled = 0
        tasks[-1].append(number)
        filled += cost
    if threads == 1 or before < min(times) or len(tasks) - (filled < _TASK_CYCLES) < 2:
        return list(range(len(equations))), []
    return order[:first], tasks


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
