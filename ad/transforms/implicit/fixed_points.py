"""`fixed_point`, differentiated by the implicit function theorem.

If `x = f(p, x)`, then `(1 - A) dx = B dp`, where `A` and `B` are the derivatives of `f` in `x` and `p`. That
system and its adjoint go through `custom_linear_solve`, which gives every higher order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import pullback.arrays as xp
import pullback.tree as tree
from pullback.core.devices import following
from pullback.core.dtypes import float32, float64, is_inexact, real_of
from pullback.core.program import Program
from pullback.core.tensor import Tensor, Tracer
from pullback.errors import ArgumentError, DTypeError
from pullback.ops.higher_order import stage_function
from pullback.transforms import bodies, boundary
from pullback.transforms.branching import as_predicate
from pullback.transforms.curved_inputs import of_a_solver
from pullback.transforms.forward import jvp_flat
from pullback.transforms.implicit.iteration import Outcome, Tensors, gmres, iterate, iterate_until, largest
from pullback.transforms.implicit.linear_solves import custom_linear_solve
from pullback.transforms.implicit.outcomes import guard_iteration
from pullback.transforms.implicit.roots import linearized, with_derivatives
from pullback.transforms.linear import Tangents
from pullback.transforms.reverse import vjp_flat

_TOLERANCES = {float32: 1e-6, float64: 1e-12}
_DIVERGED = 100  # times the least change so far; a contraction's change may grow a little before it shrinks
_FAR = 1e-3  # a relative residual from which a point is no fixed point, by whatever test it was found


class _Options(NamedTuple):
    tol: float
    adjoint_tol: float
    max_iter: int
    solver: str


def _checked(
    xs: Tensors, end: Outcome, what: str, goal: str, nearly: Tensor, slow: str, wild: str
) -> Tensors:
    """Raises if the iteration failed, and warns if it `nearly` converged. `slow` and `wild` are advice."""
    failed, start = ~end.converged & ~nearly, f"fixed_point: {what} did not reach {goal}"
    faults = [
        (~(end.change < math.inf), f"it gave NaN or infinity after {{steps}} steps; {wild}"),
        (
            end.change > _DIVERGED * end.least,
            f"it diverges, with a residual of {{residual}} after {{steps}} steps; {wild}",
        ),
        (
            2 * end.progressed < end.steps,
            f"its residual does not shrink, and is {{residual}} after {{steps}} steps; {wild}",
        ),
        (failed, f"its residual is {{residual}} after {{steps}} steps; {slow}"),
    ]
    xs = guard_iteration(xs, [(failed & f, f"{start}: {text}") for f, text in faults], end.steps, end.change)
    loose = f"{start}: some entry still has a relative residual of {{residual}} after {{steps}} steps; {slow}"
    return guard_iteration(xs, [(~end.converged & nearly, loose)], end.steps, end.error, RuntimeWarning)


def _linear_solution(
    derivative: Callable[..., Tangents], b: Tangents, xs: Tensors, options: _Options
) -> Tangents:
    """The `u` for which `u = derivative(*u) + b`."""
    if all(term is None for term in b):
        return b

    def matvec(us: Tensors) -> Tensors:
        return [u if d is None else u - d for u, d in zip(us, derivative(*us))]

    def solve(apply: Callable[[Tensors], Tensors], right: Tensors) -> Tensors:
        def step(us: Tensors) -> Tensors:
            return [(u - image) + term for u, image, term in zip(us, apply(us), right)]

        slow, wild = "raise max_iter or adjoint_tol", "the fixed point is not isolated, so fix any gauge in f"
        if options.solver == "gmres":
            end = gmres(apply, right, options.adjoint_tol, options.max_iter)
        else:
            end = iterate(step, right, options.adjoint_tol, options.max_iter)
            slow, wild = f"{slow}, or pass solver='gmres'", "f does not contract here, so pass solver='gmres'"
        undefined = ~(largest(right) < math.inf)  # a NaN tangent is passed on, as by any op
        us = [xp.where(undefined, math.nan, u) for u in end.xs]
        nearly = (end.change <= max(options.tol, options.adjoint_tol) * end.size) & (end.size < math.inf)
        what, goal = f"the derivative's {options.solver}", f"adjoint_tol={options.adjoint_tol:g}"
        return _checked(us, end._replace(converged=end.converged | undefined), what, goal, nearly, slow, wild)

    full = [boundary.or_zeros(term, x.spec) for term, x in zip(b, xs)]
    return custom_linear_solve(matvec, full, solve, solve)  # type: ignore[no-any-return]


def _implicit(program: Program, params: Tensors, xs: Tensors, options: _Options, trusted: bool) -> Tensors:
    """`xs`, with the derivatives of a fixed point of `program`. Unless it is `trusted`, they check that."""

    def verified(results: Tangents, ys: Tensors, xs: Tensors) -> Tangents:
        if trusted:
            return results
        residual = largest(y - x for y, x in zip(ys, xs)) / largest(xs)
        message = (
            "fixed_point: the result differs from f of it by {residual} of its size, so its derivative may "
            "be wrong; if f changes the gauge, such as signs, undo that with align="
        )
        far = residual > max(_FAR, options.tol)
        return guard_iteration(results, [(far, message)], 0, residual, RuntimeWarning)

    def push(ps: Tensors, xs: Tensors, tangents: Tangents) -> Tangents:
        ys, b = jvp_flat(lambda *qs: program.evaluate(*qs, *xs), ps, tangents)
        return _linear_solution(linearized(program, ps, xs), verified(b, ys, xs), xs, options)

    def pull(ps: Tensors, xs: Tensors, active: Sequence[bool], cotangents: Tangents) -> Tangents:
        ys, recording = vjp_flat(program.evaluate, [*ps, *xs], [*active, *[True] * len(xs)])
        b = verified(cotangents, ys, xs)
        weights = _linear_solution(lambda *ws: recording.pull(ws)[len(ps) :], b, xs, options)
        return recording.pull(weights)[: len(ps)]

    return with_derivatives(params, xs, push, pull)


def fixed_point(
    f: Callable[[Any, Any], Any],
    params: Any,
    x0: Any,
    *,
    tol: float | None = None,
    max_iter: int = 1000,
    solver: Literal["iteration", "gmres"] = "iteration",
    adjoint_tol: float | None = None,
    converged: Callable[[Any, Any], Any] | None = None,
    align: Callable[[Any, Any], Any] | None = None,
    solve: Callable[[Callable[[Any, Any], Any], Any, Any], Any] | None = None,
) -> Any:
    """The pytree `x` for which `x == f(params, x)`, by iterating from `x0`. Raises `ConvergenceError`.

    It stops when the estimated error of each entry is `tol` times that entry, or is rounding. `tol` is 1e-12
    by default, or 1e-6 in single precision. `converged(old, new)` replaces that test, and
    `solve(f, params, x0)` the whole iteration. `align(new, old)` gives `new` in the gauge of `old`.

    Derivatives in `params`, and in what `f` closes over, are implicit and keep no iterates. `solver` solves
    their linear system to `adjoint_tol`, which a loose `tol` does not loosen; GMRES needs fewer steps.
    """
    name = "fixed_point"
    if (
        solver not in ("iteration", "gmres")
        or max_iter < 1
        or not all(t is None or t > 0 for t in (tol, adjoint_tol))
    ):
        raise ArgumentError(
            f"{name} needs solver 'iteration' or 'gmres', max_iter >= 1, tol > 0 and adjoint_tol > 0; got "
            f"{solver!r}, {max_iter}, {tol} and {adjoint_tol}"
        )
    with following(tree.leaves((params, x0))):
        given = tree.map(lambda leaf: boundary.as_tensor(name, leaf), params)
        (program, captured), (start, structure, _) = bodies.stage_step(name, lambda x: (f(given, x), []), x0)
    if not start or not all(is_inexact(x.dtype) for x in start):
        raise DTypeError(f"{name}: x0 must hold floating or complex tensors; convert it with astype")
    default = max(_TOLERANCES[real_of(x.dtype)] for x in start)
    options = _Options(tol or default, adjoint_tol or min(tol or default, default), max_iter, solver)
    specs = [x.spec for x in start]

    def leaves(what: str, x: Any) -> list[Tensor]:
        return boundary.matching(f"{name}: what {what} returns, like x0,", structure, x, specs)

    def aligned(new: Tensors, old: Tensors) -> Tensors:
        return leaves("align", align(structure.unflatten(new), structure.unflatten(old))) if align else new

    def step(xs: Tensors) -> Tensors:
        return xp.stop_gradient(aligned(program.evaluate(*fixed, *xs), xs))  # type: ignore[no-any-return]

    def agree(old: Tensors, new: Tensors) -> Tensor:
        assert converged
        answer = converged(structure.unflatten(old), structure.unflatten(new))
        return as_predicate(f"{name}: what converged returns", answer)

    def plain_map(p: Any, x: Any) -> Any:
        new = f(p, x)
        return xp.stop_gradient(align(new, x) if align else new)

    with following([*tree.leaves(params), *start, *captured]):
        fixed, start = xp.stop_gradient((captured, [x.weakened(False) for x in start]))
        if solve:
            found = solve(plain_map, xp.stop_gradient(given), boundary.unflatten(structure, start))
            xs = xp.stop_gradient(leaves("solve", found))
            ys = step(xs)
            residual = largest(y - x for y, x in zip(ys, xs))
            # A solution at zero has no size but that of the start.
            bound = max(_FAR, options.tol) * largest(xs) + max(default**0.5, options.tol) * largest(start)
            close = agree(xs, ys) if converged else residual <= bound
        else:
            end = (
                iterate_until(step, start, agree, max_iter)
                if converged
                else iterate(step, start, options.tol, max_iter)
            )
            xs = end.xs
        if any(isinstance(p, Tracer) for p in captured):
            if align:  # the gauge is that of the solution, which is held still: so the solution is isolated
                held, raw, own = xs, program, captured
                program, captured = stage_function(lambda *ys: aligned(raw.evaluate(*own, *ys), held), specs)
            xs = _implicit(of_a_solver(program), captured, xs, options, trusted=not converged)
        if solve:
            message = f"{name}: what solve returned is no fixed point: its residual is {{residual}}"
            return boundary.unflatten(structure, guard_iteration(xs, [(~close, message)], 0, residual))
        goal = "converged(old, new)" if converged else f"tol={options.tol:g}"
        nearly = (
            (end.change <= options.tol * xp.maximum(end.size, 1)) & (end.size < math.inf) & (not converged)
        )
        slow = "raise max_iter" + " or tol" * (not converged)
        wild = "damp f so that it contracts, start nearer, or undo changes of gauge with align="
        return boundary.unflatten(structure, _checked(xs, end, "the iteration", goal, nearly, slow, wild))
