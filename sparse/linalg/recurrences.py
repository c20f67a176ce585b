"""The Krylov methods for `A x = b`. Each is one pass from zero, for an operator and a `b` of about unit size.

`target` is the norm of the residual at which a pass may stop. `watch` is shown each iterate and that norm.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import gmres_cycle
from pullback.sparse.linalg.operators import Map
from pullback.sparse.linalg.vectors import eps, length, real_dot

Watch = Callable[[Tensor, Tensor], None]

# On a GPU the turn of a loop takes as long as a pass over a million entries, so steps share one. That costs
# compiling and a few idle steps: worth it for a large system, a short operator and no preconditioner.
_STEPS_A_TURN, _LARGE, _SHORT = 4, 1 << 14, 100


def unwatched(x: Tensor, size: Tensor) -> None:
    """The `watch` that wants nothing."""


class Pass(NamedTuple):
    x: Tensor
    steps: Tensor
    indefinite: Tensor  # whether what must be positive definite was seen not to be


class _Cg(NamedTuple):
    steps: Tensor
    x: Tensor
    residual: Tensor
    direction: Tensor
    weight: Tensor  # of the residual: its square in the preconditioner's norm
    plain: Tensor | None  # its square, where that differs: a carry that is held twice costs a copy
    curvature: Tensor  # along the last direction

    @property
    def square(self) -> Tensor:
        return self.weight if self.plain is None else self.plain


def cg(
    apply: Map, precondition: Map | None, b: Tensor, target: Tensor, max_steps: Tensor, watch: Watch
) -> Pass:
    """Conjugate gradients."""
    goal = target * target

    def preconditioned(residual: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        z = precondition(residual) if precondition else residual
        return z, real_dot(residual, z), real_dot(residual, residual) if precondition else None

    def step(s: _Cg) -> _Cg:
        image, live = apply(s.direction), goes_on(s)
        curvature = pb.where(live, real_dot(s.direction, image), s.curvature)
        alpha = pb.where(~live | (curvature <= 0), 0, s.weight / curvature)
        residual = s.residual - alpha * image
        z, weight, plain = preconditioned(residual)
        direction = z + pb.where(live, weight / s.weight, 0) * s.direction
        new = _Cg(s.steps + live, s.x + alpha * s.direction, residual, direction, weight, plain, curvature)
        watch(new.x, pb.sqrt(new.square))
        return new

    def turn(s: _Cg) -> _Cg:
        for _ in range(_STEPS_A_TURN):
            s = step(s)
        return s

    def goes_on(s: _Cg) -> Tensor:
        return (s.steps < max_steps) & (s.square > goal) & (s.curvature > 0) & (s.weight > 0)

    start = _Cg(pb.asarray(0), pb.zeros_like(b), b, *preconditioned(b), pb.ones_like(target))
    shares = watch is unwatched and not precondition and b.size >= _LARGE
    shares = shares and len(pb.make_program(apply, b).equations) <= _SHORT
    end = pb.while_loop(goes_on, turn if shares else step, start)
    return Pass(end.x, end.steps, (end.curvature <= 0) | ((end.weight <= 0) & (end.square > goal)))


class _Minres(NamedTuple):
    steps: Tensor
    x: Tensor
    older: Tensor  # the last two Lanczos vectors, not normalized
    newer: Tensor
    z: Tensor | None  # `newer`, preconditioned
    directions: tuple[Tensor, Tensor]
    betas: tuple[Tensor, Tensor]  # the norms of `older` and `newer`
    cosines: tuple[Tensor, Tensor]  # of the last two rotations
    sines: tuple[Tensor, Tensor]
    remainder: Tensor  # its magnitude is the residual's norm
    indefinite: Tensor


def minres(
    apply: Map, precondition: Map | None, b: Tensor, target: Tensor, max_steps: Tensor, watch: Watch
) -> Pass:
    """Lanczos, with Givens rotations that keep its tridiagonal matrix factored (Paige and Saunders, 1975)."""

    def measured(v: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        z = precondition(v) if precondition else None
        square = real_dot(v, v if z is None else z)
        return z, pb.sqrt(square), square < 0

    def step(s: _Minres) -> _Minres:
        (before, beta), (c0, c1), (s0, s1) = s.betas, s.cosines, s.sines
        v = (s.newer if s.z is None else s.z) * (1 / beta)
        w = apply(v) - (beta / before) * s.older
        alpha = real_dot(v, w)
        w = w - (alpha / beta) * s.newer
        z, after, indefinite = measured(w)
        # The new column of the tridiagonal matrix, under the last two rotations and then a new one.
        far, near, diagonal = s0 * beta, s1 * alpha + c0 * c1 * beta, c1 * alpha - c0 * s1 * beta
        pivot = pb.hypot(diagonal, after)
        inverse = pb.where(pivot == 0, 0, 1 / pivot)
        cosine, sine = diagonal * inverse, after * inverse
        direction = (v - far * s.directions[0] - near * s.directions[1]) * inverse
        watch(x := s.x + (cosine * s.remainder) * direction, abs(sine * s.remainder))
        return _Minres(
            s.steps + 1,
            x,
            s.newer,
            w,
            z,
            (s.directions[1], direction),
            (beta, after),
            (c1, cosine),
            (s1, sine),
            -sine * s.remainder,
            indefinite,
        )

    z, beta, indefinite = measured(b)
    zero, one, nil = pb.zeros_like(b), pb.ones_like(beta), pb.zeros_like(beta)
    goal = target * beta / length(b)  # in the preconditioner's norm
    start = _Minres(
        pb.asarray(0), zero, zero, b, z, (zero, zero), (one, beta), (one, one), (nil, nil), beta, indefinite
    )
    end = pb.while_loop(lambda s: (s.steps < max_steps) & (abs(s.remainder) > goal), step, start)
    return Pass(end.x, end.steps, end.indefinite)


class _Bicgstab(NamedTuple):
    steps: Tensor
    x: Tensor
    residual: Tensor
    direction: Tensor
    rho: Tensor  # the residual's overlap with `b`
    size: Tensor  # of the residual
    broken: Tensor


def bicgstab(
    apply: Map, precondition: Map | None, b: Tensor, target: Tensor, max_steps: Tensor, watch: Watch
) -> Pass:
    """Stabilized biconjugate gradients (van der Vorst, 1992). A breakdown ends the pass."""
    improved, tiny = precondition or (lambda v: v), eps(b) ** 2

    def dot(u: Tensor, v: Tensor) -> Tensor:
        return pb.sum(u.conj() * v)

    def step(s: _Bicgstab) -> _Bicgstab:
        y = improved(s.direction)
        v = apply(y)
        overlap = dot(b, v)
        stuck = abs(overlap) <= tiny * abs(s.rho)
        alpha = pb.where(stuck, 0, s.rho / overlap)
        half = s.residual - alpha * v
        z = improved(half)
        t = apply(z)
        square = real_dot(t, t)
        omega = pb.where(square == 0, 0, dot(t, half) / square)
        residual = half - omega * t
        rho, size = dot(b, residual), length(residual)
        direction = residual + (rho / s.rho) * (alpha / omega) * (s.direction - omega * v)
        broken = stuck | (abs(omega) <= tiny) | (abs(rho) <= tiny * size)
        watch(x := s.x + alpha * y + omega * z, size)
        return _Bicgstab(s.steps + 1, x, residual, direction, rho, size, broken)

    def goes_on(s: _Bicgstab) -> Tensor:
        return (s.steps < max_steps) & (s.size > target) & (s.size < math.inf) & ~s.broken

    start = _Bicgstab(pb.asarray(0), pb.zeros_like(b), b, b, dot(b, b), length(b), pb.asarray(False))
    end = pb.while_loop(goes_on, step, start)
    return Pass(end.x, end.steps, pb.asarray(False))


def gmres(
    apply: Map,
    precondition: Map | None,
    b: Tensor,
    target: Tensor,
    max_steps: Tensor,
    watch: Watch,
    *,
    restart: int,
) -> Pass:
    """One cycle of GMRES, preconditioned from the right."""

    def flat(f: Map) -> Map:
        return lambda v: f(v.reshape(b.shape)).reshape(-1)

    def shown(x: Tensor, size: Tensor) -> None:
        watch(x.reshape(b.shape), size)

    improved = flat(precondition or (lambda v: v))
    x, steps = gmres_cycle(flat(apply), b.reshape(-1), target, restart, max_steps, improved, shown)
    return Pass(x.reshape(b.shape), steps, pb.asarray(False))
