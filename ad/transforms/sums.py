"""Adding up cotangents: accurately, and at the cost of what was read and not of what it was read from.

The cotangent of `v[i]` is as large as `v`, and nearly all zeros. So it stays a *piece*, a few values with
their places, until many pieces can be added at once.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from pullback.core.devices import following
from pullback.core.dtypes import int64
from pullback.core.program import Atom, Equation, Literal, Program
from pullback.core.spec import Shape, Spec, dense_strides
from pullback.core.tensor import Tensor
from pullback.ops import scalar, views
from pullback.ops.assemble import concatenate, resized, unslice
from pullback.ops.elementwise import add_tangents
from pullback.ops.gather import scatter_add
from pullback.ops.higher_order import closed_program, per_program
from pullback.transforms.masks import Mask, cut, partition, without_none

BLOCK = 32  # terms that are added, or joined, in one run. Rounding errors grow with this, not with the count
_SMALL = 256  # elements, below which a whole tensor costs no more than an op's overhead
_SPARSE = 8  # a piece has at most this fraction of the elements, so the whole costs 8 times as much at most
_FEW = 8  # pieces, up to which each is added by itself: as slices they fuse with their neighbours


def is_sparse(part: Spec, whole: Spec) -> bool:
    """Whether the cotangent of a `part` that is read from the `whole` is worth keeping as a piece."""
    return whole.size >= _SMALL and 0 < part.size * _SPARSE <= whole.size


class Scattered(NamedTuple):
    """The cotangent of a gather: `updates`, at `index` along `axis` of zeros that have this `shape`."""

    updates: Tensor
    at: Tensor
    axis: int
    shape: Shape
    unique: bool = False

    def onto(self, total: Tensor | None) -> Tensor:
        updates = self.updates if total is None else self.updates.astype(total.dtype)
        base = views.zeros(updates.spec.with_shape(self.shape)) if total is None else total
        return scatter_add(
            self.at, views.reshaped(base, self.shape), updates, axis=self.axis, unique=self.unique
        )


class Placed(NamedTuple):
    """The cotangent of a slice: `updates`, from `starts` in `steps` of zeros that have this `shape`."""

    updates: Tensor
    starts: Shape
    steps: Shape
    shape: Shape

    def onto(self, total: Tensor | None) -> Tensor:
        whole = self.updates
        if (whole.shape, set(self.steps)) != (self.shape, {1}):
            whole = unslice(whole, starts=self.starts, steps=self.steps, shape=self.shape)
        return whole if total is None else views.reshaped(total, self.shape) + whole


def _scattered(slices: Sequence[Placed]) -> Scattered:
    """Slices that differ only in their starts: along the one axis that is cut, or into the flat whole."""
    updates, _, steps, shape = slices[0]
    starts = np.array([piece.starts for piece in slices])
    offsets = [step * np.arange(count) for step, count in zip(steps, updates.shape)]
    axes = [axis for axis, size in enumerate(shape) if (steps[axis], updates.shape[axis]) != (1, size)]
    if len(axes) == 1:
        (axis,) = axes
        at = _index(np.add.outer(starts[:, axis], offsets[axis]), resized((1,) * len(shape), axis, -1))
        return Scattered(_concatenated([piece.updates for piece in slices], axis), at, axis, shape)
    strides = dense_strides(shape)
    places = starts @ strides
    for along, stride in zip(offsets, strides):
        places = np.add.outer(places.ravel(), along * stride)
    flat = views.reshaped(_concatenated([piece.updates for piece in slices], 0), (places.size,))
    return Scattered(flat, _index(places, (-1,)), 0, (math.prod(shape),))


def _index(places: np.ndarray, shape: Shape) -> Tensor:
    array = places.astype(int64, copy=False).reshape(shape)
    return Tensor(array, Spec(array.shape, int64), None)


Piece = Scattered | Placed


class Total:
    """A sum of whole terms and pieces. It is false while it has none."""

    __slots__ = ("_blocks", "_count", "_pending", "_pieces", "shape")

    def __init__(self, shape: Shape, term: Tensor | Piece | None = None) -> None:
        self.shape, self._count, self._pending = shape, 0, 0
        self._blocks: list[Tensor | None] = [None]  # entry k adds up runs of BLOCK**k terms
        self._pieces: list[Piece] = []
        if term is not None:
            self.add(term)

    def __bool__(self) -> bool:
        return bool(self._count or self._pieces)

    @property
    def is_sparse(self) -> bool:
        """Whether it has pieces alone. Then `shape` may be set to any other of the same size."""
        return not self._count

    def add(self, term: Tensor | Piece | Total) -> None:
        if isinstance(term, Tensor):
            self._add_whole(term)
        elif isinstance(term, Total):
            for part in (*without_none(term._blocks), *term._pieces):
                self.add(part)
        else:
            self._pieces.append(term)
            self._pending += term.updates.size
            if len(self._pieces) > _FEW and self._pending >= math.prod(self.shape):
                self._add_whole(self._with_pieces(None))

    def _add_whole(self, term: Tensor) -> None:
        blocks, level = self._blocks, 0
        self._count += 1
        blocks[0] = add_tangents(blocks[0], term)
        while self._count % BLOCK ** (level + 1) == 0:
            if level + 1 == len(blocks):
                blocks.append(None)
            blocks[level], blocks[level + 1] = None, add_tangents(blocks[level + 1], blocks[level])
            level += 1

    def _with_pieces(self, total: Tensor | None) -> Tensor:
        pieces, self._pieces, self._pending = self._pieces, [], 0
        with following([piece.updates for piece in pieces[:1]]):
            if len(pieces) > _FEW:
                pieces = _in_runs(pieces) or pieces
            for piece in pieces if len(pieces) <= _FEW else _joined(pieces):
                total = views.reshaped(piece.onto(total), self.shape)
        assert total is not None
        return total

    def value(self) -> Tensor:
        return self._with_pieces(add_tangents(*self._blocks))


def _in_runs(pieces: Sequence[Piece]) -> list[Piece] | None:
    """The same sum in few pieces, if these are slices that lie side by side along one axis."""
    slices = sorted((piece for piece in pieces if isinstance(piece, Placed)), key=lambda piece: piece.starts)
    shape, dtype = pieces[0].shape, pieces[0].updates.dtype
    alike = all((p.shape, set(p.steps), p.updates.dtype) == (shape, {1}, dtype) for p in slices)
    if len(slices) < len(pieces) or not alike:
        return None
    cut = {axis for p in slices for axis, size in enumerate(p.updates.shape) if size != shape[axis]}
    if len(cut) != 1:
        return None
    (axis,), runs, end = cut, list[list[Placed]](), None
    for piece in slices:
        if piece.starts[axis] != end:
            runs.append([])
        runs[-1].append(piece)
        end = piece.starts[axis] + piece.updates.shape[axis]
    if len(runs) > _FEW:
        return None
    return [run[0]._replace(updates=_concatenated([p.updates for p in run], axis)) for run in runs]


def _joined(pieces: Sequence[Piece]) -> list[Scattered]:
    """The same sum, with one piece for all that differ only along their axis."""
    slices: defaultdict[Hashable, list[Placed]] = defaultdict(list)
    for piece in pieces:
        if isinstance(piece, Placed):
            slices[piece.updates.spec, piece.steps, piece.shape].append(piece)
    groups: defaultdict[Hashable, list[Scattered]] = defaultdict(list)
    for part in (*map(_scattered, slices.values()), *(p for p in pieces if isinstance(p, Scattered))):
        groups[part.axis, part.shape, resized(part.at.shape, part.axis)].append(part)
    joined = []
    for parts in groups.values():
        axis, shape = parts[0].axis, parts[0].shape
        updates, at = (_concatenated(column, axis) for column in zip(*((p.updates, p.at) for p in parts)))
        joined.append(Scattered(updates, at, axis, shape))
    return joined


def _concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) > 1 and all(
        type(x) is Tensor and x.engine is None for x in parts
    ):  # indices that were made on the host
        array = np.concatenate([x.data for x in parts], axis)
        return Tensor(array, Spec(array.shape, array.dtype), None)
    while len(parts) > 1:  # in blocks, so that few signatures occur
        parts = [concatenate(*parts[i : i + BLOCK], axis=axis) for i in range(0, len(parts), BLOCK)]
    return parts[0]


# The same, for the backward program of a loop or a branch


class Site(NamedTuple):
    """Where a piece that a program gives belongs: in which of its former outputs, and as `Scattered` says."""

    output: int
    axis: int
    shape: Shape


class Separated(NamedTuple):
    """A program that gives its whole outputs, and then the updates and the index for each of the `sites`."""

    program: Program
    sites: tuple[Site, ...]

    @property
    def piece_specs(self) -> Sequence[Spec]:
        specs = self.program.output_specs
        return specs[len(specs) - 2 * len(self.sites) :]

    def pieces(self, values: Sequence[Tensor]) -> list[Scattered]:
        """From the program's last outputs."""
        pairs = zip(values[::2], values[1::2], self.sites, strict=True)
        return [Scattered(updates, at, site.axis, site.shape) for updates, at, site in pairs]


@per_program
def _sums_of_pieces(program: Program) -> list[list[Equation] | None]:
    """For each output that is a sum of pieces alone, the equations that place them."""
    uses = Counter([*program.outputs, *(atom for equation in program.equations for atom in equation.inputs)])
    found: dict[Atom, list[Equation]] = {}
    for equation in program.equations:
        op, inputs = equation.op, equation.inputs
        if op.multiple:
            continue
        (result,), own, summands = equation.outputs, [], inputs
        if op is views.broadcast and isinstance(inputs[0], Literal) and not inputs[0].value:
            summands = ()
        elif op is unslice and is_sparse(inputs[0].spec, result.spec):
            own, summands = [equation], ()
        elif op is scatter_add and is_sparse(inputs[2].spec, result.spec):
            own, summands = [equation], inputs[1:2]
        elif op is not scalar.add and op is not views.reshape:
            continue
        # A sum with two readers would be listed twice, and a chain of those exponentially often.
        if all(
            x in found and x.spec.size == result.spec.size and (uses[x] == 1 or not found[x])
            for x in summands
        ):
            found[result] = [*(placing for x in summands for placing in found[x]), *own]
    return [found.get(atom) for atom in program.outputs]


def sparse_outputs(program: Program) -> Mask:
    """Which outputs are large, and are sums of pieces alone, or zeros."""
    pairs = zip(program.output_specs, _sums_of_pieces(program))
    return tuple(placings is not None and y.size >= _SMALL for y, placings in pairs)


@per_program
def separated(program: Program, sparse: Mask) -> Separated:
    """The program with pieces in place of its `sparse` outputs, which are among `sparse_outputs`."""
    if not any(sparse):
        return Separated(program, ())
    whole, sums = partition(program.outputs, sparse).rest, _sums_of_pieces(program)
    placings = [(i, equation) for i, marked in enumerate(sparse) if marked for equation in sums[i] or ()]
    parts = [
        atom for _, e in placings for atom in (e.inputs if e.op is unslice else (e.inputs[2], e.inputs[0]))
    ]
    inner = Program(program.inputs, program.constants, program.equations, [*whole, *parts]).pruned()
    sites = []

    def apart(*inputs: Tensor) -> list[Tensor]:
        results, rest = map(list, cut(inner.evaluate(*inputs), len(whole)))
        values = iter(rest)
        for output, (op, _, (result,), params) in placings:
            if op is unslice:
                piece = _scattered([Placed(next(values), **params)])
            else:
                piece = Scattered(next(values), next(values), params["axis"], result.spec.shape)
            sites.append(Site(output, piece.axis, piece.shape))
            results += piece.updates, piece.at
        return results

    return Separated(closed_program(apart, program.input_specs), tuple(sites))
