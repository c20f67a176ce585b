"""The singular value decomposition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, overload

import pullback as pb
from pullback import Tensor
from pullback.linalg import primitives
from pullback.linalg.algebra import row
from pullback.linalg.arguments import ArrayLike, as_tolerance, general, matrices
from pullback.linalg.complement import Options
from pullback.linalg.cuts import Cut
from pullback.linalg.declarations import Tangents, multi_rule_op, public, rule_op
from pullback.linalg.gauge import phases
from pullback.linalg.primitives import Vectors
from pullback.linalg.replays import direct, replayed, trying
from pullback.linalg.spectra import Pairs, converged, define_values
from pullback.linalg.truncation import truncate
from pullback.linalg.turns import Scale, Watched, singular_turns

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
def _svd_value(a: Tensor, *, name: str, vectors: Vectors, **_: object) -> Sequence[Tensor]:
    return converged(name, *primitives.svd(a, vectors=vectors))


@_svd.def_jvp
def _svd_jvp(
    tangents: Tangents, results: Sequence[Tensor], a: Tensor, *, broadening: float, watched: bool, **_: object
) -> Tangents:
    """On the longer side, a v = u s also gives (1 - u u^H) du = (1 - u u^H) da v / s."""
    (da,), (all_u, s, all_vh) = tangents, results
    (m, n), k = a.shape[-2:], s.shape[-1]
    if not k:
        return None, None, None
    u, vh = all_u[..., :k], all_vh[..., :k, :]
    half = da @ vh.mH if m >= n else u.mH @ da
    mixing = u.mH @ half if m >= n else half @ vh.mH
    scale = Scale.of(s, broadening)
    ds, turn_u, turn_v = singular_turns(mixing, s, scale, Watched(watched), m == n)
    over = scale.over(row(s))
    du = u @ (turn_u - mixing * over) + half * over if m > n else u @ turn_u
    dvh = (turn_v.mH - mixing * over.mT) @ vh + half * over.mT if m < n else turn_v.mH @ vh
    # The vectors that complete a basis have no gauge to follow. They turn only to stay orthogonal.
    if all_u.shape[-1] > k:
        du = pb.concat([du, -(u @ (du.mH @ all_u[..., k:]))], axis=-1)
    if all_vh.shape[-2] > k:
        dvh = pb.concat([dvh, -((all_vh[..., k:, :] @ dvh.mH) @ vh)], axis=-2)
    return du, ds, dvh


def singular_spectrum(
    name: str, a: Tensor, vectors: Vectors = "reduced", broadening: float = 0.0, watched: bool = True
) -> Sequence[Tensor]:
    """`svd` for the function `name`. Unless `watched`, its ties bring no warning."""
    return _svd(
        a,
        name=name,
        vectors=vectors,
        broadening=as_tolerance(name, "broadening", broadening),
        watched=watched,
    )


def _values_with_vectors(a: Tensor, name: str) -> Pairs:
    u, s, vh = singular_spectrum(name, a)
    return Pairs(s, u, vh.mH)


define_values(
    singular_values,
    lambda a, *, name: converged(name, *primitives.svd(a, vectors="none"))[0],
    _values_with_vectors,
)


def _with_fixed_phases(u: Tensor, vh: Tensor) -> tuple[Tensor, Tensor]:
    turns, k = phases(u), min(u.shape[-1], vh.shape[-2])
    unpaired = phases(vh[..., k:, :].mH)
    return u * turns.conj(), pb.concat([turns[..., :k], unpaired], axis=-1).mT * vh


_direct_svd = direct("svd", SVDResult)


def _plain_svd(a: ArrayLike, /, full_matrices: bool = True, *more: object, **options: object) -> object:
    return None if more or options else _direct_svd(a, "complete" if full_matrices else "reduced")


@overload
def svd(
    a: ArrayLike,
    full_matrices: bool = ...,
    compute_uv: Literal[True] = ...,
    hermitian: bool = ...,
    *,
    fix_phases: bool = ...,
    broadening: float = ...,
) -> SVDResult: ...
@overload
def svd(
    a: ArrayLike,
    full_matrices: bool = ...,
    compute_uv: bool = ...,
    hermitian: bool = ...,
    *,
    fix_phases: bool = ...,
    broadening: float = ...,
) -> SVDResult | Tensor: ...
@trying(_plain_svd)
@replayed
@public
def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    *,
    fix_phases: bool = False,
    broadening: float = 0.0,
) -> SVDResult | Tensor:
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


@replayed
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
    discarded_rtol: float | None = None,
    method: str = "auto",
    fix_phases: bool = False,
    broadening: float = 0.0,
) -> TruncatedSVDResult:
    """The leading singular triplets, the sum of squares of the `discarded` values, and the `rank` kept.

    It keeps at most `rank` values, only those above `atol` and above `rtol` times the largest, and no more
    than it takes to discard at most `discarded_rtol` of the sum of all squares. With `multiplet_rtol`, the
    cut moves up until the values on its two sides differ by more than that, relatively.
    Under `jit` and `vmap`, and within a batch, results are padded with zeros to a common width.

    `method` is "full", "iterative", or "auto", which iterates if `rank` is well below the size. An iteration
    that does not reach full accuracy gives way to the full decomposition.
    """
    name = "svd_truncated"
    a = matrices(name, a)
    n = min(a.shape[-2:])
    cut = Cut.of(
        name, n, rank, rtol=rtol, atol=atol, multiplet_rtol=multiplet_rtol, discarded_rtol=discarded_rtol
    )
    s, (u, v), discarded, count = truncate(
        a, "singular", cut, Options.of(name, method, "singular", n, cut.rank, broadening)
    )
    u, vh = _with_fixed_phases(u, v.mH) if fix_phases else (u, v.mH)
    return TruncatedSVDResult(u, s, vh, discarded, count)
