"""The compiler's passes, in order."""

from __future__ import annotations

from pullback.compiler import rewrites  # noqa: F401  (importing it gives the ops their rewrites)
from pullback.compiler.gates import join_gates
from pullback.compiler.layout import choose_layouts
from pullback.compiler.simplify import simplify
from pullback.compiler.splicing import in_fusible_forms
from pullback.compiler.stacking import stack_twins
from pullback.compiler.target import Target
from pullback.core.program import Program


def schedule(
    program: Program, target: Target, scalars: frozenset[int] = frozenset(), *, fusing: bool = True
) -> Program:
    """An equal program of ops that the backend has plans for, and of reshapes."""
    program = stack_twins(simplify(program, target.kind), target)
    program = choose_layouts(join_gates(program, target), target)
    return into_kernels(program, target, scalars) if fusing else program


def into_kernels(program: Program, target: Target, scalars: frozenset[int] = frozenset()) -> Program:
    """The last passes. Most CPU programs never need them, so start-up does not load them."""
    from pullback.compiler.components import split_components
    from pullback.compiler.fuse import fuse
    from pullback.compiler.groups.agenda import group_steps
    from pullback.compiler.groups.copies import tabulate_copies
    from pullback.compiler.locality import for_the_cache
    from pullback.compiler.loops.whole import whole_loops
    from pullback.compiler.products import open_products

    program = open_products(whole_loops(program, target.kind, target.loops), target)
    program = split_components(in_fusible_forms(program, target), target)
    program = for_the_cache(fuse(tabulate_copies(program, target), target, scalars), target.cache)
    return program if scalars else group_steps(program, target)  # a group takes no operand by value
