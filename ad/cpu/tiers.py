"""When a program is compiled: at once if it is large, and otherwise when it has run often enough."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from pullback.compiler.schedule import schedule
from pullback.core.dtypes import Array
from pullback.core.engine import BackendKind, Executable
from pullback.core.program import Program
from pullback.cpu.interpreter import Interpreter
from pullback.errors import ArgumentError

if TYPE_CHECKING:
    from pullback.cpu.compiled import Compiled

# Work is counted in elements, each about a nanosecond of NumPy's time.
_OP = 2000
_HOT = 1 << 22
_TURNS = 32  # taken for a loop whose count is not known


def _work(program: Program, overhead: int) -> int:
    total = 0
    for _, inputs, outputs, params in program.equations:
        total += overhead + max(atom.spec.size for atom in inputs + outputs)
        for body in params.get("branches") or params.values():
            if isinstance(body, Program):
                turns = params.get("length", _TURNS if "test" in params else 1)
                total += turns * _work(body, _OP if turns > 1 else overhead)
    return total


class Tiered(Executable):
    """Runs op by op until that has cost a good part of what compiling would."""

    def __init__(self, program: Program, at_once: bool) -> None:
        self._program, self._spent, self._work = program, 0, _work(program, _OP)
        self._run: Callable[..., Sequence[Array]] = self._cold
        if at_once or _work(program, 0) >= _HOT:
            self.optimize()

    @functools.cached_property
    def _compiled(self) -> Compiled:
        from pullback.cpu.compiled import Compiled

        return Compiled(self._program)

    @functools.cached_property
    def _interpreter(self) -> Interpreter:
        return _interpreter(self._program)

    def optimize(self) -> None:
        self._run = self._compiled.fastest
        vars(self).pop("_interpreter", None)

    def _cold(self, *inputs: Array) -> Sequence[Array]:
        if self._spent >= _HOT:
            self.optimize()
            return self._run(*inputs)
        self._spent += self._work
        return self._interpreter.run(*inputs)

    def run(self, *inputs: Array) -> Sequence[Array]:
        return self._run(*inputs)

    def explain(self) -> str:
        return self._compiled.explain()

    def profile(self, *inputs: Array) -> list[tuple[str, float]]:
        return self._compiled.profile(*inputs)


def _interpreter(program: Program) -> Interpreter:
    return Interpreter(schedule(program, BackendKind.CPU, fusing=False))


def compile_mode() -> str:
    """The value of `PULLBACK_CPU_COMPILE`."""
    mode = os.environ.get("PULLBACK_CPU_COMPILE") or "auto"
    if mode not in ("auto", "always", "never"):
        raise ArgumentError(f"PULLBACK_CPU_COMPILE must be auto, always or never; got {mode!r}")
    return mode if os.name == "posix" else "never"  # the thread pool is written for POSIX


def executable(program: Program) -> Executable:
    """What runs `program`."""
    mode = compile_mode()
    return _interpreter(program) if mode == "never" else Tiered(program, mode == "always")
