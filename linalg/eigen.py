"""Eigenvalues and eigenvectors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import BackendKind, guard
from pullback.linalg import primitives
from pullback.linalg.algebra import column, diagonal_of, eps, hermitian, largest, offsets, row
from pullback.linalg.arguments import ArrayLike, as_lower, as_tolerance, inexact, matrices
from pullback.linalg.complement import Options
from pullback.linalg.cuts import Cut
from pullback.linalg.declarations import Tangents, multi_rule_op, public, rule_op
from pullback.linalg.definite import cholesky_of
from pullback.linalg.gauge import phases
from pullback.linalg.replays import direct, replayed, trying
from pullback.linalg.schur import eig_by_schur
from pullback.linalg.solvers import inverse, substitute
from pullback.linalg.spectra import Pairs, converged, define_values, paired
from pullback.linalg.ties import degenerate, gaps, masked_reciprocal, resolution, watch
from pullback.linalg.truncation import truncate
from pullback.linalg.turns import Scale, Watched, hermitian_turns

_eigh = multi_rule_op("eigh", 2)
_eig = multi_rule_op("eig", 2)
_eigvalsh = rule_op("eigvalsh", 2)
_eigvals = rule_op("eigvals", 2)


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class TruncatedEighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor
    discarded: Tensor
    rank: Tensor


@_eigh.def_jvp
def _eigh_jvp(
    tangents: Tangents, results: Sequence[Tensor], a: Tensor, *, name: str, broadening: float
) -> Tangents:
    w, v = results
    dw, turn = hermitian_turns(v.mH @ (hermitian(tangents[0]) @ v), w, Scale.of(w, broadening), Watched(True))
    return dw, v @ turn


def hermitian_spectrum(name: str, a: Tensor, broadening: float = 0.0) -> Sequence[Tensor]:
    """`eigh` of the lower triangle of `a`, for the function `name`."""
    return _eigh(a, name=name, broadening=as_tolerance(name, "broadening", broadening))


def _eigvalsh_with_vectors(a: Tensor, name: str) -> Pairs:
    w, v = hermitian_spectrum(name, a)
    return Pairs(w, v, v)


def _dual_basis(v: Tensor, w: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """The inverse of the unit eigenvectors `v`, and which pairs of `w` are tied.

    Rounding moves an eigenvalue in proportion to the length of its row of the inverse.
    """
    dual = inverse(v, None)
    condition = largest(dual)
    condition = pb.maximum(condition, condition.mT)
    slack = pb.where(condition < eps(w) ** -0.25, pb.maximum(condition, 1), eps(w) ** -0.25)
    tied = abs(gaps(w.detach())) <= slack * resolution(w) * column(largest(w))
    defective = pb.any(tied & (offsets(v) != 0) & ~(condition < eps(w) ** -0.5), axis=-1, keepdims=True)
    message = f"{name}: the matrix is defective, so its spectrum has no derivative; use expm or matrix_power"
    return guard(dual, defective, degenerate(message)), tied


@_eig.def_jvp
def _eig_jvp(
    tangents: Tangents, results: Sequence[Tensor], a: Tensor, *, name: str, broadening: float
) -> Tangents:
    """From a v = v w, inv(v) da v = dw + x w - w x, where x = inv(v) dv."""
    w, v = results
    dual, tied = _dual_basis(v, w, name)
    mixing, scale = dual @ (tangents[0] @ v), column(largest(w))
    rotation = mixing * masked_reciprocal(gaps(w), tied, broadening * scale if broadening else None)
    dw, rotation = watch(diagonal_of(mixing), rotation, mixing, tied & (offsets(a) != 0), scale, name="eig")
    dv = v @ rotation
    return dw, dv - v * row(paired(v, dv).real)  # the vectors keep their length


def _eig_or_schur(name: str, a: Tensor, vectors: bool) -> Sequence[Tensor]:
    """For CUDA: cuSOLVER's result, or that of our own iteration if it has failed, or has failed its check."""
    results = primitives.eig(a, vectors=vectors)
    if a.size:
        results = pb.cond(
            pb.any(results[-1] != 0), partial(eig_by_schur, a, vectors), partial(tuple, results)
        )
    return converged(name, *results)


def _eigvals_with_vectors(a: Tensor, name: str) -> Pairs:
    w, v = _eig(a, name=name, broadening=0.0)
    dual, _ = _dual_basis(v, w, name)
    return Pairs(w, dual.mH, v)


_eigh.def_decomposition(lambda a, *, name, broadening: converged(name, *primitives.eigh(a, vectors=True)))
_eig.def_decomposition(lambda a, *, name, broadening: converged(name, *primitives.eig(a, vectors=True)))
primitives.family.decompose(
    _eig, BackendKind.CUDA, lambda a, *, name, broadening: _eig_or_schur(name, a, True)
)
primitives.family.decompose(_eigvals, BackendKind.CUDA, lambda a, *, name: _eig_or_schur(name, a, False)[0])
define_values(
    _eigvalsh,
    lambda a, *, name: converged(name, *primitives.eigh(a, vectors=False))[0],
    _eigvalsh_with_vectors,
    triangle=True,
)
define_values(
    _eigvals, lambda a, *, name: converged(name, *primitives.eig(a, vectors=False))[0], _eigvals_with_vectors
)


def _standard_form(name: str, a: ArrayLike, b: ArrayLike, UPLO: str) -> tuple[Tensor, Tensor | None]:
    """With b = l l^H, the matrix inv(l) a inv(l)^H, whose eigenvectors are l^H times the pair's; and l."""
    if b is None:
        return as_lower(name, a, UPLO), None
    a, b = (as_lower(name, x, UPLO) for x in inexact(name, a, b))
    if a.shape[-1] != b.shape[-1]:
        raise pb.ShapeError(f"{name}: a and b must have one size; got {a.spec} and {b.spec}")
    a, factor = pb.broadcast_arrays(hermitian(a), cholesky_of(f"{name}, for b", b, upper=False))
    half = substitute(factor, a, lower=True)
    return substitute(factor, half, lower=True, left=False, adjoint=True), factor


_direct_eigh = direct("eigh", EighResult)


@trying(lambda a, /, *more, **options: None if more or options else _direct_eigh(a))
@replayed
@public
def eigh(
    a: ArrayLike, UPLO: str = "L", *, b: ArrayLike = None, fix_phases: bool = False, broadening: float = 0.0
) -> EighResult:
    """The ascending eigenvalues, and the eigenvectors, of the Hermitian matrix in triangle `UPLO` of `a`.

    With a positive definite `b`, they solve `a @ v = w * b @ v`, and `v.mH @ b @ v` is the identity.
    `fix_phases` makes the largest entry of each vector real and positive. `broadening`, relative to the
    largest value, is the width of a Lorentzian that takes the place of `1 / gap` in derivatives.
    """
    standard, factor = _standard_form("eigh", a, b, UPLO)
    w, v = hermitian_spectrum("eigh", standard, broadening)
    if factor is not None:
        v = substitute(factor, v, lower=True, adjoint=True)
    return EighResult(w, v * phases(v).conj() if fix_phases else v)


@replayed
@public
def eigvalsh(a: ArrayLike, UPLO: str = "L", *, b: ArrayLike = None) -> Tensor:
    """The eigenvalues of `eigh`."""
    return _eigvalsh(_standard_form("eigvalsh", a, b, UPLO)[0], name="eigvalsh")


@public
def eigh_truncated(
    a: ArrayLike,
    rank: int | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    multiplet_rtol: float | None = None,
    discarded_rtol: float | None = None,
    method: str = "auto",
    UPLO: str = "L",
    fix_phases: bool = False,
    broadening: float = 0.0,
) -> TruncatedEighResult:
    """The eigenpairs of largest magnitude, in descending order of it, cut as by `svd_truncated`."""
    name = "eigh_truncated"
    h = hermitian(as_lower(name, a, UPLO))
    n = h.shape[-1]
    cut = Cut.of(
        name, n, rank, rtol=rtol, atol=atol, multiplet_rtol=multiplet_rtol, discarded_rtol=discarded_rtol
    )
    w, (v,), discarded, count = truncate(
        h, "magnitude", cut, Options.of(name, method, "magnitude", n, cut.rank, broadening)
    )
    return TruncatedEighResult(w, v * phases(v).conj() if fix_phases else v, discarded, count)


@public
def eig(a: ArrayLike, *, broadening: float = 0.0) -> EigResult:
    """Complex eigenvalues in no set order, and unit eigenvectors whose largest entry is real and positive."""
    width = as_tolerance("eig", "broadening", broadening)
    w, v = _eig(matrices("eig", a, square=True), name="eig", broadening=width)
    return EigResult(w, v * phases(v).conj())


@replayed
@public
def eigvals(a: ArrayLike) -> Tensor:
    """The eigenvalues of `eig`."""
    return _eigvals(matrices("eigvals", a, square=True), name="eigvals")
