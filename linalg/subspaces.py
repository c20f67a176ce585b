"""Projectors, best low-rank approximations and polar factors: exact at ties, at every order.

Each depends on an invariant subspace and not on a basis of it. Their tangents solve one Lyapunov equation,
whose own derivative is the same equation again. A decomposition only serves to solve it.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import Spec, add_tangents, guard
from pullback.linalg.algebra import column, hermitian, identity, indices, largest, nonzero, row
from pullback.linalg.arguments import ArrayLike, as_int, as_lower, check_option, matrices
from pullback.linalg.cuts import Cut
from pullback.linalg.declarations import Tangents, public, rule_op
from pullback.linalg.eigen import hermitian_spectrum
from pullback.linalg.singular import singular_spectrum
from pullback.linalg.ties import degenerate, masked_reciprocal, resolution

# (h, v, weights, c): the x with h x + x h = c. `v` holds the eigenvectors of the positive `h`, and `weights`
# the reciprocal sums of its eigenvalues.
_lyapunov = rule_op("lyapunov", 2, 2, 2, 2)
# (h, v, kept, weights, split): the projector onto the `kept` columns of `v`, the positive eigenspace of `h`.
_projector = rule_op("projector", 2, 2, 1, 2, 2)
# (a, u, vh, weights): u vh, for a square or tall `a`.
_isometry = rule_op("isometry", 2, 2, 2, 2)


class PolarResult(NamedTuple):
    U: Tensor
    P: Tensor


@_lyapunov.def_jvp
def _lyapunov_jvp(tangents: Tangents, x: Tensor, h: Tensor, v: Tensor, weights: Tensor, c: Tensor) -> Tensor:
    dh, _, _, dc = tangents
    if dh is not None:
        dc = add_tangents(dc, -(dh @ x + x @ dh))
    return _lyapunov(h, v, weights, dc)


@_lyapunov.def_transpose(3)
def _lyapunov_transpose(ct: Tensor, h: Tensor, v: Tensor, weights: Tensor, c: Spec) -> Tensor:
    return _lyapunov(h, v, weights, ct)


@_projector.def_jvp
def _projector_jvp(
    tangents: Tangents,
    p: Tensor,
    h: Tensor,
    v: Tensor,
    kept: Tensor,
    weights: Tensor,
    split: Tensor,
    *,
    name: str,
) -> Tensor:
    """p commutes with h, so |h| dp + dp |h| is the part of dh that joins the two subspaces."""
    message = f"{name}: the cut splits tied values, so the result has no derivative; cut between multiplets"
    joining = p @ tangents[0]
    joining = guard(joining - joining @ p, split, degenerate(message))
    dp = _lyapunov(2 * (p @ h) - h, v, weights, joining)
    return dp + dp.mH


@_isometry.def_jvp
def _isometry_jvp(tangents: Tangents, q: Tensor, a: Tensor, u: Tensor, vh: Tensor, weights: Tensor) -> Tensor:
    """With a = q p, the skew matrix x = q^H dq solves p x + x p = q^H da - da^H q."""
    p, within = q.mH @ a, q.mH @ tangents[0]
    dq = q @ _lyapunov(p, vh.mH, weights, within - within.mH)
    if a.shape[-2] == a.shape[-1]:
        return dq
    return dq + pb.subtract(tangents[0], q @ within) @ _lyapunov(p, vh.mH, weights, 2 * identity(p))


_lyapunov.def_decomposition(lambda h, v, weights, c: v @ (weights * (v.mH @ c @ v)) @ v.mH)
_projector.def_decomposition(lambda h, v, kept, *_, name: (v * row(kept)) @ v.mH)
_isometry.def_decomposition(lambda a, u, vh, weights: u @ vh)


def _cut_edges(w: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """The least kept and the greatest dropped of `w`. Where there is none, a value beyond the spectrum."""
    far = 3 * nonzero(largest(w))
    above, below = pb.where(kept, w, far), pb.where(kept, -far, w)
    return pb.min(above, axis=-1, keepdims=True), pb.max(below, axis=-1, keepdims=True)


def _upper_projector(name: str, h: Tensor, w: Tensor, v: Tensor, kept: Tensor, floor: Tensor) -> Tensor:
    """The projector onto the `kept` eigenvectors of `h`, which lie above a gap wider than `floor`."""
    above, below = _cut_edges(w, kept)
    middle = 0.5 * above + 0.5 * below
    distance = abs(w - middle)
    total = row(distance) + column(distance)
    weights = masked_reciprocal(total, total <= column(floor))
    return _projector(
        h - column(middle) * identity(h), v, kept, weights, column(above - below <= floor), name=name
    )


def best_approximation(name: str, a: Tensor, u: Tensor, s: Tensor, vh: Tensor, kept: Tensor) -> Tensor:
    """`a` projected onto the `kept` leading triplets of its decomposition `(u, s, vh)`."""
    if not a.size:
        return a
    if a.shape[-2] < a.shape[-1]:
        return best_approximation(name, a.mH, vh.mH, s, u.mH, kept).mH
    scale = nonzero(s[..., :1])  # the squares must stay in range
    unit, s = a / column(scale), s / scale
    floor = resolution(s) * 2 * pb.max(pb.where(kept, 0, s), axis=-1, keepdims=True) + resolution(s) ** 2
    return a @ _upper_projector(name, unit.mH @ unit, s * s, vh.mH, kept, floor)


@public
def low_rank(
    a: ArrayLike,
    rank: int | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    multiplet_rtol: float | None = None,
) -> Tensor:
    """The best approximation of `a` of lower rank: the product of the factors of `svd_truncated`."""
    a = matrices("low_rank", a)
    cut = Cut.of("low_rank", min(a.shape[-2:]), rank, rtol, atol, multiplet_rtol)
    u, s, vh = singular_spectrum("low_rank", a.detach())
    return best_approximation("low_rank", a, u, s, vh, cut.kept(s))


@public
def spectral_projector(
    a: ArrayLike,
    *,
    subset_by_index: tuple[int, int] | None = None,
    subset_by_value: tuple[Any, Any] | None = None,
    UPLO: str = "L",
) -> Tensor:
    """The projector onto some eigenvectors of a Hermitian matrix, chosen as in `scipy.linalg.eigh`.

    `subset_by_index=(first, last)` counts the ascending eigenvalues and includes both ends.
    `subset_by_value=(low, high)` takes those with `low < w <= high`.
    """
    name = "spectral_projector"
    h = hermitian(as_lower(name, a, UPLO))
    n = h.shape[-1]
    if (subset_by_index is None) == (subset_by_value is None):
        raise pb.ArgumentError(f"{name}: give exactly one of subset_by_index and subset_by_value")
    if subset_by_index is not None:
        first, last = (as_int(name, "an index", index, 0) for index in subset_by_index)
        if not first <= last < n:
            raise pb.ArgumentError(
                f"{name}: subset_by_index needs first <= last < {n}; got {subset_by_index}"
            )
    if not h.size:
        return h
    w, v = hermitian_spectrum(name, h.detach())
    floor = resolution(w) * largest(w)

    def above(edge: Any) -> Tensor:
        """The projector onto the eigenvalues beyond an index or a value."""
        if isinstance(edge, int | float) and edge in (
            (-1, n - 1) if subset_by_index else (-math.inf, math.inf)
        ):
            return (edge < 0) * identity(h)
        kept = indices(w, n) > edge if subset_by_index else w > edge
        return _upper_projector(name, h, w, v, pb.broadcast_to(kept, w.shape), floor)

    low, high = subset_by_value or (first - 1, last)
    if isinstance(low, int | float) and isinstance(high, int | float) and not low < high:
        raise pb.ArgumentError(f"{name}: subset_by_value needs low < high; got {subset_by_value}")
    return above(low) - above(high)


@public
def polar(a: ArrayLike, side: str = "right") -> PolarResult:
    """`(U, P)`: an isometry, and a positive semidefinite matrix, with `a = U @ P`, or `P @ U` if "left"."""
    check_option("polar", "side", side, ("right", "left"))
    a = matrices("polar", a)
    wide = a.shape[-2] < a.shape[-1]
    tall = a.mH if wide else a
    u, s, vh = singular_spectrum("polar", tall.detach())
    total = row(s) + column(s)
    q = _isometry(tall, u, vh, masked_reciprocal(total, total <= 2 * resolution(s) * column(largest(s))))
    q = q.mH if wide else q
    p = q.mH @ a if side == "right" else a @ q.mH
    return PolarResult(q, 0.5 * p + 0.5 * p.mH)
