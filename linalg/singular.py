"""The singular value decomposition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.linalg import primitives
from pullback.linalg.algebra import column, diagonal_of, offsets, row
from pullback.linalg.arguments import ArrayLike, as_tolerance, general, matrices
from pullback.linalg.cuts import Cut, touching
from pullback.linalg.declarations import Tangents, multi_rule_op, public, rule_op
from pullback.linalg.gauge import phases
from pullback.linalg.spectra import converged, define_values
from pullback.linalg.ties import gaps, masked_reciprocal, resolution, watch

_svd = multi_rule_op("svd", 2)
singular_values = rule_op("svdvals", 2)  # (a, name)


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class TruncatedSVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor
    discarded: Tensor
    rank: Tensor


@_svd.def_decomposition
def _svd_value(a: Tensor, *, name: str, vectors: str, **_: Any) -> Sequence[Tensor]:
    return converged(name, *primitives.svd(a, vectors=vectors))


@_svd.def_jvp
def _svd_jvp(
    tangents: Tangents, results: Sequence[Tensor], a: Tensor, *, broadening: float, cut: Cut | None, **_: Any
) -> Tangents:
    """The Hermitian part of u^H da v turns u and v together, over the gaps between the values.

    The skew part turns them against each other, over the sums. What lies outside turns one, over the values.
    """
    (da,), (all_u, s, all_vh) = tangents, results
    (m, n), k = a.shape[-2:], s.shape[-1]
    if not k:
        return None, None, None
    u, vh = all_u[..., :k], all_vh[..., :k, :]
    half = da @ vh.mH if m >= n else u.mH @ da
    mixing = u.mH @ half if m >= n else half @ vh.mH
    scale = column(s.detach()[..., :1])
    floor, width = resolution(s) * scale, broadening * scale if broadening else None
    gap, total = gaps(s), row(s) + column(s)
    tied, null = abs(gap) <= floor, total <= 2 * floor
    even, odd = 0.5 * (mixing + mixing.mH), 0.5 * (mixing - mixing.mH)
    together, against = (
        even * masked_reciprocal(gap, tied, width),
        odd * masked_reciprocal(total, null, width),
    )

    # Unless the matrix is real and square, a zero value is tied with its own mirror image or a null space.
    watched = pb.where(offsets(gap) != 0, tied, null & (m != n or a.dtype.kind == "c"))
    watched = watched if cut is None else watched & touching(cut.kept(s))
    lost = pb.where(null, mixing, even)
    ds, together = watch(diagonal_of(mixing).real, together, lost, watched, scale, name="svd")

    turn_u, turn_vh = together + against, (together - against).mH
    over = masked_reciprocal(row(s), row(s) <= floor, width)
    du = u @ (turn_u - mixing * over) + half * over if m > n else u @ turn_u
    dvh = (turn_vh - mixing * over.mT) @ vh + half * over.mT if m < n else turn_vh @ vh
    # The vectors that complete a basis have no gauge to follow. They turn only to stay orthogonal.
    if all_u.shape[-1] > k:
        du = pb.concat([du, -(u @ (du.mH @ all_u[..., k:]))], axis=-1)
    if all_vh.shape[-2] > k:
        dvh = pb.concat([dvh, -((all_vh[..., k:, :] @ dvh.mH) @ vh)], axis=-2)
    return du, ds, dvh


def singular_spectrum(
    name: str, a: Tensor, vectors: str = "reduced", broadening: float = 0.0, cut: Cut | None = None
) -> Sequence[Tensor]:
    """`svd` for the function `name`."""
    return _svd(
        a, name=name, vectors=vectors, broadening=as_tolerance(name, "broadening", broadening), cut=cut
    )


def _values_with_vectors(a: Tensor, name: str) -> Any:
    u, s, vh = singular_spectrum(name, a)
    return s, u, vh.mH


define_values(
    singular_values,
    lambda a, *, name: converged(name, *primitives.svd(a, vectors="none"))[0],
    _values_with_vectors,
)


def _with_fixed_phases(u: Tensor, vh: Tensor) -> tuple[Tensor, Tensor]:
    turns, k = phases(u), min(u.shape[-1], vh.shape[-2])
    unpaired = phases(vh[..., k:, :].mH)
    return u * turns.conj(), pb.concat([turns[..., :k], unpaired], axis=-1).mT * vh


@public
def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    *,
    fix_phases: bool = False,
    broadening: float = 0.0,
) -> Any:
    """`(U, S, Vh)` with `a = U * S @ Vh` and `S` descending; `S` alone without `compute_uv`.

    `fix_phases`, which acts on the columns of `U`, and `broadening` are as in `eigh`.
    """
    a = general("svd", a, hermitian)
    if not compute_uv:
        return singular_values(a, name="svd")
    u, s, vh = singular_spectrum("svd", a, "complete" if full_matrices else "reduced", broadening)
    if fix_phases:
        u, vh = _with_fixed_phases(u, vh)
    return SVDResult(u, s, vh)


@public
def svdvals(x: ArrayLike, /) -> Tensor:
    """The singular values, in descending order."""
    return singular_values(matrices("svdvals", x), name="svdvals")


@public
def svd_truncated(
    a: ArrayLike,
    rank: int | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    multiplet_rtol: float | None = None,
    fix_phases: bool = False,
    broadening: float = 0.0,
) -> TruncatedSVDResult:
    """The leading singular triplets, the sum of squares of the `discarded` values, and the `rank` kept.

    It keeps at most `rank` values, and only those above `atol` and above `rtol` times the largest. With
    `multiplet_rtol`, the cut moves up until the values on its two sides differ by more than that, relatively.
    Under `jit` and `vmap`, and within a batch, results are padded with zeros to a common width.
    """
    a = matrices("svd_truncated", a)
    cut = Cut.of("svd_truncated", min(a.shape[-2:]), rank, rtol, atol, multiplet_rtol)
    u, s, vh = singular_spectrum("svd_truncated", a, "reduced", broadening, cut)
    trim, discarded, count = cut.apply(s)
    u, vh = trim(u), trim(vh.mT).mT
    if fix_phases:
        u, vh = _with_fixed_phases(u, vh)
    return TruncatedSVDResult(u, trim(s), vh, discarded, count)
