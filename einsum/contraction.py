"""A network with a path: what it computes, and what that costs."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import pullback as pb
from pullback.einsum.notation import Network, Term
from pullback.einsum.paths import result_labels
from pullback.einsum.search import Pairs
from pullback.extend import contract, is_inexact


@dataclass(frozen=True)
class Contraction:
    """A function from the network's tensors to a tuple of its one result. Costs are in elements."""

    network: Network
    pairs: Pairs

    @functools.cached_property
    def labels(self) -> list[Term]:
        """Of each operand once it is reduced, and then of each step's result."""
        return [*result_labels(self.network, self.pairs)[:-1], self.network.output]

    @functools.cached_property
    def steps(self) -> list[tuple[Term, Term, Term]]:
        results = self.labels[len(self.network.terms) :]
        return [(self.labels[i], self.labels[j], out) for (i, j), out in zip(self.pairs, results)]

    def __call__(self, *operands: pb.Tensor) -> tuple[pb.Tensor]:
        live = dict(enumerate(map(_reduced, operands, self.network.terms, self.labels)))
        for number, ((i, j), labels) in enumerate(zip(self.pairs, self.steps), len(operands)):
            live[number] = contract(live.pop(i), live.pop(j), labels)
        return (live.popitem()[1],)

    @functools.cached_property
    def made(self) -> list[int]:
        """The size of each tensor in `labels`, or 0 for an operand that is used as it is."""
        given = itertools.chain(self.network.terms, itertools.repeat(None))
        return [0 if term == kept else self.network.size(kept) for kept, term in zip(self.labels, given)]

    @functools.cached_property
    def peak(self) -> int:
        """The most that the result and the intermediates hold at one time."""
        count = len(self.network.terms)
        peak = live = sum(self.made[:count])
        for (i, j), size in zip(self.pairs, self.made[count:]):
            peak = max(peak, live + size)
            live += size - self.made[i] - self.made[j]
        return peak

    def step_flops(self) -> list[int]:
        """For each step its multiplications, and as many additions if it sums."""
        spaces = [({*left, *right}, out) for left, right, out in self.steps]
        return [self.network.size(space) * (1 + (len(space) > len(out))) for space, out in spaces]


def _reduced(x: pb.Tensor, term: Term, wanted: Term) -> pb.Tensor:
    """`x` with the labels `wanted`, by diagonals, sums and a transpose."""
    if term == wanted:
        return x
    diagonals, summed, order = _reduction(term, wanted)
    for axes, count in diagonals:
        x = pb.transpose(x, axes) if axes else x
        *rest, size = x.shape[: x.ndim - count + 1]
        x = pb.reshape(x, (*rest, size**count))[..., :: (size**count - 1) // (size - 1) if size > 1 else 1]
    if summed and is_inexact(x.dtype):
        x = pb.sum(x, summed)
    elif summed:
        x = pb.sum(x, summed) != 0 if x.dtype == pb.bool else pb.sum(x, summed, x.dtype)
    return pb.transpose(x, order) if order else x


class _Reduction(NamedTuple):
    """The steps of `_reduced`. An order of axes is empty if it moves none."""

    diagonals: list[tuple[Term, int]]  # the order that puts a repeated label last, and its count
    summed: Term
    order: Term


@functools.lru_cache(1024)
def _reduction(term: Term, wanted: Term) -> _Reduction:
    def moving(axes: list[int]) -> Term:
        return () if axes == sorted(axes) else tuple(axes)

    diagonals = []
    for label in dict.fromkeys(term):
        if (count := term.count(label)) > 1:
            diagonals.append((moving(sorted(range(len(term)), key=lambda axis: term[axis] == label)), count))
            term = (*(k for k in term if k != label), label)
    summed = tuple(axis for axis, label in enumerate(term) if label not in wanted)
    left = [label for label in term if label in wanted]
    return _Reduction(diagonals, summed, moving([left.index(label) for label in wanted]))
