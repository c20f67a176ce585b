"""Running a program op by op, on NumPy arrays."""

from __future__ import annotations

import contextvars
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pullback.core.dtypes import Array
from pullback.core.engine import BackendKind, Executable
from pullback.core.primitive import AnyOp, Rule
from pullback.core.program import Atom, Equation, Literal, Program, peak_bytes
from pullback.core.registry import registry
from pullback.core.spec import Spec, picker
from pullback.errors import OutOfMemoryError, PullbackError, ShapeError
from pullback.ops.elementwise import Elementwise

Step = Callable[..., Sequence[Array]]

_SMALL = 1 << 16  # bytes of a result, for which checking takes as long as computing

# NumPy keeps its floating-point error state in a context variable. Running in a copy of this context
# silences it, as on CUDA, in a twentieth of the time that `np.errstate` takes.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


def _gives(ufunc: np.ufunc, equation: Equation) -> bool:
    """Whether an elementwise op's ufunc is sure to give the inferred spec."""
    given = "".join(atom.spec.dtype.char for atom in equation.inputs)
    return (
        isinstance(equation.op, Elementwise)
        and f"{given}->{equation.outputs[0].spec.dtype.char}" in ufunc.types
    )


def plan_step(equation: Equation) -> Step:
    """The op's implementation, made to return a tuple of arrays that have the inferred specs."""
    op, inputs, outputs, params = equation
    plan = op.require(registry.cell(op, BackendKind.CPU).plan, "CPU implementation")
    run, specs = plan(*[atom.spec for atom in inputs], **params), [var.spec for var in outputs]
    if isinstance(run, np.ufunc) and specs[0].ndim and specs[0].nbytes < _SMALL and _gives(run, equation):
        return lambda *arrays: (QUIET.copy().run(run, *arrays),)
    return checked(op, run, specs)


def checked(op: AnyOp, run: Rule, specs: Sequence[Spec]) -> Step:
    """`run`, which raises unless its results have the `specs`."""
    multiple, shape, dtype, ndarray = op.multiple, specs[0].shape, specs[0].dtype, np.ndarray

    def step(*arrays: Array) -> Sequence[Array]:
        try:
            result = QUIET.copy().run(run, *arrays)
        except MemoryError as error:
            raise out_of_memory(op, error) from None
        if type(result) is ndarray and result.dtype is dtype and result.shape == shape and not multiple:
            return (result,)
        if type(result) is dtype.type and not (shape or multiple):
            return (np.asarray(result),)
        results = [np.asarray(y) for y in op.unpack(result)]
        given = [(y.shape, y.dtype) for y in results]
        if given != [(spec.shape, spec.dtype) for spec in specs]:
            raise ShapeError(
                f"{op.name}: its CPU implementation gave {given}, but its inference rule {specs}"
            )
        return results

    return step


def out_of_memory(op: AnyOp, error: MemoryError) -> Exception:
    if isinstance(error, PullbackError):
        return error
    return OutOfMemoryError(f"{op.name}: {error}; use smaller tensors, or pb.checkpoint")


def results_of(equation: Equation) -> str:
    return ", ".join(str(var.spec) for var in equation.outputs)


def _span(slots: Sequence[int]) -> slice:
    """Of the slots of an equation's results, which are neighbours."""
    first = slots[0] if slots else 0
    assert [*slots] == [*range(first, first + len(slots))]
    return slice(first, first + len(slots))


class Interpreter(Executable):
    """Calls `plan(equation)` for each equation once, and what that returns at every run."""

    def __init__(self, program: Program, plan: Callable[[Equation], Step] = plan_step) -> None:
        self._program = program
        slots: dict[Atom, int] = {var: i for i, var in enumerate(program.variables())}
        self._blank: list[Any] = [*program.constants.values()]
        self._blank += [None] * (len(slots) - len(program.inputs) - len(self._blank))

        def find(atoms: Sequence[Atom]) -> list[int]:
            for atom in atoms:
                if isinstance(atom, Literal) and atom not in slots:
                    slots[atom] = len(slots)
                    self._blank.append(atom.value)
            return [slots[atom] for atom in atoms]

        self._steps = [
            (plan(equation), picker(find(equation.inputs)), _span(find(equation.outputs)), find(dead))
            for equation, dead in zip(program.equations, program.last_uses)
        ]
        self._outputs = picker(find(program.outputs))

    def fastest(self) -> Step:
        """`run`, or the only step if that is all there is to it."""
        program = self._program
        if [(e.inputs, e.outputs) for e in program.equations] == [(program.inputs, program.outputs)]:
            return self._steps[0][0]
        return self.run

    def run(self, *inputs: Array) -> Sequence[Array]:
        values = [*inputs, *self._blank]
        for step, operands, results, dead in self._steps:
            values[results] = step(*operands(values))
            for slot in dead:
                values[slot] = None
        return self._outputs(values)  # type: ignore[no-any-return]

    def _labels(self) -> list[str]:
        return [f"{e.op.name} -> {results_of(e)}" for e in self._program.equations]

    def explain(self) -> str:
        calls = [f"library call {label}" for label in self._labels()]
        return "\n".join([*calls, f"peak memory {peak_bytes(self._program)} bytes"])

    def profile(self, *inputs: Array) -> list[tuple[str, float]]:
        return list(zip(self._labels(), step_times(self._program, plan_step, inputs)))


def step_times(program: Program, plan: Callable[[Equation], Step], inputs: Sequence[Array]) -> list[float]:
    """The seconds that each equation takes in one run."""
    times: list[float] = []

    def timed(step: Step, *arrays: Array) -> Sequence[Array]:
        start, results = time.perf_counter(), step(*arrays)
        times.append(time.perf_counter() - start)
        return results

    Interpreter(program, lambda equation: partial(timed, plan(equation))).run(*inputs)
    return times
