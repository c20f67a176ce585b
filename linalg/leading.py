"""The values of largest magnitude, with their vectors, at a cost that follows how many are wanted.

A block of vectors is multiplied by the matrix until the wanted ones lie in its span, at a rate set by the
first value beyond the block over the last one wanted. Rayleigh and Ritz's projection then gives the pairs.
If that would take too long, or their residuals are not at the level of rounding, the whole matrix is
decomposed instead. Nothing here is differentiated: see `truncation.py`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import Spec, following, real_of
from pullback.linalg import primitives
from pullback.linalg.algebra import column, diagonal_of, eps, identity, largest, nonzero, row, take_columns
from pullback.linalg.arguments import check_option
from pullback.linalg.declarations import multi_rule_op
from pullback.linalg.solvers import substitute
from pullback.linalg.spectra import converged
from pullback.linalg.ties import resolution

# Eigenvalues by magnitude, eigenvalues with their signs, or singular values.
Kind: TypeAlias = Literal["magnitude", "signed", "singular"]
METHODS = ("auto", "full", "iterative")
MAX_RATIO = 0.99  # of the block's last value to a wanted one: at 1, the solve for a derivative is singular

# Below these sizes, the whole decomposition takes no longer than the iteration's many small calls.
_MIN_SIZE: dict[Kind, int] = {"magnitude": 384, "signed": 384, "singular": 192}
_MIN_SHARES = 4  # how many blocks the matrix must have room for, before iterating can pay
_STEPS_PER_SHARE = 2  # this many steps for each of those cost about as much as the whole decomposition
_FORCED_STEPS = 300
_MIN_SPARE = 8  # vectors beyond the wanted ones, so that a small block still reaches past a multiplet
_PROBES = 4  # the last of the wanted vectors, which converge most slowly, are watched
_TRIAL_STEPS = 2  # before these, a random start says nothing of the rate
_STEEP_TRIAL_STEPS = 6  # values near rounding take this many to show, while the residual is already small
_MARGIN = 4  # by which a predicted residual must be within the tolerance
_SQUARABLE = 0.45  # a block whose values span less than this power of the precision can be multiplied twice
_COUPLING = (
    0.1  # a spare vector's squared residual over its gaps: from 1, the solve for a derivative diverges
)

_whole = multi_rule_op("spectrum", 2)
_leading = multi_rule_op("leading", 2)
_leading.repeatable = True


class Iteration(NamedTuple):
    """How many pairs must converge, how many vectors are iterated, and for how many steps at most."""

    wanted: int
    block: int
    steps: int
    forced: bool  # whether to go on even if the steps seem too few

    @classmethod
    def choose(cls, name: str, method: str, kind: Kind, size: int, rank: int) -> Iteration | None:
        """The iteration for `rank` of `size` values, or None for the whole decomposition."""
        check_option(name, "method", method, METHODS)
        # A value that is tied with the last kept one, or nearly so, converges along with it.
        block = rank + max(rank, _MIN_SPARE)
        if method == "iterative" and 0 < rank < size:
            return cls(rank, min(block, size), _FORCED_STEPS, True)
        if method == "auto" and rank and size >= max(_MIN_SIZE[kind], _MIN_SHARES * block):
            return cls(rank, block, _STEPS_PER_SHARE * size // block, False)
        return None


class Spectrum(NamedTuple):
    """Descending values, and their vectors: `(v,)` of a Hermitian matrix, or `(u, v)` of any.

    Unless it is `complete`, which has one entry for each matrix, all beyond the iteration's block is zero.
    Then only the wanted pairs are exact, and a spare vector that is far from converged is zero too.
    """

    values: Tensor
    complete: Tensor
    bases: tuple[Tensor, ...]

    @classmethod
    def of(cls, parts: Sequence[Tensor]) -> Spectrum:
        return cls(parts[0], parts[1], tuple(parts[2:]))

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.values, self.complete, *self.bases

    def first(self, count: int) -> Spectrum:
        return Spectrum(self.values[..., :count], self.complete, tuple(x[..., :count] for x in self.bases))


def images(a: Tensor, vectors: Sequence[Tensor]) -> list[Tensor]:
    """What equals `vectors` times their values: `[a v]` for `(v,)`, and `[a v, a^H u]` for `(u, v)`."""
    return [a @ vectors[-1], *(a.mH @ u for u in vectors[:-1])]


def tolerance(a: Tensor) -> float:
    """The residual, relative to the largest value, that rounding leaves in a whole decomposition of `a`."""
    return (12 + 2 * math.sqrt(max(a.shape[-2:]))) * eps(a)


def leading(name: str, a: Tensor, kind: Kind, iteration: Iteration | None) -> Spectrum:
    """The spectrum of `a`, which must be Hermitian in both triangles unless `kind` is "singular"."""
    if iteration is None or not a.size:
        return Spectrum.of(_whole(a.detach(), name=name, kind=kind))
    return Spectrum.of(_leading(a.detach(), name=name, kind=kind, iteration=iteration))


@_whole.def_infer
@_leading.def_infer
def _infer(a: Spec, *, kind: Kind, **_: object) -> Sequence[Spec]:
    *batch, m, n = a.shape
    bases = [a.with_shape((*batch, rows, min(m, n))) for rows in ((m, n) if kind == "singular" else (n,))]
    return Spec((*batch, min(m, n)), real_of(a.dtype)), Spec(tuple(batch), np.dtype(bool)), *bases


@_whole.def_decomposition
def _whole_value(a: Tensor, *, name: str, kind: Kind) -> tuple[Tensor, ...]:
    *parts, info = _decomposed(a, kind)
    values, *bases = converged(name, *parts, info)
    return values, pb.ones_like(info, dtype=pb.bool), *bases


@_leading.def_decomposition
def _leading_value(a: Tensor, *, name: str, kind: Kind, iteration: Iteration) -> Sequence[Tensor]:
    end = _iterate(a, iteration)
    sound, *pairs = pb.cond(
        end.converged,
        lambda: _ritz_pairs(a, end.block, kind, iteration),
        lambda: _no_pairs(a, end.block, kind),
    )

    def padded() -> tuple[Tensor, ...]:
        missing = min(a.shape[-2:]) - iteration.block
        values, *bases = (pb.concat([x, pb.zeros((*x.shape[:-1], missing), x.dtype)], axis=-1) for x in pairs)
        return values, pb.zeros(a.shape[:-2], pb.bool), *bases

    parts: Sequence[Tensor] = pb.cond(sound, padded, lambda: _whole_value(a, name=name, kind=kind))
    return parts


def _decomposed(a: Tensor, kind: Kind) -> tuple[Tensor, ...]:
    """All values in order, their bases, and the primitive's `info`."""
    if kind == "singular":
        u, s, vh, info = primitives.svd(a, vectors="reduced")
        return s, u, vh.mH, info
    w, v, info = primitives.eigh(a, vectors=True)
    order = pb.argsort(-abs(w) if kind == "magnitude" else -w, axis=-1)
    return pb.take_along_axis(w, order, axis=-1), take_columns(v, order), info


def _scattered(a: Tensor, columns: int) -> Tensor:
    """Vectors for `a` to act on. They look random, and are the same at every call and on every backend."""
    rows = a.shape[-1]
    with following([a]):
        bits = pb.arange(1, rows * columns + 1, dtype=pb.uint32)
    for odd in (0x9E3779B1, 0x2C1B3C6D, 0x297A2D39):  # products carry low bits up, and shifts high ones down
        bits = (bits ^ (bits >> 15)) * odd
    uniform = (bits.astype(real_of(a.dtype)) * 2.0**-31 - 1).astype(a.dtype)
    return pb.broadcast_to(uniform.reshape((rows, columns)), (*a.shape[:-2], rows, columns))


def _nearly_orthonormal(y: Tensor) -> Tensor:
    """The same nested spans of columns, by one pass of Cholesky QR. The shift lets it take any rank."""
    unit = (y / nonzero(largest(y, -2))).astype(np.promote_types(y.dtype, np.float64))
    gram = unit.mH @ unit
    shift = (y.shape[-1] + math.sqrt(y.shape[-2])) * eps(gram) * pb.maximum(diagonal_of(gram).real, 1)
    lower, _ = primitives.cholesky(gram + row(shift) * identity(gram))
    return substitute(lower, unit, lower=True, left=False, adjoint=True).astype(y.dtype)


def _lengths(x: Tensor) -> Tensor:
    """Of columns that are at most about 1, so that their squares are in range."""
    return pb.sqrt(pb.sum((x * x.conj()).real, axis=-2))


class _Progress(NamedTuple):
    block: Tensor
    miss: Tensor  # the probes' residual before the last step, in units of the tolerance
    rate: Tensor  # by which a step shrinks that
    steps: Tensor

    @property
    def converged(self) -> Tensor:
        return self.miss * pb.minimum(_MARGIN * self.rate, 1) <= 1


def _step(a: Tensor, wanted: int, state: _Progress) -> _Progress:
    """Multiply by a^H a - c^2 / 2, the Chebyshev polynomial that is least on the values beyond the block."""
    image = a @ state.block
    unit = nonzero(largest(image[..., :1], -2))
    image = image / unit
    sizes = row(_lengths(image))  # these tend to the values
    top, last, edge = nonzero(sizes[..., :1]), sizes[..., wanted - 1 : wanted], sizes[..., -1:]
    # Over a wide range, rounding of the leading vectors would drown the others in two products at once.
    wide = pb.any(edge < eps(a) ** _SQUARABLE * top) | (state.steps == 0)
    image = pb.cond(wide, _nearly_orthonormal, lambda x: x, image)
    image = (a.mH @ image) / unit - pb.where(wide, 0, 0.5 * edge * edge) * state.block

    probes = slice(max(wanted - _PROBES, 0), wanted)
    outside = image[..., probes] / nonzero(row(_lengths(image[..., probes])))
    for _ in range(2):  # twice, since the block is only nearly orthonormal
        outside = outside - state.block @ (state.block.mH @ outside)
    miss = pb.max(row(_lengths(outside)) * sizes[..., probes] / top) / tolerance(a)
    ratio = pb.max(pb.minimum(edge / nonzero(last), 1)) ** 2
    rate = pb.maximum(ratio / (2 - ratio), miss / nonzero(state.miss))
    return _Progress(_nearly_orthonormal(image), miss, rate, state.steps + 1)


def _iterate(a: Tensor, iteration: Iteration) -> _Progress:
    """Take steps until a block of right vectors has converged, or would not do so in time."""

    def worthwhile(state: _Progress) -> Tensor:
        left = iteration.steps - state.steps
        in_time = pb.log(state.miss) + left * pb.log(state.rate) < 0
        going = ~state.converged & (left > 0) & (in_time | iteration.forced)
        halfway = ~state.converged & (state.miss < eps(a) ** -0.5)
        return going | (state.steps < pb.where(halfway, _STEEP_TRIAL_STEPS, _TRIAL_STEPS))

    one = pb.ones((), real_of(a.dtype))
    start = _Progress(_scattered(a, iteration.block), one, one, pb.zeros((), pb.int32))
    end: _Progress = pb.while_loop(worthwhile, partial(_step, a, iteration.wanted), start)
    return end


def _ritz_pairs(a: Tensor, block: Tensor, kind: Kind, iteration: Iteration) -> tuple[Tensor, ...]:
    """Whether the best pairs within `block` have converged, and then their values and bases."""
    if kind == "singular":
        left, _ = primitives.qr(a @ block, vectors="reduced")
        right, triangle = primitives.qr(a.mH @ left, vectors="reduced")
        values, u, v, info = _decomposed(triangle.mH, kind)
        bases = [left @ u, right @ v]
        image = a @ bases[1]  # the other side holds by construction
    else:
        basis, _ = primitives.qr(block, vectors="reduced")
        image = a @ basis
        values, v, info = _decomposed(basis.mH @ image, "magnitude")
        bases, image = [basis @ v], image @ v
    # Within the block, the residuals are those of a whole decomposition. The rest is the iteration's.
    top, count, rounding = nonzero(largest(values)), iteration.wanted, tolerance(a)
    image = image / column(top)
    misses, sizes = _lengths(image - bases[0] @ (bases[0].mH @ image)), _lengths(image)
    wanted, last, edge = sizes[..., :count], sizes[..., count - 1 : count], sizes[..., -1:]
    apart = (edge <= MAX_RATIO * wanted) | (wanted <= resolution(values))
    sound = pb.all((misses[..., :count] <= rounding) & apart) & pb.all(info == 0)
    if kind == "signed":  # the largest magnitudes are the largest values only if they are positive
        sound = sound & pb.all(values[..., :count] > 0)
    # A spare vector may mix values of both signs. Then all that it tells is their magnitude.
    gaps = pb.maximum(last - abs(values) / top, rounding) * (last - edge)
    mixed = (misses > rounding) & (misses * misses > _COUPLING * gaps)
    values = pb.where(mixed, pb.copysign(sizes * top, values), values)
    return sound, values, *(pb.where(row(mixed), 0, basis) for basis in bases)


def _no_pairs(a: Tensor, block: Tensor, kind: Kind) -> tuple[Tensor, ...]:
    """What stands in for the results of `_ritz_pairs`."""
    sides = a.shape[-2:] if kind == "singular" else a.shape[-1:]
    bases = (pb.zeros((*a.shape[:-2], rows, block.shape[-1]), a.dtype) for rows in sides)
    return pb.zeros((), pb.bool), pb.zeros_like(block[..., 0, :].real), *bases
