"""`custom_root`: any solver of `f(x) = 0`, differentiated by the implicit function theorem.

With `A` and `B` the derivatives of `f` in `x` and in what it closes over, `A dx = -B dp`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pullback.arrays as xp
import pullback.tree as tree
from pullback.core.devices import following
from pullback.core.dtypes import is_inexact
from pullback.core.program import Program
from pullback.core.tensor import Tensor, Tracer
from pullback.errors import DTypeError
from pullback.ops.higher_order import Flat, StagedFunction, stage_function
from pullback.transforms import bodies, boundary
from pullback.transforms.curved_inputs import of_a_solver
from pullback.transforms.forward import jvp_flat
from pullback.transforms.linear import Pull, Tangents
from pullback.transforms.linearize import linearize_flat
from pullback.transforms.masks import cut
from pullback.transforms.overrides import Rules, custom

Tensors = Sequence[Tensor]


def with_derivatives(
    params: Tensors,
    xs: Tensors,
    push: Callable[[Tensors, Tensors, Tangents], Tangents],
    pull: Callable[[Tensors, Tensors, Sequence[bool], Tangents], Tangents] | None = None,
) -> Tensors:
    """The solution `xs`, with `push(params, xs, tangents)` as its derivative in `params`.

    `pull(params, xs, active, cotangents)` is the adjoint of that, and by default its transpose.
    """
    count = len(params)

    def same(*operands: Tensor) -> Tensors:
        return operands[count:]

    def jvp(operands: Tensors, tangents: Tangents) -> tuple[Tensors, Tangents]:
        ys = custom(*operands, fun=same, rules=rules)
        with following(ys):
            return ys, push(operands[:count], ys, tangents)

    def vjp(operands: Tensors, active: Sequence[bool]) -> tuple[Tensors, Pull]:
        ys = custom(*operands, fun=same, rules=rules)

        def pulled(cotangents: Tangents) -> Tangents:
            assert pull
            with following(ys):
                return pull(operands[:count], ys, active, cotangents)

        return ys, pulled

    rules = Rules(count, jvp, vjp if pull else None)
    return custom(*params, *xp.stop_gradient(list(xs)), fun=same, rules=rules)


def linearized(program: Program, params: Tensors, xs: Tensors) -> Flat:
    """The derivative of `program(*params, *xs)` in `xs`, as a linear function."""
    _, linear = linearize_flat(
        lambda ys, ts: jvp_flat(lambda *zs: program.evaluate(*params, *zs), ys, ts), xs, [True] * len(xs)
    )
    return lambda *ts: [*map(boundary.or_zeros, linear.push(ts), program.output_specs)]


def custom_root(
    f: Callable[[Any], Any],
    initial_guess: Any,
    solve: Callable[[Callable[[Any], Any], Any], Any],
    tangent_solve: Callable[[Callable[[Any], Any], Any], Any],
    has_aux: bool = False,
) -> Any:
    """`solve(f, initial_guess)`, with the derivatives of the exact root of `f`, to any order.

    They are in whatever `f` closes over. `f` maps a pytree to another like it. `solve` is never
    differentiated, and outside staging it may be any Python code. `tangent_solve(g, y)` returns the `x` for
    which `g(x) == y`, where `g` is `f` linearized at the root; for a scalar it is `y / g(1.0)`. With
    `has_aux`, `solve` returns `(x, aux)`, and so does this.
    """
    name = "custom_root"
    with following(tree.leaves(initial_guess)):
        (program, captured), (guess, structure, _) = bodies.stage_step(
            name, lambda x: (f(x), []), initial_guess
        )
    if not guess or not all(is_inexact(x.dtype) for x in guess):
        raise DTypeError(f"{name}: the guess must hold floating or complex tensors; convert it with astype")
    specs = [x.spec for x in guess]

    def leaves(what: str, vector: Any) -> list[Tensor]:
        return boundary.matching(f"{name}: {what}, like the guess,", structure, vector, specs)

    def on_trees(g: Flat) -> Callable[[Any], Any]:
        return lambda x: boundary.unflatten(structure, g(*leaves("the argument of f", x)))

    def tangent(*values: Tensor) -> list[Tensor]:
        xs, ys = cut(values, len(specs))
        g = on_trees(linearized(program, captured, xs))
        return leaves("what tangent_solve returns", tangent_solve(g, structure.unflatten(ys)))

    def push(params: Tensors, xs: Tensors, tangents: Tangents) -> Tangents:
        _, drift = jvp_flat(lambda *ps: residual.evaluate(*ps, *xs), params, tangents)
        if all(d is None for d in drift):
            return drift
        right = map(boundary.or_zeros, drift, specs)
        return [-t for t in inverse.evaluate(*params, *xs, *right)]

    with following([*guess, *captured]):
        fixed, start = xp.stop_gradient((captured, guess))
        found = solve(
            on_trees(lambda *xs: program.evaluate(*fixed, *xs)), boundary.unflatten(structure, start)
        )
        x, aux = boundary.split_aux(name, xp.stop_gradient(found), has_aux)
        xs: Tensors = leaves("the root", x)
        if any(isinstance(p, Tracer) for p in captured):
            (residual, inverse), params = bodies.sharing(
                StagedFunction(of_a_solver(program), captured), stage_function(tangent, specs * 2)
            )
            xs = with_derivatives(params, xs, push)
        result = boundary.unflatten(structure, xs)
    return (result, aux) if has_aux else result
