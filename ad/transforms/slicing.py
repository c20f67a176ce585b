"""Loops over slices of tensors, and the sum of what a program gives for each."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

import pullback.arrays as xp
from pullback.core.devices import following
from pullback.core.dtypes import bool_, is_inexact, traits
from pullback.core.program import Program
from pullback.core.spec import Shape, Spec
from pullback.core.tensor import Tensor
from pullback.ops import views
from pullback.ops.assemble import coordinate
from pullback.ops.gather import SHORT_SUM
from pullback.transforms.loops import fori_loop

Cut = tuple[int | None, ...]  # for each axis of a tensor, the loop that it follows, or None if it stays whole


@dataclass(frozen=True)
class Slicing:
    """Loops of these `sizes`, and how they cut a program's inputs and outputs.

    An output is summed over the loops that do not cut it.
    """

    sizes: Shape
    inputs: tuple[Cut, ...]
    outputs: tuple[Cut, ...]

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    def parts(self, operands: Sequence[Spec]) -> list[Spec]:
        """The specs of one slice of each operand."""
        pairs = zip(operands, self.inputs)
        return [x.with_shape(n for n, loop in zip(x.shape, cut) if loop is None) for x, cut in pairs]

    def results(self, program: Program) -> list[Spec]:
        """The specs of the whole results."""
        specs = []
        for part, cut in zip(program.output_specs, self.outputs):
            kept = iter(part.shape)
            specs.append(part.with_shape(next(kept) if loop is None else self.sizes[loop] for loop in cut))
        return specs

    def total(
        self,
        program: Program,
        operands: Sequence[Tensor],
        starts: Sequence[Tensor | int],
        pieces: Container[int] = (),
    ) -> list[Tensor]:
        """The results, with the slices taken in order. Each loop reads the operands from its start on.

        The operands whose numbers are among `pieces` begin at those starts.
        """
        specs = self.results(program)

        def step(number: Tensor, sums: list[Tensor]) -> list[Tensor]:
            at = [number // math.prod(self.sizes[i + 1 :]) % size for i, size in enumerate(self.sizes)]
            read = [i + start for i, start in zip(at, starts)]
            pairs = enumerate(zip(operands, self.inputs))
            parts = program.evaluate(*(_take(x, cut, at if i in pieces else read) for i, (x, cut) in pairs))
            return [_add(*triple, at) for triple in zip(sums, parts, self.outputs)]

        with following(operands):
            if not self.count:
                return [*map(views.zeros, specs)]
            sums = fori_loop(0, self.count, step, [*map(self._empty_sum, specs, self.outputs)])
            return [total.astype(spec.dtype) for total, spec in zip(sums, specs)]

    def _empty_sum(self, spec: Spec, cut: Cut) -> Tensor:
        if not is_inexact(spec.dtype):
            return views.zeros(spec)
        terms = math.prod(size for loop, size in enumerate(self.sizes) if loop not in cut)
        dtype = traits(spec.dtype).accumulates_in if terms > SHORT_SUM else spec.dtype
        return views.broadcast(-views.literal(0, dtype), shape=spec.shape)  # adding to -0.0 changes no sign


def _take(x: Tensor, cut: Cut, at: Sequence[Tensor]) -> Tensor:
    for axis, loop in reversed(list(enumerate(cut))):
        if loop is not None:
            x = xp.take(x, at[loop], axis=axis, mode="clip")
    return x


def _add(total: Tensor, part: Tensor, cut: Cut, at: Sequence[Tensor]) -> Tensor:
    """`total` with `part` added to one slice."""
    places = {axis: at[loop] for axis, loop in enumerate(cut) if loop is not None}
    if not places:
        return total + part
    if max(places) < len(places):  # the slice is one run of memory
        return total.at[tuple(places.values())].add(part)  # type: ignore[no-any-return]
    inside = views.literal(True, bool_)  # as a selection, this is one pass that needs no transposed copy
    for axis, place in places.items():
        inside = inside & (coordinate(total.shape, axis) == place)
    shape = [1 if axis in places else size for axis, size in enumerate(total.shape)]
    return xp.where(inside, total + views.reshaped(part, shape), total)
