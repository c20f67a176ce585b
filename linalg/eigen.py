"""Eigenvalues and eigenvectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import guard
from pullback.linalg import primitives
from pullback.linalg.algebra import column, diagonal_of, eps, hermitian, largest, offsets, row, take_columns
from pullback.linalg.arguments import ArrayLike, as_lower, as_tolerance, matrices
from pullback.linalg.cuts import Cut, touching
from pullback.linalg.declarations import Tangents, multi_rule_op, public, rule_op
from pullback.linalg.gauge import phases
from pullback.linalg.solvers import inverse
from pullback.linalg.spectra import converged, define_values, paired
from pullback.linalg.ties import degenerate, gaps, masked_reciprocal, resolution, watch

_eigh = multi_rule_op("eigh", 2)  # with a `cut`, by descending magnitude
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


@_eigh.def_decomposition
def _eigh_value(a: Tensor, *, name: str, broadening: float, cut: Cut | None) -> Sequence[Tensor]:
    w, v = converged(name, *primitives.eigh(a, vectors=True))
    if cut is None:
        return w, v
    order = pb.argsort(-abs(w), axis=-1)
    return pb.take_along_axis(w, order, axis=-1), take_columns(v, order)


@_eigh.def_jvp
def _eigh_jvp(
    tangents: Tangents, results: Sequence[Tensor], a: Tensor, *, name: str, broadening: float, cut: Cut | None
) -> Tangents:
    w, v = results
    mixing = v.mH @ (hermitian(tangents[0]) @ v)
    # Rounding over a small gap must only turn the vectors. An iteration would amplify a shear without bound.
    mixing = 0.5 * (mixing + mixing.mH)
    scale, gap = column(largest(w)), gaps(w)
    tied = abs(gap) <= resolution(w) * scale
    rotation = mixing * masked_reciprocal(gap, tied, broadening * scale if broadening else None)
    watched = tied & (offsets(a) != 0)
    watched = watched if cut is None else watched & touching(cut.kept(abs(w)))
    dw, rotation = watch(diagonal_of(mixing).real, rotation, mixing, watched, scale, name="eigh")
    return dw, v @ rotation


def hermitian_spectrum(
    name: str, a: Tensor, broadening: float = 0.0, cut: Cut | None = None
) -> Sequence[Tensor]:
    """`eigh` of the lower triangle of `a`, for the function `name`."""
    return _eigh(a, name=name, broadening=as_tolerance(name, "broadening", broadening), cut=cut)


def _eigvalsh_with_vectors(a: Tensor, name: str) -> Any:
    w, v = hermitian_spectrum(name, a)
    return w, v, v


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
    w, v = results
    dual, tied = _dual_basis(v, w, name)
    mixing, scale = dual @ (tangents[0] @ v), column(largest(w))
    rotation = mixing * masked_reciprocal(gaps(w), tied, broadening * scale if broadening else None)
    dw, rotation = watch(diagonal_of(mixing), rotation, mixing, tied & (offsets(a) != 0), scale, name="eig")
    dv = v @ rotation
    return dw, dv - v * row(paired(v, dv).real)  # the vectors keep their length


def _eigvals_with_vectors(a: Tensor, name: str) -> Any:
    w, v = _eig(a, name=name, broadening=0.0)
    dual, _ = _dual_basis(v, w, name)
    return w, dual.mH, v


_eig.def_decomposition(lambda a, *, name, broadening: converged(name, *primitives.eig(a, vectors=True)))
define_values(
    _eigvalsh,
    lambda a, *, name: converged(name, *primitives.eigh(a, vectors=False))[0],
    _eigvalsh_with_vectors,
    triangle=True,
)
define_values(
    _eigvals, lambda a, *, name: converged(name, *primitives.eig(a, vectors=False))[0], _eigvals_with_vectors
)


@public
def eigh(a: ArrayLike, UPLO: str = "L", *, fix_phases: bool = False, broadening: float = 0.0) -> EighResult:
    """The ascending eigenvalues, and the eigenvectors, of the Hermitian matrix in triangle `UPLO` of `a`.

    `fix_phases` makes the largest entry of each vector real and positive. `broadening`, relative to the
    largest value, is the width of a Lorentzian that takes the place of `1 / gap` in derivatives.
    """
    w, v = hermitian_spectrum("eigh", as_lower("eigh", a, UPLO), broadening)
    return EighResult(w, v * phases(v).conj() if fix_phases else v)


@public
def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`."""
    return _eigvalsh(as_lower("eigvalsh", a, UPLO), name="eigvalsh")


@public
def eigh_truncated(
    a: ArrayLike,
    rank: int | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    multiplet_rtol: float | None = None,
    UPLO: str = "L",
    fix_phases: bool = False,
    broadening: float = 0.0,
) -> TruncatedEighResult:
    """The eigenpairs of largest magnitude, in descending order of it, cut as by `svd_truncated`."""
    a = as_lower("eigh_truncated", a, UPLO)
    cut = Cut.of("eigh_truncated", a.shape[-1], rank, rtol, atol, multiplet_rtol)
    w, v = hermitian_spectrum("eigh_truncated", a, broadening, cut)
    trim, discarded, count = cut.apply(w)
    v = trim(v)
    return TruncatedEighResult(trim(w), v * phases(v).conj() if fix_phases else v, discarded, count)


@public
def eig(a: ArrayLike, *, broadening: float = 0.0) -> EigResult:
    """Complex eigenvalues in no set order, and unit eigenvectors whose largest entry is real and positive."""
    width = as_tolerance("eig", "broadening", broadening)
    w, v = _eig(matrices("eig", a, square=True), name="eig", broadening=width)
    return EigResult(w, v * phases(v).conj())


@public
def eigvals(a: ArrayLike) -> Tensor:
    """The eigenvalues of `eig`."""
    return _eigvals(matrices("eigvals", a, square=True), name="eigvals")
