"""`cg`, `minres`, `gmres` and `bicgstab`, with the derivatives of the exact solution."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import INEXACT, as_size, following
from pullback.sparse.linalg import refinement
from pullback.sparse.linalg.operators import Map, adjoint_of, is_function, on_space, square_operator
from pullback.sparse.linalg.recurrences import unwatched
from pullback.sparse.linalg.refinement import Method, Solution
from pullback.sparse.linalg.vectors import norm
from pullback.sparse.ops import family

_LOOSEST = 1e-5  # the default rtol. A derivative's solve is never looser


def _conjugated(f: Map) -> Map:
    return lambda x: f(x.conj()).conj()


class _Options(NamedTuple):
    x0: Any
    rtol: Any
    atol: Any
    maxiter: int | None
    M: Any
    callback: Callable[[Any], object] | None
    shift: Any = None
    restart: int | None = None  # of GMRES, for which `maxiter` counts restarts
    reports_residual: bool = False  # whether the callback gets that, and not the iterate

    def check(self, name: str) -> None:
        for label, tolerance in (("rtol", self.rtol), ("atol", self.atol)):
            if not isinstance(tolerance, Tensor) and not (
                isinstance(tolerance, Real) and float(tolerance) >= 0
            ):
                raise pb.ArgumentError(f"{name}: {label} must be a number, at least 0; got {tolerance!r}")
        for label, count in (("maxiter", self.maxiter), ("restart", self.restart)):
            if count is not None and as_size(f"{name}: {label}", count) < 1:
                raise pb.ArgumentError(f"{name}: {label} must be at least 1; got {count}")

    def suit_derivatives(self) -> bool:
        """A start and `atol` are in the units of `b`, and a callback is for the value alone."""
        if any(isinstance(tolerance, Tensor) for tolerance in (self.rtol, self.atol)):
            return False
        return bool(self.x0 is None and self.callback is None and self.atol == 0 and self.rtol <= _LOOSEST)


def _solve(method: Method, A: Any, b: Any, options: _Options) -> tuple[Any, Tensor]:
    options.check(method.name)
    x0, rtol, atol, maxiter, M, callback, shift, restart, reports_residual = options
    with following(pb.tree.leaves((A, b, x0, M))):
        if not is_function(A):
            b, x0 = (x if x is None or pb.shape(x)[1:] != (1,) else pb.ravel(x) for x in (b, x0))
        operator, space = square_operator(method.name, A, b, "b")
        right, guess = space.pack(b), None if x0 is None else pb.stop_gradient(space.pack(x0))
        max_steps, precondition = maxiter or 10 * right.size, None if M is None else on_space(M, space)
        if restart:
            directions = max(min(restart, right.size), 1)
            method, max_steps = refinement.restarted_gmres(directions), directions * max_steps

        def apply(x: Tensor) -> Tensor:
            return operator(x) if shift is None else operator(x) - shift * x

        def forward(tolerance: Tensor | float, f: Map, y: Tensor, **more: Any) -> Solution:
            return refinement.solve(method, f, y, tolerance, max_steps, precondition=precondition, **more)

        def transposed(tolerance: Tensor | float, f: Map, y: Tensor) -> Solution:
            # The transpose of a Hermitian operator is its conjugate, which is often cheaper to apply.
            adjoint = (
                precondition if method.hermitian or not precondition else adjoint_of(precondition, y.spec)
            )
            return refinement.solve(
                method,
                f,
                y,
                tolerance,
                max_steps,
                precondition=adjoint and _conjugated(adjoint),
                stand_in=_conjugated(apply) if method.hermitian else None,
                name=f"the derivative of {method.name}",
            )

        def linear(tolerance: Tensor | float, f: Map, y: Tensor) -> Solution:
            solvers = (lambda g, z: forward(tolerance, g, z)), (lambda g, z: transposed(tolerance, g, z))
            return pb.custom_linear_solve(f, y, *solvers, has_aux=True)  # type: ignore[no-any-return]

        def watch(x: Tensor, residual: Tensor) -> None:
            assert callback
            pb.debug.callback(callback, residual if reports_residual else space.unpack(x))

        if options.suit_derivatives():
            x, info = linear(rtol, apply, right)
            return space.unpack(x), info
        fixed = pb.stop_gradient(right)
        tight = pb.fmin(pb.fmax(rtol, atol / norm(fixed)), _LOOSEST)
        x, info = pb.custom_root(
            lambda x: apply(x) - right,
            space.zeros(),
            lambda *_: forward(
                rtol,
                lambda v: pb.stop_gradient(apply(v)),
                fixed,
                atol=atol,
                x0=guess,
                watch=watch if callback else unwatched,
            ),
            lambda g, y: linear(tight, g, y)[0],
            has_aux=True,
        )
        return space.unpack(x), info


@family.composite(INEXACT)
def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callable[[Any], object] | None = None,
) -> tuple[Any, Tensor]:
    """Solve `A @ x == b` by conjugate gradients, for a Hermitian, positive definite `A`. Gives `(x, info)`.

    `A`, and the preconditioner `M` that approximates its inverse, are each a tensor, a sparse array, a
    `LinearOperator`, or a linear function of a pytree like `b`. It stops when the norm of the residual is
    `max(rtol * norm(b), atol)`, or is only rounding. Otherwise it raises `ConvergenceError`, so `info` is 0
    except under `on_error("nan")`. Derivatives, in `b` and whatever `A` holds, cost one more solve each.
    `callback(x)` gets each iterate on the host, which makes every step wait for that.
    """
    return _solve(refinement.CG, A, b, _Options(x0, rtol, atol, maxiter, M, callback))


@family.composite(INEXACT)
def minres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    shift: Any = 0.0,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callable[[Any], object] | None = None,
) -> tuple[Any, Tensor]:
    """As `cg`, for `(A - shift) @ x == b`, where the Hermitian `A` may be indefinite. `M` may not."""
    shift = None if isinstance(shift, int | float) and shift == 0 else shift
    return _solve(refinement.MINRES, A, b, _Options(x0, rtol, atol, maxiter, M, callback, shift))


@family.composite(INEXACT)
def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    restart: int | None = None,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callable[[Any], object] | None = None,
    callback_type: str | None = None,
) -> tuple[Any, Tensor]:
    """As `cg`, for any `A`. It keeps `restart` directions, by default 20, and `maxiter` counts restarts.

    After each step `callback` gets the relative residual, or the iterate if `callback_type` is "x".
    """
    if callback_type not in (None, "x", "pr_norm", "legacy"):
        raise pb.ArgumentError(
            f"gmres: callback_type must be 'x', 'pr_norm' or 'legacy'; got {callback_type!r}"
        )
    restart = 20 if restart is None else restart
    options = _Options(x0, rtol, atol, maxiter, M, callback, None, restart, callback_type != "x")
    return _solve(refinement.restarted_gmres(restart), A, b, options)


@family.composite(INEXACT)
def bicgstab(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callable[[Any], object] | None = None,
) -> tuple[Any, Tensor]:
    """As `cg`, for any `A`. It needs less memory than `gmres`, but may break down."""
    return _solve(refinement.BICGSTAB, A, b, _Options(x0, rtol, atol, maxiter, M, callback))
