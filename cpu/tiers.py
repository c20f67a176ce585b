"""When a program is compiled: at once if it is large, and otherwise when it has run often enough."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pullback.compiler.collector import uncollected
from pullback.compiler.schedule import schedule
from pullback.core.dtypes import Array
from pullback.core.engine import Executable
from pullback.core.locks import cached_property, no_fork
from pullback.core.primitive import AnyOp
from pullback.core.program import Program
from pullback.cpu.interpreter import Interpreter, Step
from pullback.cpu.mode import compile_mode
from pullback.cpu.target import TARGET
from pullback.ops import core
from pullback.ops.call import replay
from pullback.ops.contract import contract_op
from pullback.ops.elementwise import Elementwise
from pullback.ops.higher_order import HigherOrderPrimitive

if TYPE_CHECKING:
    from pullback.cpu.compiled import Compiled

# Work is counted in elements, each about a nanosecond of NumPy's time.
_OP = 2000
_FLOPS = 8  # multiply-adds of a matrix op that count as one element
_HOT = 1 << 22
_HOT_EAGER = 1 << 24  # nobody asked for eager work to be compiled, so it waits longer
_TURNS = 32  # taken for a loop whose count is not known

# Set while a repeatable eager op is planned, so that its loops and branches stay as they start.
_interpreting = contextvars.ContextVar("interpreting", default=False)


def _must_repeat(program: Program) -> bool:
    """Whether it holds an op whose digits must not change, as they would if it were compiled later."""
    return any(
        op.repeatable
        or (op is replay and _must_repeat(params["program"]))
        or (isinstance(op, HigherOrderPrimitive) and any(map(_must_repeat, op.programs(params))))
        for op, _, _, params in program.equations
    )


def _work(program: Program, overhead: int) -> int:
    """Of one run op by op, where an op costs `overhead` besides its elements, and `_OP` in a loop."""
    total = 0
    for op, inputs, outputs, params in program.equations:
        sizes = [atom.spec.size for atom in inputs + outputs]
        total += overhead + max(sizes)
        if op is contract_op:
            total += math.isqrt(math.prod(sizes)) // _FLOPS
        elif op.core_ranks and op.core_ranks[0]:
            shape, rank = inputs[0].spec.shape, op.core_ranks[0]
            total += _OP * math.prod(shape[:-rank]) + max(sizes) * min(shape[-rank:]) * (rank > 1) // _FLOPS
        if isinstance(op, HigherOrderPrimitive):
            turns = op.runs(params) or _TURNS
            total += turns * sum(_work(body, _OP if turns > 1 else overhead) for body in op.programs(params))
    return total


class Tiered(Executable):
    """Runs a scheduled program op by op, until that has cost a good part of what compiling would."""

    def __init__(self, program: Program, at_once: bool = False, hot: int = _HOT) -> None:
        self._program, self._owed, self._work = program, hot, _work(program, _OP)
        self._native: Step | None = None
        if at_once or (self._work >= hot and _work(program, 0) >= hot):
            self.optimize()

    @cached_property
    def _compiled(self) -> Compiled:
        with no_fork, uncollected(self._program):
            from pullback.cpu.compiled import Compiled  # most programs never load the code generator

            return Compiled(self._program)

    @cached_property
    def _interpreted(self) -> Step:
        with uncollected(self._program):
            return Interpreter(self._program).fastest()

    def optimize(self) -> None:
        self._native = self._compiled.fastest
        vars(self).pop("_interpreted", None)

    def run(self, *inputs: Array) -> Sequence[Array]:
        if self._native:
            return self._native(*inputs)
        if self._owed <= 0:
            self.optimize()
            return self.run(*inputs)
        self._owed -= self._work
        return self._interpreted(*inputs)

    def explain(self) -> str:
        return self._compiled.explain()

    def profile(self, *inputs: Array) -> list[tuple[str, float]]:
        return self._compiled.profile(*inputs)


def executable(program: Program, at_once: bool = False) -> Executable:
    """What runs a whole program."""
    mode = compile_mode()
    if mode == "auto":
        mode = "never" if _interpreting.get() else "always" if _must_repeat(program) else mode
    with uncollected(program):
        program = schedule(program, TARGET, fusing=False)
    return Interpreter(program) if mode == "never" else Tiered(program, at_once or mode == "always")


def eager_step(program: Program) -> Step:
    """What runs one eager op. One that is many NumPy calls, and fuses, may be compiled."""
    replays, planning = program.equations[0].op is replay, contextvars.copy_context()
    planning.run(_interpreting.set, repeats := _must_repeat(program))
    program = schedule(program, TARGET, fusing=False)
    ops = [equation.op for equation in program.equations]
    fuses = any(isinstance(op, Elementwise) for op in ops) and all(map(_is_plain, ops))
    if fuses and (replays or len(ops) > 1) and not repeats and compile_mode() == "auto":
        return Tiered(program, hot=_HOT_EAGER).run
    return planning.run(Interpreter, program).fastest()


def _is_plain(op: AnyOp) -> bool:
    """Whether its native code gives what NumPy does, but for rounding. A factorization's signs may differ."""
    return isinstance(op, Elementwise) or (op in core.ops and not op.multiple)
