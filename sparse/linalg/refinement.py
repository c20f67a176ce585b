"""What makes a pass of a Krylov method a solver: units, the true residual, restarts and errors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import guard_iteration
from pullback.sparse.linalg import recurrences
from pullback.sparse.linalg.operators import Map
from pullback.sparse.linalg.vectors import eps, length, noise, unit_of

_ROUNDINGS = 4  # of the terms of a product, below which no residual can be brought
_MEANINGLESS = 0.05  # a relative residual above which rounding is no excuse: the operator is singular
_COARSE = 1 / 3  # the power of the precision, above which that excuse comes with a warning


class Method(NamedTuple):
    name: str
    run: Callable[[Map, Map | None, Tensor, Tensor, Tensor, recurrences.Watch], recurrences.Pass]
    hermitian: bool
    progress: float  # the factor by which a pass must shrink the residual, for another to be worth making
    stalled: str  # what to tell the user otherwise
    indefinite: str = ""


CG = Method(
    "cg",
    recurrences.cg,
    True,
    0.9,
    "A must be linear, Hermitian and regular, or else use gmres",
    "A or M is not positive definite; use minres",
)
MINRES = Method(
    "minres",
    recurrences.minres,
    True,
    0.9,
    "A must be linear, Hermitian and regular, or else use gmres",
    "M is not positive definite",
)
BICGSTAB = Method(
    "bicgstab", recurrences.bicgstab, False, 0.99, "the method broke down, or A is singular; use gmres"
)


def restarted_gmres(restart: int) -> Method:
    run = functools.partial(recurrences.gmres, restart=restart)
    return Method(
        "gmres", run, False, 1 - 1e-6, "A may be singular; or raise restart, or pass a preconditioner M"
    )


class _State(NamedTuple):
    steps: Tensor
    x: Tensor
    residual: Tensor
    size: Tensor  # of the residual
    solved: Tensor
    stalled: Tensor
    indefinite: Tensor


class Solution(NamedTuple):
    x: Tensor
    info: Tensor  # 0, or the number of steps after which it failed


def solve(
    method: Method,
    apply: Map,
    b: Tensor,
    rtol: Tensor | float,
    max_steps: int,
    *,
    atol: Tensor | float = 0.0,
    x0: Tensor | None = None,
    precondition: Map | None = None,
    stand_in: Map | None = None,
    watch: recurrences.Watch = recurrences.unwatched,
    name: str = "",
    advice: str = "raise maxiter or rtol, or pass a preconditioner M",
) -> Solution:
    """Repeat passes until the true residual is `max(rtol * norm(b), atol)`, or is only rounding.

    The passes use `stand_in`, if it is given: an operator that is cheaper, and expected to be equal. `watch`
    is shown each iterate and its relative residual.
    """
    unit = unit_of(b)
    b = b / unit
    size = length(b)
    target = pb.maximum(rtol * size, atol / unit).astype(size.dtype)
    inner, probe, improve = stand_in or apply, b, None
    if precondition:
        gain = 1 / unit_of(first := precondition(b))
        probe, improve = first * gain, lambda v: precondition(v) * gain
    scale = 1 / unit_of(inner(probe))

    def refine(s: _State) -> _State:
        part = unit_of(s.residual)
        goal = pb.maximum(target, eps(b) * s.size) * pb.where(s.steps > 0, 0.5, 1).astype(size.dtype)

        def shown(step: Tensor, left: Tensor) -> None:
            watch((s.x + step * (scale * part)) * unit, left * part / size)

        seen = watch if watch is recurrences.unwatched else shown
        found = method.run(
            lambda v: inner(v) * scale, improve, s.residual / part, goal / part, max_steps - s.steps, seen
        )
        x = s.x + found.x * (scale * part)
        residual = b - apply(x)
        left = length(residual)
        stalled = ~(left < method.progress * s.size)

        def is_rounding() -> Tensor:
            floor = _ROUNDINGS * eps(b) * length(apply(pb.where(noise(b, 0).real > 0, x, -x)))
            return left <= pb.minimum(pb.maximum(floor, eps(b) * size), _MEANINGLESS * size)

        solved = pb.cond(left <= target, lambda: pb.asarray(True), is_rounding)
        return _State(
            s.steps + pb.maximum(found.steps, 1), x, residual, left, solved, stalled, found.indefinite
        )

    x = pb.zeros_like(b) if x0 is None else pb.where(size == 0, 0, x0 / unit)
    residual, no = b if x0 is None else b - apply(x), pb.asarray(False)
    left = length(residual)
    start = _State(pb.asarray(0), x, residual, left, (left <= target) & (left < math.inf), no, no)
    end = pb.while_loop(
        lambda s: ~(s.solved | s.stalled | s.indefinite) & (s.steps < max_steps), refine, start
    )

    name, failed = name or method.name, ~end.solved
    where = "after {steps} steps, with a relative residual of {residual}"
    faults = [
        (failed & end.indefinite, f"{name} stopped {where}: {method.indefinite}"),
        (~(end.size < math.inf), f"{name} met NaN or infinity; check the operator, b and any preconditioner"),
        (failed & (end.steps < max_steps), f"{name} stalled {where}: {method.stalled}"),
        (failed, f"{name} did not converge {where}; {advice}"),
    ]
    x = guard_iteration(end.x * unit, faults, end.steps, end.size / size)
    coarse = ~failed & (end.size > pb.maximum(target, eps(b) ** _COARSE * size))
    message = f"{name} stopped {where}, all that rounding allows: the operator is singular or ill-conditioned"
    x = guard_iteration(x, [(coarse, message)], end.steps, end.size / size, RuntimeWarning)
    return Solution(x, pb.where(failed, pb.maximum(end.steps, 1), 0))
