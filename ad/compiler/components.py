"""Taking a short last axis apart, as in `sum((x[:, None] - x) ** 2, -1)` for points in space.

Such an axis is too short for vectors or warps, and a kernel cannot reduce along both it and another. With
one value for each component, the sum along it is plain arithmetic, and the long axes are rows and columns.
Only values that broadcasting makes and reductions consume are taken apart, so none is ever put together.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from pullback.compiler.target import Target
from pullback.core.primitive import AnyOp
from pullback.core.program import Atom, Equation, Literal, Program, Var
from pullback.core.spec import Shape, Spec
from pullback.ops import assemble, scalar, views
from pullback.ops.elementwise import Elementwise
from pullback.ops.guard import guard_op
from pullback.ops.reduce import Reduction, reduce_sum


def _keeps_last_axis(equation: Equation) -> bool:
    op, inputs, outputs, params = equation
    if op is views.reshape:
        return inputs[0].spec.shape[-1:] == outputs[0].spec.shape[-1:]
    if op is views.transpose:
        return bool(params["axes"][-1] == inputs[0].spec.ndim - 1)
    if isinstance(op, Reduction):
        return inputs[0].spec.ndim - 1 not in params["axes"]
    return op is views.broadcast or (isinstance(op, Elementwise) and op is not guard_op)


def _sums_last_axis(equation: Equation) -> bool:
    return equation.op is reduce_sum and not _keeps_last_axis(equation)


def _chosen(program: Program, target: Target) -> set[Atom]:
    """The values to take apart: each cluster of them is summed along the short axis, and never stored."""

    def is_candidate(atom: Atom) -> bool:
        spec = atom.spec
        return spec.size >= target.small and 1 < spec.shape[-1] <= target.max_parts

    seeds = [e.inputs[0] for e in program.equations if _sums_last_axis(e) and is_candidate(e.inputs[0])]
    if not seeds:
        return set()
    stored: set[Atom] = {*program.inputs, *program.constants, *program.outputs}
    neighbours: dict[Atom, list[Atom]] = {}
    for equation in program.equations:
        if _keeps_last_axis(equation):
            linked = [atom for atom in (*equation.inputs, *equation.outputs) if is_candidate(atom)]
            for atom in linked:
                neighbours.setdefault(atom, []).extend(linked)
        else:
            stored.update(equation.outputs, () if _sums_last_axis(equation) else equation.inputs)

    chosen: set[Atom] = set()
    seen: set[Atom] = set()
    for seed in seeds:
        cluster, pending = [], [seed]
        while pending:
            if (atom := pending.pop()) not in seen:
                seen.add(atom)
                cluster.append(atom)
                pending += neighbours.get(atom, ())
        if stored.isdisjoint(cluster):
            chosen.update(cluster)
    return chosen


def _narrowed(shape: Shape) -> Shape:
    return (*shape[:-1], 1)


class _Splitter:
    """A component keeps the last axis, with length 1."""

    def __init__(self, chosen: set[Atom]) -> None:
        self.chosen = chosen
        self.equations: list[Equation] = []
        self.components: dict[Atom, list[Atom]] = {}

    def apply(self, op: AnyOp, inputs: Sequence[Atom], like: Spec, **params: object) -> Var:
        result = Var(like.with_shape(_narrowed(like.shape)))
        self.equations.append(Equation(op, tuple(inputs), (result,), params))
        return result

    def split(self, atom: Atom, count: int) -> list[Atom]:
        shape = atom.spec.shape
        if shape[-1:] != (count,):
            return [atom] * count
        if atom not in self.components:
            window = {"steps": (1,) * len(shape), "shape": _narrowed(shape)}
            starts = [(*[0] * (len(shape) - 1), i) for i in range(count)]
            self.components[atom] = [
                self.apply(views.slice_, [atom], atom.spec, starts=start, **window) for start in starts
            ]
        return self.components[atom]

    def visit(self, equation: Equation) -> None:
        op, inputs, outputs, params = equation
        if self.chosen.isdisjoint((*inputs, *outputs)):
            return self.equations.append(equation)
        (y,) = outputs
        if _sums_last_axis(equation):
            return self.add_up(inputs[0], y, params["axes"][:-1])
        count = y.spec.shape[-1]
        if op in (views.reshape, views.broadcast):
            params = {"shape": _narrowed(y.spec.shape)}
        operands = zip(*(self.split(x, count) for x in inputs))
        each = functools.cache(lambda xs: self.apply(op, xs, y.spec, **params))
        parts = self.components.setdefault(y, [each(xs) for xs in operands])
        if y not in self.chosen:
            self.equations.append(
                Equation(assemble.concatenate, tuple(parts), (y,), {"axis": y.spec.ndim - 1})
            )

    def add_up(self, x: Atom, y: Var, other_axes: Shape) -> None:
        zero = Literal(np.zeros((), x.spec.dtype), x.spec.with_shape(()))  # a sum of -0.0 is 0.0
        total: Atom = zero
        for part in self.components[x]:
            total = self.apply(scalar.add, [total, part], x.spec)
        if other_axes:
            params = {"axes": other_axes, "keepdims": True}
            total = self.apply(reduce_sum, [total], reduce_sum.infer([total.spec], params)[0], **params)
        self.equations.append(Equation(views.reshape, (total,), (y,), {"shape": y.spec.shape}))


def split_components(program: Program, target: Target) -> Program:
    """An equal program, in which short last axes are taken apart where that pays."""
    if not (chosen := _chosen(program, target)):
        return program
    splitter = _Splitter(chosen)
    for equation in program.equations:
        splitter.visit(equation)
    return Program(program.inputs, program.constants, splitter.equations, program.outputs).pruned()
