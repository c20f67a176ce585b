"""The op that takes a large state through a chain of small operators, a tile at a time.

Only the compiler makes it, from contractions that are differentiated and batched already.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from pullback.core.dtypes import INEXACT
from pullback.core.primitive import MultiPrimitive
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.ops import core
from pullback.ops.contract import contract
from pullback.ops.gemm import Axis, Conj
from pullback.ops.views import reshaped

# (state, *operands, stages, tile, results). Stages take the operands, and give the results, in order.
gate_chain = core.add(MultiPrimitive("gate_chain", dtypes=INEXACT))
gate_chain.def_infer(lambda *operands, stages, tile, results: results)


class Kind(enum.IntEnum):
    APPLY = 0  # takes a gate: `state[..., t, ...] = sum(gate[t, s] * state[..., s, ...])`
    OVERLAP = (
        1  # takes a second state, and gives `small[t, s] = sum(state[..., s, ...] * second[..., t, ...])`
    )
    KEEP = 2  # gives the state


class Wire(NamedTuple):
    """An axis of the state, with the strides of its indices `t` and `s` in the small tensor."""

    size: int
    stride: int
    of_t: int
    of_s: int


class Stage(NamedTuple):
    """`wires` are innermost first. `conj` is for the state, and then for the operand."""

    kind: Kind
    wires: tuple[Wire, ...] = ()
    conj: Conj = (False, False)

    @property
    def size(self) -> int:
        """The side of the small tensor, as a matrix."""
        return math.prod([wire.size for wire in self.wires])


class Tile(NamedTuple):
    """The axes of a state, innermost first: those that a tile spans, and those that count the tiles."""

    inside: tuple[Axis, ...]
    outside: tuple[Axis, ...]

    def stride(self, wire: Wire) -> int:
        """Of a wire within the tile, once that is packed."""
        packed = 1
        for size, (stride,) in self.inside:
            if wire.stride < stride * size:
                return packed * wire.stride // stride
            packed *= size
        raise AssertionError("a tile spans the wires of all its stages")


def choose_tile(wires: Iterable[Wire], size: int, run: int, least: int, most: int) -> Tile | None:
    """A tile of up to `most` elements that spans the wires, if a state of `size` has one.

    It has runs of `run` consecutive elements, and grows towards `least` elements while it can.
    """
    spans = {(wire.stride, wire.stride * wire.size) for wire in wires}
    cuts = list(itertools.pairwise(sorted({1, size}.union(*spans))))
    if any(high % low for low, high in cuts):
        return None
    widths = [high // low if any(a <= low < b for a, b in spans) else 1 for low, high in cuts]
    inside: list[Axis] = []
    outside: list[Axis] = []
    for i, (low, high) in enumerate(cuts):
        others, whole = math.prod(widths) // widths[i], high // low
        if widths[i] < whole:
            needed = 1 if outside else min(whole, -(-run // low))
            fitting = [w for w in range(needed, min(whole, most // others) + 1) if not whole % w]
            if not fitting:
                return None
            widths[i] = next((w for w in fitting if w * others >= least), fitting[-1])
        _extend(inside, widths[i], low)
        _extend(outside, whole // widths[i], low * widths[i])
    return Tile(tuple(inside), tuple(outside)) if math.prod(widths) <= most else None


def _extend(axes: list[Axis], size: int, stride: int) -> None:
    if axes and axes[-1].size * axes[-1].strides[0] == stride:
        axes[-1] = Axis(axes[-1].size * size, axes[-1].strides)
    elif size > 1:
        axes.append(Axis(size, (stride,)))


@gate_chain.def_decomposition
def by_contractions(
    state: Tensor, *operands: Tensor, stages: Sequence[Stage], tile: Tile, results: Sequence[Spec]
) -> list[Tensor]:
    given, made = iter(operands), list[Tensor]()
    for kind, wires, conj in stages:
        if kind is Kind.KEEP:
            made.append(state)
            continue
        shape, before, after = list[int](), list[Hashable](), list[Hashable]()
        small, covered = list[tuple[int, int, Hashable]](), state.size
        for i, (size, stride, of_t, of_s) in enumerate(reversed(wires)):
            shape += covered // (size * stride), size
            before += ("gap", i), ("s", i)
            after += ("gap", i), ("t", i)
            small += (of_t, size, ("t", i)), (of_s, size, ("s", i))
            covered = stride
        state, before, after = reshaped(state, [*shape, covered]), [*before, "rest"], [*after, "rest"]
        _, sides, labels = zip(*sorted(small, reverse=True))
        if kind is Kind.APPLY:
            state = contract(state, reshaped(next(given), sides), (before, labels, after), conj)
        else:
            made.append(contract(state, reshaped(next(given), state.shape), (before, after, labels), conj))
    return [reshaped(y, spec.shape) for y, spec in zip(made, results, strict=True)]
