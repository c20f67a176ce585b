"""The ops that the compiler makes of several contractions. Run op by op, they are those contractions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pullback.compiler.simplify import simplify
from pullback.core.engine import BackendKind
from pullback.core.primitive import AnyOp
from pullback.core.spec import Spec
from pullback.cpu.interpreter import Interpreter
from pullback.ops.higher_order import closed_program


def by_contractions(op: AnyOp, *operands: Spec, **params: Any) -> Callable[..., Any]:
    rule = op.require(op.decomposition, "decomposition")
    program = closed_program(lambda *xs: op.unpack(rule(*xs, **params)), operands)
    run = Interpreter(simplify(program, BackendKind.CPU)).fastest()
    return lambda *arrays: op.pack(run(*arrays))
