"""The pseudoinverse, least squares and null spaces, with derivatives that are exact at constant rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import Spec, fusing, operand
from pullback.linalg.algebra import column, eps, identity, indices, largest, power_of_two_near, row
from pullback.linalg.arguments import ArrayLike, general, inexact, matrices
from pullback.linalg.complement import Options
from pullback.linalg.cuts import widest
from pullback.linalg.declarations import Tangents, public, rule_op
from pullback.linalg.leading import Spectrum
from pullback.linalg.replays import replayed
from pullback.linalg.singular import singular_spectrum, singular_values
from pullback.linalg.solvers import broadcast_solve
from pullback.linalg.subspaces import best_approximation
from pullback.linalg.ties import masked_reciprocal
from pullback.linalg.truncation import kept_span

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
    """For p = pinv(a), differentiate p = p a p, and the Hermitian projectors a p and p a at constant rank:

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


class _Pseudoinverse(NamedTuple):
    """Of `unit` times the first of `operands`. That one is about 1, since its rule squares the inverse."""

    operands: list[Tensor]
    unit: Tensor
    kept: Tensor  # which singular values count

    @classmethod
    def of(cls, name: str, a: Tensor, factors: Sequence[Tensor], rtol: ArrayLike) -> _Pseudoinverse:
        """From the SVD of `a`."""
        u, s, vh = (x.detach() for x in factors)
        kept, unit = _significant(a, s, rtol), power_of_two_near(largest(s))
        if kept.shape != s.shape:
            raise pb.ShapeError(f"{name}: the tolerance must be a number, or one per matrix of {a.spec}")
        a, s = a / column(unit), s / unit
        if rtol is not None:  # what is dropped may be more than rounding, and then its coupling counts
            spectrum = Spectrum(s, pb.ones(s.shape[:-1], pb.bool), (u, vh.mH))
            a = best_approximation(a, spectrum, kept, s.shape[-1], Options(name, None))
        return cls([a, u, masked_reciprocal(s, ~kept), vh], column(unit), kept)

    def times(self, b: Tensor) -> Tensor:
        return _apply(*self.operands, b / self.unit)


def _one_of(name: str, **options: ArrayLike) -> ArrayLike:
    given = [value for value in options.values() if value is not None]
    if len(given) > 1:
        raise pb.ArgumentError(f"{name}: give at most one of {' and '.join(options)}")
    return given[0] if given else None


@fusing()
@public
def pinv(a: ArrayLike, rcond: ArrayLike = None, hermitian: bool = False, *, rtol: ArrayLike = None) -> Tensor:
    """The pseudoinverse. Singular values up to `rtol` (or `rcond`) times the largest count as zero.

    By default that is `max(m, n)` rounding errors.
    """
    a = general("pinv", a, hermitian)
    tolerance = _one_of("pinv", rcond=rcond, rtol=rtol)
    inverse = _Pseudoinverse.of("pinv", a, singular_spectrum("pinv", a.detach()), tolerance)
    m, n = a.shape[-2:]
    if m <= n:
        return inverse.times(identity(a, m))
    return _apply_adjoint(*inverse.operands, identity(a, n) / inverse.unit).mH


@public
def lstsq(a: ArrayLike, b: ArrayLike, rcond: float | None = None) -> LstsqResult:
    """The shortest `x` that minimizes `|a @ x - b|`, its squared residuals, and the rank and spectrum of `a`.

    The residuals are empty unless `a` is tall. `rcond` is as in `pinv`, and `b` as in `solve`.
    """
    a, b = inexact("lstsq", a, b)
    return LstsqResult(*_least_squares(matrices("lstsq", a), b, rcond))


@fusing()
def _least_squares(a: Tensor, b: Tensor, rcond: float | None) -> tuple[Tensor, ...]:
    factors = singular_spectrum("lstsq", a, watched=False)  # no vector is returned
    tolerance = eps(a) if isinstance(rcond, int | float) and rcond < 0 else rcond
    inverse = _Pseudoinverse.of("lstsq", a, factors, tolerance)
    x = broadcast_solve("lstsq", a, b, inverse.times)
    miss = column(b) - a @ column(x) if b.ndim == 1 else b - a @ x
    residuals = pb.sum((miss * miss.conj()).real, axis=-2)
    residuals = residuals if a.shape[-2] > a.shape[-1] else residuals[..., :0]
    return x, residuals, pb.sum(inverse.kept, axis=-1), factors[1]


@replayed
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


@public
def null_space(A: ArrayLike, rcond: ArrayLike = None) -> Tensor:
    """Orthonormal columns that span the null space. `rcond` is as in `pinv`.

    Derivatives are those of the span, at constant rank. Under `jit` and `vmap`, and within a batch, zero
    columns pad the result on the right to a common width.
    """
    name = "null_space"
    a = matrices(name, A)
    n, k = a.shape[-1], min(a.shape[-2:])
    u, s, vh = singular_spectrum(name, a.detach(), "complete" if k < n else "reduced")
    kept = _significant(a, s, rcond)
    spectrum = Spectrum(s, pb.ones(s.shape[:-1], pb.bool), (u, vh.mH[..., :k]))
    _, v = kept_span(a, spectrum, kept, k, Options(name, None))
    count = n - pb.sum(kept, axis=-1)
    width = widest(count, n)
    fixed = pb.where(row(indices(a, width) < column(count)), pb.flip(vh.mH, axis=-1)[..., :width], 0)
    # The projection follows the span as it moves. Newton's step keeps that orthonormal up to third order.
    moved = fixed - v @ (v.mH @ fixed)
    return 1.5 * moved - 0.5 * moved @ (moved.mH @ moved)
