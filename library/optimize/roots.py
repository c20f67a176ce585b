"""`root`: Newton's method, kept from diverging, on the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import following, gmres_cycle, guard_iteration, is_inexact, ravel_real
from pullback.sparse.linalg import gmres

Map = Callable[[Tensor], Tensor]

_FIRST_RADIUS = 100  # times the size of the start
_DIRECTIONS = 100  # that GMRES keeps
_FORCING = 1e-4  # the factor by which GMRES is asked to shrink the residual
_ROUNDINGS = 100  # of the first residual, below which one that no longer shrinks may count as zero
_UNFIT = 100  # by which the weights of two equations may drift apart, before they are renewed


class RootResult(NamedTuple):
    """`x` and `fun` are pytrees like `x0`."""

    x: Any
    fun: Any
    success: Tensor  # false only under `on_error("nan")`
    status: Tensor
    nit: Tensor

    @property
    def message(self) -> str:
        return "The solution converged." if pb.all(self.success) else "The solver failed."


class _Proposal(NamedTuple):
    step: Tensor
    predicted: Tensor  # the residual's norm after it, if the function were linear
    newton: Tensor  # the full step, or infinity if that is unknown
    units: Tensor  # by which steps are multiplied to be measured


class _State(NamedTuple):
    steps: Tensor
    x: Tensor
    residual: Tensor
    units: Tensor
    radius: Tensor  # of the region in which the linear model is trusted
    converged: Tensor
    stalled: Tensor


def _norm(x: Tensor) -> Tensor:
    return pb.linalg.vector_norm(x)


def _eps(x: Tensor) -> float:
    return float(pb.finfo(x.dtype).eps)


def _finite(x: Tensor) -> Tensor:
    return pb.where(pb.isfinite(x), x, 0)


def _dogleg(f: Map, s: _State) -> _Proposal:
    """Powell's path: downhill to the least of the linear model, and on to Newton's step."""
    jacobian = _finite(pb.jacfwd(f)(s.x))
    units = pb.maximum(s.units, pb.linalg.vector_norm(jacobian, axis=0))
    scales = pb.where(units > 0, units, 1)
    jacobian, size = jacobian / scales, _norm(s.residual)
    residual, radius = s.residual / size, s.radius / size
    lu, pivots = pb.linalg.lu_factor(jacobian)
    lu = pb.where(pb.eye(len(lu), dtype=pb.bool) & (lu == 0), _eps(lu), lu)
    newton = -pb.linalg.lu_solve((lu, pivots), residual)
    downhill = -residual @ jacobian
    corner = _finite(downhill * (_norm(downhill) / _norm(jacobian @ downhill)) ** 2)
    leg = _finite((newton - corner) / _norm(newton - corner))
    along = corner @ leg
    far = corner + (pb.sqrt(along * along + radius * radius - corner @ corner) - along) * leg
    step = pb.where(
        _norm(newton) <= radius,
        newton,
        pb.where(_norm(corner) < radius, far, corner * (radius / _norm(corner))),
    )
    return _Proposal(
        step * size / scales, size * _norm(residual + jacobian @ step), newton * size / scales, units
    )


def _krylov(f: Map, s: _State) -> _Proposal:
    """Newton's step by GMRES, cut short at the radius."""
    apply, size = pb.linearize(f, s.x)[1], _norm(s.residual)
    directions = min(_DIRECTIONS, s.x.size)
    newton, _ = gmres_cycle(apply, -s.residual, _FORCING * size, directions, directions)
    image = apply(newton)
    fraction = pb.minimum(s.radius / _norm(newton * s.units), 1)
    trusted = _norm(s.residual + image) < size / 2
    return _Proposal(
        fraction * newton, _norm(s.residual + fraction * image), pb.where(trusted, newton, math.inf), s.units
    )


def _sizes(x: Tensor, x0: Tensor) -> Tensor:
    """What each unknown is measured against. One that tends to zero keeps a part of its start."""
    return pb.maximum(abs(x), _eps(x) ** 0.25 * pb.where(x0 == 0, 1, abs(x0)))


def _scaling(f: Map, x: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """A weight for each equation, and a unit for each unknown, from the Jacobian."""
    jacobian = _finite(pb.jacfwd(f)(x))
    terms = pb.linalg.vector_norm(jacobian * sizes, axis=1)
    weights = 1 / pb.where(terms > 0, terms, pb.where(f(x) == 0, 1, abs(f(x))))
    return weights, pb.linalg.vector_norm(weights[:, None] * jacobian, axis=0)


def _is_flat_zero(f: Map, x: Tensor, x0: Tensor) -> Tensor:
    """Whether a slight move changes each equation by more than is left of it, unlike at a mere minimum."""
    eps, start = _eps(x), pb.where(x0 == 0, 1, abs(x0))
    move = eps**0.25 * pb.maximum(abs(x), pb.minimum(start, 1)) + _ROUNDINGS * eps * start
    uneven = 1 + pb.sin(pb.arange(x.size, dtype=x.dtype)) / 2  # so that differences of unknowns move too
    return pb.all(abs(f(x)) <= abs(f(x + move * uneven) - f(x)))


class _Search(NamedTuple):
    f: Map
    dense: bool
    tol: float
    max_steps: int

    def descend(self, x0: Tensor, x: Tensor, steps: Tensor, weights: Tensor, units: Tensor) -> _State:
        """Step from `x`, with the equations in fixed `weights`."""
        eps = _eps(x)

        def weighted(x: Tensor) -> Tensor:
            return weights * self.f(x)

        def advance(s: _State) -> _State:
            step, predicted, newton, units = (_dogleg if self.dense else _krylov)(weighted, s)
            scales, size = pb.where(units > 0, units, 1), _norm(s.residual)
            reach, length = pb.maximum(_norm(scales * s.x), eps * _norm(scales * x0)), _norm(scales * step)
            close = _norm(scales * newton) <= self.tol * reach
            x = s.x + pb.where(close, newton, step)
            residual = weighted(x)
            gain = (size - _norm(residual)) / (size - predicted)
            taken = (_norm(residual) < size) | (close & (_norm(residual) < math.inf))
            wider = pb.where(gain > 0.5, pb.maximum(s.radius, 2 * length), s.radius)
            radius = pb.where(taken & (gain > 0.1), wider, length / 4)
            x, residual = pb.where(taken, x, s.x), pb.where(taken, residual, s.residual)
            stalled = ~(radius > eps * pb.maximum(reach, eps * size))
            return _State(s.steps + 1, x, residual, units, radius, close | (_norm(residual) == 0), stalled)

        residual = weighted(x)
        size, reach = _norm(residual), _norm(units * x)
        radius = _FIRST_RADIUS * pb.maximum(reach, size) if self.dense else pb.full_like(reach, math.inf)
        start = _State(steps, x, residual, units, radius, size == 0, ~(size < math.inf))
        end: _State = pb.while_loop(
            lambda s: ~(s.converged | s.stalled) & (s.steps < self.max_steps), advance, start
        )
        return end

    def solve(self, x0: Tensor) -> tuple[Tensor, _State]:
        """Weights from a far start hide some equations, so a dense search goes on until they fit its end."""
        f, steps, ones, no = self.f, pb.asarray(0), pb.ones_like(x0), pb.asarray(False)

        def descend(carry: tuple[_State, Tensor, Tensor, Tensor]) -> tuple[_State, Tensor, Tensor, Tensor]:
            last, weights, units, _ = carry
            end = self.descend(x0, last.x, last.steps, weights, units)
            fitting, units = _scaling(f, end.x, _sizes(end.x, x0))
            unfit = pb.max(fitting / weights) > _UNFIT * pb.min(fitting / weights)
            return end, fitting, units, unfit & (end.steps > last.steps)

        if self.dense:
            weights, units = _scaling(f, x0, pb.where(x0 == 0, 1, x0))
            start = _State(steps, x0, x0, units, _norm(x0), no, no)
            end = pb.while_loop(lambda carry: carry[-1], descend, (start, weights, units, ~no))[0]
        else:
            weights, end = ones, self.descend(x0, x0, steps, ones, ones)
        residual = f(end.x)
        small = _norm(weights * residual) <= _ROUNDINGS * _eps(x0) * _norm(weights * f(x0))
        negligible = small & _is_flat_zero(f, end.x, x0)
        return end.x, end._replace(residual=residual, converged=end.converged | negligible)


def root(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str = "hybr",
    jac: object = None,
    tol: float | None = None,
    callback: None = None,
    options: dict[str, Any] | None = None,
) -> RootResult:
    """The `x` near the real or complex pytree `x0` for which `fun(x, *args)` is zero.

    "hybr" and "lm" take dogleg steps with the dense Jacobian. "krylov" needs only its products, for large
    systems. It stops after a Newton step that is less than `tol` times `x`, by default the square root of the
    precision. `options` may hold `xtol`, which is `tol`, and `maxiter` or `maxfev`, by default 500. Failure
    raises `ConvergenceError`. Derivatives, in `args` and whatever `fun` closes over, are implicit. The
    Jacobian is derived, so `jac` only tells, if it is True, that `fun` returns one too.
    """
    settings, args = dict(options or {}), args if isinstance(args, tuple) else (args,)
    tol, max_steps = settings.pop("xtol", tol), settings.pop("maxiter", settings.pop("maxfev", 0)) or 500
    if (
        method.lower() not in ("hybr", "lm", "krylov")
        or settings
        or callback
        or not (tol is None or tol >= 0)
    ):
        raise pb.ArgumentError(
            "root takes method 'hybr', 'lm' or 'krylov', tol >= 0, the options xtol, maxiter and maxfev, "
            f"and no callback; got {method!r}, {tol}, {options} and {callback}"
        )
    dense = method.lower() != "krylov"
    with following(pb.tree.leaves((x0, args))):
        if type(x0) in (list, tuple) and all(isinstance(x, int | float | complex) for x in x0):
            x0 = pb.asarray(x0)
        x0 = pb.tree.map(
            lambda x: x if is_inexact(x.dtype) else x.astype(pb.float64), pb.tree.map(pb.asarray, x0)
        )
        start, unpack = ravel_real(x0)

        def value(x: Any) -> Any:
            result = fun(x, *args)[0] if jac is True else fun(x, *args)
            return pb.asarray(result) if isinstance(x0, Tensor) else result

        def f(x: Tensor) -> Tensor:
            residual = ravel_real(value(unpack(x)))[0]
            if residual.size != x.size or not x.size:
                raise pb.ShapeError(
                    f"root: fun must give an equation for each of {x.size} real unknowns; got "
                    f"{residual.size}. For complex equations start from a complex x0"
                )
            return residual.astype(x.dtype)

        def tangent_solve(g: Map, y: Tensor) -> Tensor:
            if dense:
                jacobian = pb.jacfwd(g)(pb.zeros_like(start))
                known = pb.where(pb.all(pb.isfinite(jacobian)), 1, math.nan).astype(y.dtype)
                return known * pb.linalg.solve(_finite(jacobian), y)
            return gmres(g, y, rtol=eps**0.75, restart=_DIRECTIONS)[0]  # type: ignore[no-any-return]

        eps = _eps(start)
        precision = math.sqrt(eps) if tol is None else max(tol, 4 * eps)
        x, end = pb.custom_root(
            f, start, lambda g, x: _Search(g, dense, precision, max_steps).solve(x), tangent_solve, True
        )
        size, failed, where = (
            _norm(end.residual),
            ~end.converged,
            "after {steps} steps, with a residual of {residual}",
        )
        faults = [
            (~(size < math.inf), "root: fun gave NaN or infinity; start from another x0"),
            (
                failed & end.stalled,
                f"root stalled {where}; there may be no root near, so start from another x0",
            ),
            (failed, f"root did not converge {where}; raise maxiter or tol, or start nearer"),
        ]
        found = unpack(guard_iteration(x, faults, end.steps, size))
        return RootResult(found, value(found), end.converged, pb.where(end.converged, 1, 0), end.steps)
