"""The pseudoinverse and least squares, with derivatives that are exact at constant rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import Spec, operand
from pullback.linalg.algebra import column, eps, identity
from pullback.linalg.arguments import ArrayLike, general, inexact, matrices
from pullback.linalg.cuts import Cut
from pullback.linalg.declarations import Tangents, public, rule_op
from pullback.linalg.singular import singular_spectrum, singular_values
from pullback.linalg.solvers import broadcast_solve
from pullback.linalg.subspaces import best_approximation
from pullback.linalg.ties import masked_reciprocal

_apply = rule_op("pinv", 2, 2, 1, 2, 2)  # (a, u, 1 / s, vh, b): pinv(a) b


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _apply_adjoint(*operands: Tensor) -> Tensor:
    a, u, over, vh, b = operands
    return _apply(a.mH, vh.mH, over, u.mH, b)


@_apply.def_jvp
def _apply_jvp(tangents: Tangents, x: Tensor, *operands: Tensor) -> Tensor:
    """Golub and Pereyra's formula, for p = pinv(a).

    dp = -p da p + p p^H da^H (1 - a p) + (1 - p a) da^H p^H p
    """
    da, db, system, a, b = tangents[0], tangents[-1], operands[:-1], operands[0], operands[-1]
    if da is None:
        return _apply(*system, db)
    outside = da.mH @ _apply_adjoint(*system, x)
    drift = _apply_adjoint(*system, da.mH @ (b - a @ x)) - da @ x - a @ outside
    return pb.add(_apply(*system, drift if db is None else db + drift), outside)


@_apply.def_transpose(4)
def _apply_transpose(ct: Tensor, a: Tensor, u: Tensor, over: Tensor, vh: Tensor, b: Spec) -> Tensor:
    return _apply_adjoint(a, u, over, vh, ct)


_apply.def_decomposition(lambda a, u, over, vh, b: vh.mH @ (column(over) * (u.mH @ b)))


def _significant(a: Tensor, s: Tensor, rtol: ArrayLike) -> Tensor:
    """Which singular values `s` of `a` lie above `rtol`, a number or one per matrix, times the largest."""
    if rtol is None:
        rtol = max(a.shape[-2:]) * eps(a)
    return s > s[..., :1] * (rtol if isinstance(rtol, int | float) else column(operand(rtol)))


def _system(name: str, a: Tensor, factors: Sequence[Tensor], rtol: ArrayLike) -> tuple[list[Tensor], Tensor]:
    """The operands that stand for the pseudoinverse of `a`, from its SVD; and which singular values count."""
    u, s, vh = (x.detach() for x in factors)
    kept = _significant(a, s, rtol)
    if kept.shape != s.shape:
        raise pb.ShapeError(f"{name}: the tolerance must be a number, or one per matrix of {a.spec}")
    if rtol is not None:  # what is dropped may be more than rounding, and then its coupling counts
        a = best_approximation(name, a, u, s, vh, kept)
    return [a, u, masked_reciprocal(s, ~kept), vh], kept


def _one_of(name: str, **options: Any) -> Any:
    given = [value for value in options.values() if value is not None]
    if len(given) > 1:
        raise pb.ArgumentError(f"{name}: give at most one of {' and '.join(options)}")
    return given[0] if given else None


@public
def pinv(a: ArrayLike, rcond: ArrayLike = None, hermitian: bool = False, *, rtol: ArrayLike = None) -> Tensor:
    """The pseudoinverse. Singular values up to `rtol` (or `rcond`) times the largest count as zero.

    By default that is `max(m, n)` rounding errors.
    """
    a = general("pinv", a, hermitian)
    system, _ = _system(
        "pinv", a, singular_spectrum("pinv", a.detach()), _one_of("pinv", rcond=rcond, rtol=rtol)
    )
    m, n = a.shape[-2:]
    return _apply(*system, identity(a, m)) if m <= n else _apply_adjoint(*system, identity(a, n)).mH


@public
def lstsq(a: ArrayLike, b: ArrayLike, rcond: float | None = None) -> LstsqResult:
    """The shortest `x` that minimizes `|a @ x - b|`, its squared residuals, and the rank and spectrum of `a`.

    The residuals are empty unless `a` is tall. `rcond` is as in `pinv`, and `b` as in `solve`.
    """
    a, b = inexact("lstsq", a, b)
    a = matrices("lstsq", a)
    factors = singular_spectrum("lstsq", a, cut=Cut(0))  # no vector is returned, so no tie is watched
    system, kept = _system(
        "lstsq", a, factors, eps(a) if isinstance(rcond, int | float) and rcond < 0 else rcond
    )
    x = broadcast_solve("lstsq", a, b, lambda y: _apply(*system, y))
    miss = column(b) - a @ column(x) if b.ndim == 1 else b - a @ x
    residuals = pb.sum((miss * miss.conj()).real, axis=-2)
    residuals = residuals if a.shape[-2] > a.shape[-1] else residuals[..., :0]
    return LstsqResult(x, residuals, pb.sum(kept, axis=-1), factors[1])


@public
def matrix_rank(
    A: ArrayLike, tol: ArrayLike = None, hermitian: bool = False, *, rtol: ArrayLike = None
) -> Tensor:
    """The number of singular values above `tol`, or above `rtol` times the largest, as in `pinv`."""
    _one_of("matrix_rank", tol=tol, rtol=rtol)
    a = operand(A)
    if a.ndim < 2:
        return pb.any(a != 0).astype(pb.int64)
    a = general("matrix_rank", a, hermitian).detach()
    s = singular_values(a, name="matrix_rank")
    return pb.sum(_significant(a, s, rtol) if tol is None else s > column(operand(tol)), axis=-1)
