"""Projectors, best low-rank approximations and polar factors: exact at ties, at every order.

Each depends on an invariant subspace and not on a basis of it. Their tangents solve a Sylvester equation,
whose own derivative is the same equation again. A decomposition only serves to solve it.
"""

from __future__ import annotations

from collections.abc import Callable, Sized
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import Spec, add_tangents
from pullback.linalg.algebra import column, hermitian, identity, indices, row
from pullback.linalg.arguments import ArrayLike, as_int, as_lower, check_option, matrices
from pullback.linalg.complement import Options
from pullback.linalg.cuts import Cut
from pullback.linalg.declarations import Tangents, public, rule_op
from pullback.linalg.leading import Spectrum, leading
from pullback.linalg.singular import singular_spectrum
from pullback.linalg.ties import masked_reciprocal, own_rounding
from pullback.linalg.truncation import kept_by, kept_span

# (h, v, weights, c): the x with h x + x h = c. `v` holds the eigenvectors of the positive `h`, and `weights`
# the reciprocal sums of its eigenvalues.
_lyapunov = rule_op("lyapunov", 2, 2, 2, 2)
# (a, u, s, vh): u vh, for a square or tall `a`.
_isometry = rule_op("isometry", 2, 2, 1, 2)


class PolarResult(NamedTuple):
    U: Tensor
    P: Tensor


@_lyapunov.def_jvp
def _lyapunov_jvp(tangents: Tangents, x: Tensor, h: Tensor, v: Tensor, weights: Tensor, c: Tensor) -> Tensor:
    """h x + x h = c, so h dx + dx h = dc - dh x - x dh."""
    dh, _, _, dc = tangents
    if dh is not None:
        dc = add_tangents(dc, -(dh @ x + x @ dh))
    return _lyapunov(h, v, weights, dc)


@_lyapunov.def_transpose(3)
def _lyapunov_transpose(ct: Tensor, h: Tensor, v: Tensor, weights: Tensor, c: Spec) -> Tensor:
    return _lyapunov(h, v, weights, ct)


@_isometry.def_jvp
def _isometry_jvp(tangents: Tangents, q: Tensor, a: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
    """With a = q p, the skew matrix x = q^H dq solves p x + x p = q^H da - da^H q."""
    noise, total = own_rounding(a.detach(), u, s, vh.mH), row(s) + column(s)
    weights = masked_reciprocal(total, total <= row(noise) + column(noise))
    p, within = q.mH @ a, q.mH @ tangents[0]
    dq = q @ _lyapunov(p, vh.mH, weights, within - within.mH)
    if a.shape[-2] == a.shape[-1]:
        return dq
    return dq + pb.subtract(tangents[0], q @ within) @ _lyapunov(p, vh.mH, weights, 2 * identity(p))


_lyapunov.def_decomposition(lambda h, v, weights, c: v @ (weights * (v.mH @ c @ v)) @ v.mH)
_isometry.def_decomposition(lambda a, u, s, vh: u @ vh)


def best_approximation(a: Tensor, spectrum: Spectrum, kept: Tensor, width: int, options: Options) -> Tensor:
    """`a` projected onto the `kept` triplets of its spectrum, which are among the first `width`."""
    u, v = kept_span(a, spectrum, kept, width, options)
    return (a @ v) @ v.mH if a.shape[-2] >= a.shape[-1] else u @ (u.mH @ a)


@public
def low_rank(
    a: ArrayLike,
    rank: int | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    multiplet_rtol: float | None = None,
    discarded_rtol: float | None = None,
    method: str = "auto",
) -> Tensor:
    """The best approximation of `a` of lower rank: the product of the factors of `svd_truncated`."""
    name = "low_rank"
    a = matrices(name, a)
    n = min(a.shape[-2:])
    cut = Cut.of(
        name, n, rank, rtol=rtol, atol=atol, multiplet_rtol=multiplet_rtol, discarded_rtol=discarded_rtol
    )
    options = Options.of(name, method, "singular", n, cut.rank)
    spectrum = leading(name, a, "singular", options.iteration)
    return best_approximation(a, spectrum, kept_by(cut, a, spectrum, options), cut.rank, options)


def _projector(h: Tensor, keeps: Callable[[Tensor], Tensor], width: int, options: Options) -> Tensor:
    """Onto the eigenvectors that `keeps(w)` picks, among the first `width` of the descending values `w`."""
    spectrum = leading(options.name, h, "signed", options.iteration)
    kept = pb.broadcast_to(keeps(spectrum.values), spectrum.values.shape)
    (v,) = kept_span(h, spectrum, kept, width, options)
    return v @ v.mH


@public
def spectral_projector(
    a: ArrayLike,
    *,
    subset_by_index: tuple[int, int] | None = None,
    subset_by_value: tuple[float | Tensor, float | Tensor] | None = None,
    UPLO: str = "L",
    method: str = "auto",
) -> Tensor:
    """The projector onto some eigenvectors of a Hermitian matrix, chosen as in `scipy.linalg.eigh`.

    `subset_by_index=(first, last)` counts the ascending eigenvalues and includes both ends.
    `subset_by_value=(low, high)` takes those with `low < w <= high`. `method` is as in `svd_truncated`; an
    iteration serves for indices near the end of the spectrum that has the largest magnitudes.
    """
    name = "spectral_projector"
    h = hermitian(as_lower(name, a, UPLO))
    n = h.shape[-1]
    for option, ends in (("subset_by_index", subset_by_index), ("subset_by_value", subset_by_value)):
        if ends is not None and not (isinstance(ends, Sized) and len(ends) == 2):
            raise pb.ArgumentError(f"{name}: {option} must be a pair of ends; got {ends!r}")
    if subset_by_value is not None and subset_by_index is None:
        low, high = subset_by_value
        if isinstance(low, int | float) and isinstance(high, int | float) and not low < high:
            raise pb.ArgumentError(f"{name}: subset_by_value needs low < high; got {subset_by_value}")
        return _projector(h, lambda w: (w > low) & (w <= high), n, Options.of(name, method, "signed", n, n))
    if subset_by_value is not None or subset_by_index is None:
        raise pb.ArgumentError(f"{name}: give exactly one of subset_by_index and subset_by_value")
    first, last = (as_int(name, "an index", index, 0) for index in subset_by_index)
    if not first <= last < n:
        raise pb.ArgumentError(f"{name}: subset_by_index needs first <= last < {n}; got {subset_by_index}")
    # Count from the nearer end of the spectrum.
    h, start, stop = (-h, first, last + 1) if last + 1 < n - first else (h, n - 1 - last, n - first)
    position = indices(h, n)
    return _projector(
        h,
        lambda w: (position >= start) & (position < stop),
        stop,
        Options.of(name, method, "signed", n, stop),
    )


@public
def polar(a: ArrayLike, side: str = "right") -> PolarResult:
    """`(U, P)`: an isometry, and a positive semidefinite matrix, with `a = U @ P`, or `P @ U` if "left"."""
    check_option("polar", "side", side, ("right", "left"))
    a = matrices("polar", a)
    wide = a.shape[-2] < a.shape[-1]
    tall = a.mH if wide else a
    u, s, vh = singular_spectrum("polar", tall.detach())
    q = _isometry(tall, u, s, vh)
    q = q.mH if wide else q
    p = q.mH @ a if side == "right" else a @ q.mH
    return PolarResult(q, 0.5 * p + 0.5 * p.mH)
