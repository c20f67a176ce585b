"""The kept part of a spectrum, with derivatives that need only that part and a solve on its complement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import MultiPrimitive, guard
from pullback.linalg.algebra import column, identity, largest, nonzero, row
from pullback.linalg.complement import Options, Subspace, split_cut
from pullback.linalg.cuts import Cut
from pullback.linalg.declarations import Tangents, multi_rule_op, rule_op
from pullback.linalg.leading import Kind, Spectrum, images, leading
from pullback.linalg.turns import Scale, Watched, hermitian_turns, singular_turns

_discarded = rule_op("discarded", 2, 2, 0)  # (a, v, weight): `weight`, which is |a - a v v^H|^2


class Truncation(NamedTuple):
    values: Tensor
    vectors: Sequence[Tensor]
    discarded: Tensor
    rank: Tensor


def _selected(kept: Tensor, spectrum: Spectrum, width: int) -> tuple[Tensor, ...]:
    """The first `width` values and vectors, with zeros for those that are not `kept`."""
    first, kept = spectrum.first(width), kept[..., :width]
    return pb.where(kept, first.values, 0), *(pb.where(row(kept), basis, 0) for basis in first.bases)


def _diagonal(values: Tensor, like: Tensor) -> Tensor:
    return row(values) * identity(like, values.shape[-1])


def _define_pairs(sides: int) -> MultiPrimitive:
    """(a, kept, *spectrum): the kept values and their vectors."""
    op = multi_rule_op(f"kept_pairs_{sides}", 2, 1, 1, 0, *[2] * sides)
    op.def_decomposition(lambda a, kept, *parts, width, options: _selected(kept, Spectrum.of(parts), width))

    @op.def_jvp
    def jvp(
        tangents: Tangents, results: Sequence[Tensor], *operands: Tensor, width: int, options: Options
    ) -> Tangents:
        """dv = v (v^H dv) + (1 - v v^H) dv: a turn among the kept vectors, and a part on the complement."""
        (values, *vectors), (a, kept, *parts) = results, operands
        space = Subspace(a, _diagonal(values, a), kept, Spectrum.of(parts), vectors)
        drives = images(tangents[0], vectors)
        scale = Scale.of(space.spectrum.values, options.broadening)
        given = vectors[0].mH @ drives[0], values, scale, Watched(kept[..., :width], space.split())
        square = a.shape[-2] == a.shape[-1]
        moves, *turns = hermitian_turns(*given) if sides == 1 else singular_turns(*given, square)
        return moves, *(v @ turn + x for v, turn, x in zip(vectors, turns, space.outward(drives, options)))

    return op


def _define_span(sides: int) -> MultiPrimitive:
    """(a, kept, *spectrum): `u^H a v` and the kept vectors, which never turn among themselves.

    Once `a` moves they are no longer its eigenvectors, but they still span them. So whatever depends only on
    their span has exact derivatives of every order, whatever ties there are on either side of the cut.
    """
    op = multi_rule_op(f"kept_span_{sides}", 2, 1, 1, 0, *[2] * sides)

    @op.def_decomposition
    def value(a: Tensor, kept: Tensor, *parts: Tensor, width: int, options: Options) -> Sequence[Tensor]:
        values, *vectors = _selected(kept, Spectrum.of(parts), width)
        return _diagonal(values, a), *vectors

    @op.def_jvp
    def jvp(
        tangents: Tangents, results: Sequence[Tensor], *operands: Tensor, width: int, options: Options
    ) -> Tangents:
        """With u^H du = v^H dv = 0, the tangent of u^H a v is u^H da v."""
        (core, *vectors), (a, kept, *parts) = results, operands
        space = Subspace(a, core, kept, Spectrum.of(parts), vectors)
        drives = [guard(x, space.split(), split_cut(options.name)) for x in images(tangents[0], vectors)]
        return vectors[0].mH @ drives[0], *space.outward(drives, options)

    return op


_PAIRS = {sides: _define_pairs(sides) for sides in (1, 2)}
_SPANS = {sides: _define_span(sides) for sides in (1, 2)}


@_discarded.def_jvp
def _discarded_jvp(tangents: Tangents, weight: Tensor, a: Tensor, v: Tensor, _: Tensor) -> Tensor:
    """The kept vectors make the weight stationary, so their own tangent adds nothing."""
    rest = a - (a @ v) @ v.mH
    return 2 * pb.sum((rest.conj() * tangents[0]).real, axis=(-2, -1))


_discarded.def_decomposition(lambda a, v, weight: weight)


def _unlisted(a: Tensor, spectrum: Spectrum, options: Options) -> Tensor | float:
    """What the sum of the squares of the values of `spectrum` lacks, in units of the largest."""
    if options.iteration is None:
        return 0.0
    count, top = options.iteration.wanted, nonzero(largest(spectrum.values))
    values, complete, bases = spectrum.first(count)
    rest = (a.detach() - (bases[0] * row(values)) @ bases[-1].mH) / column(top)
    spare = pb.sum(pb.square(spectrum.values[..., count:] / top), axis=-1)
    return column(pb.where(complete, 0, pb.sum((rest * rest.conj()).real, axis=(-2, -1)) - spare))


def kept_span(a: Tensor, spectrum: Spectrum, kept: Tensor, width: int, options: Options) -> Sequence[Tensor]:
    """`width` columns that span the `kept` vectors of `a`, on each of its sides."""
    return _SPANS[len(spectrum.bases)](a, kept, *spectrum.parts, width=width, options=options)[1:]


def kept_by(cut: Cut, a: Tensor, spectrum: Spectrum, options: Options) -> Tensor:
    """Which values of `a` the cut keeps."""
    return cut.kept(abs(spectrum.values), lambda: _unlisted(a, spectrum, options))


def truncate(a: Tensor, kind: Kind, cut: Cut, options: Options) -> Truncation:
    """What `cut` keeps of the spectrum of `a`."""
    spectrum = leading(options.name, a, kind, options.iteration)
    kept = kept_by(cut, a, spectrum, options)
    count = pb.sum(kept, axis=-1)
    op = _PAIRS[len(spectrum.bases)]
    values, *vectors = op(a, kept, *spectrum.parts, width=cut.width(count), options=options)
    weight = pb.sum(pb.where(kept, 0, pb.square(spectrum.values)), axis=-1)
    if options.iteration:
        top = largest(spectrum.values)
        weight = weight + (_unlisted(a, spectrum, options) * top * top)[..., 0]
    return Truncation(values, vectors, _discarded(a, vectors[-1], weight), count)
