"""The part of a kept vector's tangent that lies outside the span of all kept vectors.

Let a v = v k, where `v` has orthonormal columns and k = v^H a v, and let q = 1 - v v^H. Differentiating, and
multiplying by q, gives a Sylvester equation for x = q dv:

    x k - a x = q b,  with b = da v.

Singular vectors have a v = u k and a^H u = v k^H, and so a pair of equations, for x = q du and y = q dv:

    x k - a y = q b,  y k^H - a^H x = q c,  with b = da v and c = da^H u.

Their adjoints have k^H for k, and their derivatives have the same form again. So no derivative, of any
order, involves the vectors that were cut off or the gaps between their values. Those only serve to solve it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import Failure, MultiPrimitive, add_tangents, guard
from pullback.linalg.algebra import column, eps, largest, row
from pullback.linalg.arguments import as_tolerance
from pullback.linalg.declarations import Tangents, multi_rule_op
from pullback.linalg.leading import MAX_RATIO, Iteration, Kind, Spectrum, images, tolerance
from pullback.linalg.ties import degenerate, masked_reciprocal
from pullback.linalg.turns import Scale

_MAX_STEPS = 2400  # ten times what `MAX_RATIO` takes, since the ratio is only an estimate


class Options(NamedTuple):
    """The static parameters of a truncation."""

    name: str
    iteration: Iteration | None
    broadening: float = 0.0

    @classmethod
    def of(cls, name: str, method: str, kind: Kind, size: int, rank: int, broadening: float = 0.0) -> Options:
        """From the arguments of the function `name`, which keeps at most `rank` of `size` values."""
        iteration = Iteration.choose(name, method, kind, size, rank)
        width = as_tolerance(name, "broadening", broadening)
        return cls(name, None if width else iteration, width)  # a Lorentzian needs every gap


class Subspace(NamedTuple):
    """The `vectors` of `a` for the values of `spectrum` that are `kept`. The other columns are zero."""

    a: Tensor
    core: Tensor  # k above: diagonal, though its tangent need not be
    kept: Tensor
    spectrum: Spectrum
    vectors: Sequence[Tensor]

    @classmethod
    def of(cls, operands: Sequence[Tensor], sides: int) -> Subspace:
        a, core, kept, *rest = operands
        return cls(a, core, kept, Spectrum.of(rest[: 2 + sides]), rest[2 + sides : 2 + 2 * sides])

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return self.a, self.core, self.kept, *self.spectrum.parts, *self.vectors

    def across(self, count: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The kept values as a row, the first `count` of all as a column, and which pairs the cut parts."""
        width, values = self.core.shape[-1], self.spectrum.values
        parted = row(self.kept[..., :width]) & ~column(self.kept[..., :count])
        return row(values[..., :width]), column(values[..., :count]), parted

    def split(self) -> Tensor:
        """As a row, which kept values are tied with one that is cut off."""
        inner, outer, parted = self.across()
        return pb.any(parted & Scale.of(self.spectrum.values).vanishes(inner - outer), axis=-2, keepdims=True)

    def outward(self, drives: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
        """The solution for the right-hand sides `drives`."""
        return _SOLVES[len(drives), options.iteration is not None](*self.operands, *drives, options=options)


def split_cut(name: str) -> Failure:
    return degenerate(
        f"{name}: the cut splits tied values, so the result has no derivative; cut between multiplets with "
        "multiplet_rtol=, or above the values at the level of rounding with rtol="
    )


def _solve_in_bases(
    space: Subspace, drives: Sequence[Tensor], options: Options, count: int | None = None
) -> tuple[list[Tensor], Tensor]:
    """The solutions as if the values beyond the first `count` were zero, and the columns that ties spoil."""
    scale = Scale.of(space.spectrum.values, options.broadening)
    inner, outer, parted = space.across(count)
    bases = [basis[..., :count] for basis in space.spectrum.bases]
    parts = [basis.mH @ drive for basis, drive in zip(bases, drives)]
    even = parts[0] if len(parts) == 1 else 0.5 * (parts[0] + parts[1])
    within = [even * pb.where(parted, scale.over(inner - outer), 0)]
    if len(parts) == 2:
        total = inner + outer
        over_sums = masked_reciprocal(total, ~parted | scale.vanishes(0.5 * total), scale.width)
        odd = 0.5 * (parts[0] - parts[1]) * over_sums
        within = [within[0] + odd, within[0] - odd]
    over = pb.where(row(space.kept[..., : inner.shape[-1]]), scale.over(inner), 0)
    solutions = [
        basis @ x if basis.shape[-1] == basis.shape[-2] else basis @ (x - part * over) + drive * over
        for basis, x, part, drive in zip(bases, within, parts, drives)
    ]
    felt = abs(even) > math.sqrt(eps(even)) * largest(even, (-2, -1))
    return solutions, pb.any(parted & scale.vanishes(inner - outer) & felt, axis=-2, keepdims=True)


class _Refinement(NamedTuple):
    solutions: Sequence[Tensor]
    earlier: Sequence[Tensor]
    unsettled: Tensor
    steps: Tensor


def _solve_iteratively(
    space: Subspace, drives: Sequence[Tensor], options: Options, iteration: Iteration
) -> tuple[list[Tensor], Tensor]:
    """Refine the solution in the iteration's block, until its corrections are mere rounding.

    By itself, a correction shrinks the error by the ratio r of the values beyond the block to a column's own.
    With the weight 2 / (1 + sqrt(1 - r^2)), which Chebyshev's recurrence tends to, that is about r / 2.
    """
    scale = Scale.of(space.spectrum.values)
    inner, outer, parted = space.across(iteration.block)
    gap = pb.where(parted & ~scale.vanishes(inner - outer), abs(inner - outer), abs(inner))
    gap = pb.min(gap, axis=-2, keepdims=True)
    ratio = pb.minimum(abs(outer[..., -1:, :] * scale.over(inner)), MAX_RATIO)
    weight = 2 / (1 + pb.sqrt(1 - ratio * ratio))

    def size(xs: Sequence[Tensor]) -> Tensor:
        return pb.maximum(largest(xs[0], -2), largest(xs[-1], -2))

    def refine(state: _Refinement) -> _Refinement:
        xs = state.solutions
        residuals = [b + ax - x * inner for b, ax, x in zip(drives, images(space.a, xs), xs)]
        changes, _ = _solve_in_bases(space, residuals, options, iteration.block)
        better = [old + weight * (x - old + change) for old, x, change in zip(state.earlier, xs, changes)]
        unsettled = pb.any(~(size(changes) * gap <= rounding) & pb.isfinite(rounding))  # NaN is passed on
        # Only `xs` has been checked. The weight would spoil a start that is exact already.
        better = [pb.where(unsettled, new, x + change) for new, x, change in zip(better, xs, changes)]
        return _Refinement(better, xs, unsettled, state.steps + 1)

    start, spoiled = _solve_in_bases(space, drives, options, iteration.block)
    rounding = tolerance(space.a) * (size(start) * scale.top + size(drives))
    solutions, _, unsettled, _ = pb.while_loop(
        lambda state: state.unsettled & (state.steps < _MAX_STEPS),
        refine,
        _Refinement(start, [pb.zeros_like(x) for x in start], pb.asarray(True), pb.asarray(0)),
    )
    message = f"{options.name}: the solve for its derivative did not converge; pass method='full'"
    return [guard(x, unsettled, Failure(pb.ConvergenceError, message)) for x in solutions], spoiled


def _define_solve(sides: int, iterates: bool) -> MultiPrimitive:
    """The op of `Subspace.outward`, for one set of vectors or two."""
    op = multi_rule_op(f"{'iterated_' * iterates}complement_{sides}", 2, 2, 1, 1, 0, *[2] * (3 * sides))
    op.repeatable = iterates
    op.def_infer(lambda *operands, options: operands[-sides:])

    @op.def_decomposition
    def value(*operands: Tensor, options: Options) -> Sequence[Tensor]:
        space, drives, iteration = Subspace.of(operands, sides), operands[-sides:], options.iteration
        if iteration is None or not drives[0].size:
            solutions, spoiled = _solve_in_bases(space, drives, options)
        else:
            solutions, spoiled = pb.cond(
                pb.all(space.spectrum.complete),
                lambda: _solve_in_bases(space, drives, options),
                lambda: _solve_iteratively(space, drives, options, iteration),
            )
        return [guard(x, spoiled, split_cut(options.name)) for x in solutions]

    @op.def_jvp
    def jvp(tangents: Tangents, xs: Sequence[Tensor], *operands: Tensor, options: Options) -> Tangents:
        """From the equation, q dx solves it for db + da x - x dk - dv v^H b. And v^H x = 0 gives the rest."""
        space, drives, moved = Subspace.of(operands, sides), operands[-sides:], Subspace.of(tangents, sides)
        if moved.a is None:
            return space.outward(_filled(tangents[-sides:], drives), options)
        drifts = []
        for side, (x, pushed) in enumerate(zip(xs, images(moved.a, xs))):
            dk, inside = moved.core.mH if side else moved.core, space.vectors[side].mH @ drives[side]
            drifts.append(
                add_tangents(tangents[side - sides], pushed - x @ dk - moved.vectors[side] @ inside)
            )
        solved = space.outward(_filled(drifts, drives), options)
        return [dx - v @ (dv.mH @ x) for dx, v, dv, x in zip(solved, space.vectors, moved.vectors, xs)]

    @op.def_transpose(range(5 + 2 * sides, 5 + 3 * sides))
    def transpose(cts: Tangents, *operands: Tensor, options: Options) -> Tangents:
        space = Subspace.of(operands, sides)
        space = space._replace(core=space.core.mH)
        return *[None] * len(space.operands), *space.outward(_filled(cts, space.vectors), options)

    return op


def _filled(tangents: Tangents, likes: Sequence[Tensor]) -> list[Tensor]:
    return [pb.zeros_like(like) if t is None else t for t, like in zip(tangents, likes)]


_SOLVES = {key: _define_solve(*key) for key in itertools.product((1, 2), (False, True))}
