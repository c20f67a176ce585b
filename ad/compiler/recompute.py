"""Finding the large values that several kernels may each compute again, in place of one storing them."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from pullback.compiler.assembly import ASSEMBLERS
from pullback.compiler.graph import weight
from pullback.compiler.target import Target
from pullback.core.dtypes import is_complex
from pullback.core.program import Atom, Equation, Program
from pullback.ops import reduce, scalar, views
from pullback.ops.elementwise import Elementwise
from pullback.ops.guard import guard_op

_MAX_SOURCES = 2  # with more, reading them all moves more than writing and reading the value does

# A power may fuse into an addition in one kernel and not in another, so two copies of it could round apart;
# copies of a product are rounded by themselves. Nor may the operands of a comparison have two copies: the
# maximum of `x` must equal one of `x`.
_POWERS = (scalar.square, scalar.pow)
_COMPARISONS = (scalar.equal, scalar.not_equal, scalar.less, scalar.less_equal)
_EXTREMES = (reduce.reduce_max, reduce.reduce_min)


class Recipe(NamedTuple):
    """A value as `nodes` of arithmetic on `sources`, which are large and in memory, and on small values."""

    sources: frozenset[Atom]
    nodes: int


def rounds_alike(equation: Equation) -> bool:
    """Whether two kernels that compute an elementwise op agree to the bit, and have no other effect."""
    real = not any(is_complex(x.spec.dtype) for x in (*equation.outputs, *equation.inputs))
    return real and isinstance(equation.op, Elementwise) and equation.op not in (guard_op, *_POWERS)


def recipes(program: Program, target: Target) -> dict[Atom, Recipe]:
    """The values that are cheap to compute again."""
    equations, limit = program.equations, target.max_recomputed_nodes
    if not limit or all(e.outputs[0].spec.size < target.small for e in equations):
        return {}
    extremes = {x for e in equations if e.op in _EXTREMES for x in e.inputs}
    exact = extremes | {x for e in equations if e.op in _COMPARISONS for x in e.inputs}
    for equation in reversed(equations):
        if (isinstance(equation.op, views.Generated) or equation.op in ASSEMBLERS) and equation.outputs[
            0
        ] in exact:
            exact.update(equation.inputs)
    # A value with several readers is likely stored anyway. One with a single reader would be for its sake.
    readers = Counter(x for e in equations for x in set(e.inputs))
    fusible = {
        y for op, _, (y, *_), _ in equations if isinstance(op, Elementwise) and readers[y] == 1
    } - extremes

    found: dict[Atom, Recipe] = {}
    for equation in equations:
        var = equation.outputs[0]
        if not rounds_alike(equation) or var in exact:
            continue
        large = [x for x in equation.inputs if 8 * x.spec.size > var.spec.size]
        if var.spec.size < target.small or any(x in fusible and x not in found for x in large):
            continue
        parts = [found.get(x, Recipe(frozenset([x]), 0)) for x in large]
        if var.spec.size < target.large and any(len(part.sources) > 1 for part in parts):
            parts = [Recipe(frozenset([x]), 0) for x in large]  # no stencil would repeat those
        sources = frozenset(x for part in parts for x in part.sources)
        nodes = (weight(equation, target.kind) or limit) + sum(part.nodes for part in parts)
        if nodes < limit and len(sources) <= _MAX_SOURCES:
            found[var] = Recipe(sources, nodes)
    return found
