"""A compiled program: native segments, with the ops that are written in Python between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from pullback.compiler.schedule import into_kernels, schedule
from pullback.compiler.storage import reshape_roots
from pullback.core.dtypes import Array
from pullback.core.engine import Executable
from pullback.core.primitive import MultiPrimitive
from pullback.core.program import Atom, Equation, Program, Var, peak_bytes
from pullback.cpu import runtime
from pullback.cpu.assembler import Routine
from pullback.cpu.interpreter import Interpreter, plan_step, results_of, step_times
from pullback.cpu.segment import Native, Segment, routine_of
from pullback.cpu.target import TARGET
from pullback.ops import views
from pullback.ops.callback import callback_op
from pullback.ops.higher_order import HigherOrderPrimitive

_native = MultiPrimitive("native")  # (*inputs, segment). Only the programs of this module hold it.


def _segment(
    program: Program, steps: Sequence[tuple[Equation, Routine]], needed: set[Atom]
) -> list[Equation]:
    """One equation for a run of native ones, then a reshape for each value that shares its memory."""
    equations = [equation for equation, _ in steps]
    made, roots = dict.fromkeys(var for e in equations for var in e.outputs), reshape_roots(equations)
    results: dict[Atom, Var] = {}
    reshapes = []
    for var in filter(needed.__contains__, made):
        root = roots.get(var, var)
        holder = results.setdefault(root, var) if root in made else root
        if holder is not var:
            reshapes.append(Equation(views.reshape, (holder,), (var,), {"shape": var.spec.shape}))
    if not results:
        return reshapes
    read = (a for e in equations for a in e.inputs if isinstance(a, Var) and a not in made)
    # With the program's own inputs, the segment can be called in its place.
    inputs = tuple(dict.fromkeys((*(program.inputs if len(steps) == len(program.equations) else ()), *read)))
    constants = {var: program.constants[var] for var in inputs if var in program.constants}
    inputs = tuple(var for var in inputs if var not in constants)
    outputs = tuple(results.values())
    if set(outputs) == set(program.outputs) and len(outputs) == len(program.outputs):
        outputs = program.outputs  # type: ignore[assignment]
    whole = Native.of(
        Program(inputs, constants, equations, outputs), [routine for _, routine in steps]
    ).joined()
    segment = Segment(whole, len(inputs), [var.spec for var in outputs])
    return [Equation(_native, inputs, outputs, {"segment": segment}), *reshapes]


def _plan(equation: Equation) -> Callable[..., Sequence[Array]]:
    return equation.params["segment"].fastest() if equation.op is _native else plan_step(equation)


def _python_label(equation: Equation) -> str:
    """For an op that runs in Python: if it holds programs, with the ops in them that force it to."""
    op = equation.op
    programs = op.programs(equation.params) if isinstance(op, HigherOrderPrimitive) else []
    inner = (e for program in programs for e in schedule(program, TARGET).equations)
    forcing = dict.fromkeys(_python_label(e) for e in inner if not routine_of(e))
    name = equation.params["callback"].name if op is callback_op else op.name
    return f"python call {name}" + (f", because of ({'; '.join(forcing)})" if forcing else "")


class Compiled(Executable):
    """A program that is scheduled but for fusion, made ready to run."""

    def __init__(self, program: Program) -> None:
        runtime.library()  # which then compiles meanwhile
        self._fused = program = into_kernels(program, TARGET)
        self._routines = [routine_of(equation) for equation in program.equations]
        runs = [
            list(run)
            for _, run in itertools.groupby(zip(program.equations, self._routines), lambda s: not s[1])
        ]
        needed, parts = set(program.outputs), []
        for run in reversed(runs):
            native = [(equation, routine) for equation, routine in run if routine]
            parts.append(_segment(program, native, needed) if native else [equation for equation, _ in run])
            needed.update(atom for equation, _ in run for atom in equation.inputs)
        equations = [equation for part in reversed(parts) for equation in part]
        self._outer = Program(program.inputs, program.constants, equations, program.outputs)
        self.fastest = Interpreter(self._outer, _plan).fastest()

    def run(self, *inputs: Array) -> Sequence[Array]:
        return self.fastest(*inputs)

    def _labels(self) -> list[str]:
        return [
            f"{routine.label if routine else _python_label(e)} -> {results_of(e)}"
            for e, routine in zip(self._fused.equations, self._routines)
        ]

    def explain(self) -> str:
        arenas = [e.params["segment"].arena_bytes for e in self._outer.equations if e.op is _native]
        steps = [
            label for label, e in zip(self._labels(), self._fused.equations) if e.op is not views.reshape
        ]
        peak = peak_bytes(self._outer) + max(arenas, default=0)
        return "\n".join([*steps, f"native segments {len(arenas)}", f"peak memory {peak} bytes"])

    def profile(self, *inputs: Array) -> list[tuple[str, float]]:
        routines = {
            e.outputs: r for e, r in zip(self._fused.equations, self._routines) if e.op is not views.reshape
        }

        def alone(equation: Equation) -> Callable[..., Sequence[Array]]:
            routine = routines.get(equation.outputs)
            results = [var.spec for var in equation.outputs]
            return Segment(routine, len(equation.inputs), results).run if routine else plan_step(equation)

        clock = step_times(self._fused, alone, inputs)
        return [
            row
            for row, e in zip(zip(self._labels(), clock), self._fused.equations)
            if e.op is not views.reshape
        ]
