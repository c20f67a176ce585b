"""Tracing a program again, to decompose what a backend lacks and to drop repeated or needless work."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pullback.compiler.trim import trim_scans
from pullback.core.caching import exact_key
from pullback.core.eager import EAGER
from pullback.core.engine import BackendKind
from pullback.core.primitive import AnyOp, Params
from pullback.core.program import Atom, Equation, Literal, Program
from pullback.core.registry import registry
from pullback.core.staging import Staged, StagingTrace, is_literal
from pullback.core.state import setting
from pullback.core.tensor import Tensor
from pullback.errors import MissingRuleError, ShapeError
from pullback.ops import views
from pullback.ops.call import barrier
from pullback.ops.elementwise import Elementwise
from pullback.ops.guard import guard_op


class Simplifier(StagingTrace):
    """Records each op after its rewrites. With a backend, only ops that the backend runs are left."""

    def __init__(self, backend: BackendKind | None) -> None:
        super().__init__()
        self.backend = backend
        self._seen: dict[Hashable, Any] = {}
        self.sources: dict[int, tuple[AnyOp, Sequence[Tensor], Params]] = {}

    def process(self, op: AnyOp, operands: Sequence[Tensor], params: Params) -> Any:
        atoms = [self.atom(x) for x in operands]
        key = (op, exact_key(params), *[atom.key if isinstance(atom, Literal) else atom for atom in atoms])
        if key not in self._seen or op.has_effects(params):
            self._seen[key] = self._simplified(op, operands, params)
        return self._seen[key]

    def _simplified(self, op: AnyOp, operands: Sequence[Tensor], params: Params) -> Any:
        specs = self.infer(op, operands, params)
        if not any(spec.size for spec in specs) and not op.has_effects(params):
            return op.pack([Tensor(np.empty(spec.shape, spec.dtype), spec, None) for spec in specs])
        if isinstance(op, Elementwise) and op is not guard_op and all(map(is_literal, operands)):
            with setting("trace", EAGER):
                return op(*operands, **params)
        if isinstance(op, Elementwise) and any(made := [source(x, views.broadcast) for x in operands]):
            # Broadcasting last leaves less to compute, and shows rewrites which operands are constant.
            narrow = op(*(found[0][0] if found else x for x, found in zip(operands, made)), **params)
            return views.broadcasted(narrow, specs[0].shape)
        for rule in (*op.rewrites, None):
            result = rule(*operands, **params) if rule else self._lowered(op, operands, params)
            if result is not None:
                if (given := tuple(y.spec for y in op.unpack(result))) != specs:
                    raise ShapeError(
                        f"{op.name}: a decomposition or rewrite gave {given} in place of {specs}"
                    )
                return result
        result = super().process(op, operands, params)
        if not op.multiple:
            self.sources[id(result.variable)] = op, operands, params
        return result

    def _lowered(self, op: AnyOp, operands: Sequence[Tensor], params: Params) -> Any:
        if self.backend is None or op is barrier:
            return None
        cell = registry.cell(op, self.backend)
        result = cell.decomposition(*operands, **params) if cell.decomposition else NotImplemented
        if result is not NotImplemented:
            return op.pack(op.unpack(result))
        if cell.status != "native":
            given = ", ".join(str(x.spec) for x in operands)
            raise MissingRuleError(f"{op.name} has no implementation on {self.backend.value} for {given}")
        return None


def source(x: Tensor, op: AnyOp) -> tuple[Sequence[Tensor], Params] | None:
    """For a rewrite: the operands and parameters from which `op` made `x`, or None if it did not."""
    if isinstance(x, Staged) and isinstance(x._trace, Simplifier):
        found = x._trace.sources.get(id(x.variable))
        if found and found[0] is op:
            return found[1:]
    return None


def constant(x: Tensor) -> Any:
    """For a rewrite: the one value that fills `x`, or None if that is not known."""
    if made := source(x, views.broadcast):
        x = made[0][0]
    return x.data[()] if is_literal(x) else None


def simplify(program: Program, backend: BackendKind | None = None) -> Program:
    """An equal program with less work in it. It is for running, and may differentiate differently."""
    evaluate = partial(program.evaluate, apply=_as_it_is)
    with setting("engine", None):
        simplified, captured = Simplifier(backend).record(evaluate, program.input_specs)
    return trim_scans(_without_barriers(simplified.closed_over(captured)))


def _as_it_is(equation: Equation, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Form rules serve derivatives, and have had their turn when the program was traced."""
    return equation.op.unpack(equation.op.dispatch(*operands, **equation.params))


def _without_barriers(program: Program) -> Program:
    behind: dict[Atom, Atom] = {}
    equations = []
    for equation in program.equations:
        if behind:
            equation = equation._replace(inputs=tuple(behind.get(atom, atom) for atom in equation.inputs))
        if equation.op is barrier:
            behind[equation.outputs[0]] = equation.inputs[0]
        else:
            equations.append(equation)
    return Program(program.inputs, program.constants, equations, [behind.get(a, a) for a in program.outputs])
