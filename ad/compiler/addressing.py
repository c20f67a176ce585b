"""Which element of a value each point of a kernel's iteration space reads."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from pullback.core.program import Atom, Equation
from pullback.core.spec import Shape, dense_strides
from pullback.ops import views


class Affine(NamedTuple):
    """`offset`, plus each dimension's index times its coefficient in `terms`."""

    offset: int = 0
    terms: tuple[tuple[int, int], ...] = ()


Index: TypeAlias = tuple[Affine, ...]  # along each axis of a value
ZERO = Affine()


def combine(parts: Iterable[Affine], weights: Iterable[int], offset: int = 0) -> Affine:
    """The weighted sum of `parts`, plus `offset`."""
    terms: dict[int, int] = {}
    for part, weight in zip(parts, weights):
        offset += part.offset * weight
        for dim, coefficient in part.terms:
            terms[dim] = terms.get(dim, 0) + coefficient * weight
    return Affine(offset, tuple(sorted(terms.items())))


def flat(index: Index, shape: Shape) -> Affine:
    """The position in a dense buffer."""
    return combine(index, dense_strides(shape))


def along(shape: Shape, dims: Iterable[int]) -> Index:
    """The index at which each axis longer than 1 runs along the next of `dims`."""
    given = iter(dims)
    return tuple(ZERO if size == 1 else Affine(0, ((next(given), 1),)) for size in shape)


def bounds(affine: Affine, sizes: Sequence[int]) -> tuple[int, int]:
    """The least and the greatest value, while each dimension runs through its size."""
    reaches = [coefficient * (sizes[dim] - 1) for dim, coefficient in affine.terms]
    return affine.offset + sum(r for r in reaches if r < 0), affine.offset + sum(r for r in reaches if r > 0)


def strays(index: Index, shape: Shape, sizes: Sequence[int]) -> bool:
    """Whether the index leaves the value at some point, as it does in a part of a concatenation."""
    ranges = (bounds(axis, sizes) for axis in index)
    return any(low < 0 or high >= size for (low, high), size in zip(ranges, shape))


def covering(index: Index, shape: Shape, sizes: Sequence[int]) -> list[int] | None:
    """The dimensions over which the index meets each element exactly once, or None if there are none."""
    position, reach = flat(index, shape), 1
    for dim, coefficient in sorted(position.terms, key=lambda term: term[1]):
        if coefficient != reach:
            return None
        reach *= sizes[dim]
    return [dim for dim, _ in position.terms] if reach == math.prod(shape) and not position.offset else None


def broadcast_operand(index: Index, shape: Shape) -> Index:
    """The index in an operand of `shape` that is broadcast to the value at `index`."""
    return tuple(ZERO if size == 1 else a for size, a in zip(shape, index[len(index) - len(shape) :]))


class Window(NamedTuple):
    """A view of `shape` on a buffer. `position` has a dimension for each of its axes."""

    shape: Shape
    position: Affine


def window_on(var: Atom, made_by: Mapping[Atom, Equation]) -> tuple[Atom, Window]:
    """The value that slices, broadcasts and reshapes make `var` from, as far back as that is affine."""
    shape = tuple(size for size in var.spec.shape if size != 1)
    index = along(var.spec.shape, range(len(shape)))
    while var in made_by and (before := through_view(made_by[var], index)) is not None:
        var, index = made_by[var].inputs[0], before
    return var, Window(shape, flat(index, var.spec.shape))


def through_view(equation: Equation, index: Index) -> Index | None:
    """The index in a view's operand, or None if it is not affine."""
    op, shape, params = equation.op, equation.inputs[0].spec.shape, equation.params
    if op is views.broadcast:
        return broadcast_operand(index, shape)
    if op is views.transpose:
        return tuple(index[params["axes"].index(axis)] for axis in range(len(shape)))
    if op is views.slice_:
        return tuple(
            combine([a], [step], start) for a, start, step in zip(index, params["starts"], params["steps"])
        )
    # A reshape is affine where it splits the operand's axes, and not where it merges them.
    parts = [(a, size) for a, size in zip(index, params["shape"]) if size != 1]
    result = []
    for size in shape:
        count = 0
        while math.prod(part[1] for part in parts[:count]) < size:
            count += 1
        taken, parts = parts[:count], parts[count:]
        if math.prod(part[1] for part in taken) != size:
            return None
        result.append(flat(tuple(part[0] for part in taken), tuple(part[1] for part in taken)))
    return tuple(result)
