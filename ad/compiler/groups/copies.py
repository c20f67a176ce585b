"""Data that only moves, as tables of strided copies.

Between two products, a program over blocks cuts them up, reshapes and transposes the parts, and joins them
again. All that is one copy for each part, from a view of a buffer to a view of another. The views that are
read follow forwards from slices, and those that are written backwards from concatenations. One kernel then
serves every shape, where the fuser would write one for each way of joining.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pullback.compiler.groups.limits import MAX_BUFFERS, GroupTarget
from pullback.compiler.groups.ops import Piece, copies
from pullback.compiler.groups.strides import Strided, in_step
from pullback.core.dtypes import is_inexact
from pullback.core.program import Atom, Equation, Literal, Program, Var
from pullback.ops import assemble, scalar, views
from pullback.ops.elementwise import Elementwise
from pullback.ops.reduce import Reduction

_FLIPS = {scalar.negative: (True, True), scalar.conj: (False, True)}
_NO_FLIPS = False, False
_VIEWS = frozenset([views.reshape, views.transpose, views.slice_, views.broadcast, *_FLIPS])
_MOVES = _VIEWS | {assemble.concatenate, assemble.unslice}


class _View(NamedTuple):
    """A value, as elements of `base`."""

    base: Atom
    at: Strided
    flips: tuple[bool, bool] = _NO_FLIPS


class _Write(NamedTuple):
    """A value that is to be put at some places of a result."""

    atom: Atom
    at: Strided
    flips: tuple[bool, bool] = _NO_FLIPS
    adds_zero: bool = False


class _Row(NamedTuple):
    """A value that is its `parts` side by side, each with its start. The rest is zero."""

    axis: int
    parts: Sequence[tuple[int, Atom]]
    adds_zero: bool


def _both(a: tuple[bool, bool], b: tuple[bool, bool]) -> tuple[bool, bool]:
    return a[0] != b[0], a[1] != b[1]


def _is_zero(atom: Atom) -> bool:
    """Whether it is the literal 0.0, and not -0.0."""
    return isinstance(atom, Literal) and not any(atom.key[1])


def _is_fusible(equation: Equation) -> bool:
    op = equation.op
    return isinstance(op, Elementwise | Reduction) or op in _MOVES or op in (views.lookup, views.iota)


class _Moves:
    """What a program's values are made of."""

    def __init__(self, program: Program) -> None:
        self.makers: dict[Atom, Equation] = {var: e for e in program.equations for var in e.outputs}
        self.uses = Counter([*program.outputs, *(x for e in program.equations for x in e.inputs)])
        self.views: dict[Atom, _View] = {}
        self.sums: set[Atom] = set()  # of written slices and nothing else
        self.levels: dict[Atom, int] = {}  # the most ops on a way to the value that do more than move data
        for equation in program.equations:
            op, inputs, outputs, _ = equation
            if op is assemble.unslice or (op is scalar.add and all(map(self.is_term, inputs))):
                self.sums.add(outputs[0])
            elif op in _VIEWS and outputs[0].spec.size and (view := self.through(equation)):
                self.views[outputs[0]] = view
            level = max([self.levels.get(x, 0) for x in inputs], default=0) + (not self.only_moves(equation))
            self.levels.update(dict.fromkeys(outputs, level))

    def is_term(self, atom: Atom) -> bool:
        return atom in self.sums and self.uses[atom] == 1

    def only_moves(self, equation: Equation) -> bool:
        if equation.op is scalar.add:
            return equation.outputs[0] in self.sums or _is_zero(equation.inputs[1])
        return equation.op in _MOVES

    def view(self, atom: Atom) -> _View:
        return self.views.get(atom) or _View(atom, Strided.dense(atom.spec.shape))

    def through(self, equation: Equation) -> _View | None:
        op, (x,), _, params = equation
        base, at, flips = self.view(x)
        if op in _FLIPS:
            return _View(base, at, _both(flips, _FLIPS[op]))
        if op is views.reshape:
            reshaped = at.reshaped(params["shape"])
            return _View(base, reshaped, flips) if reshaped else None
        if op is views.transpose:
            return _View(base, at.transposed(params["axes"]), flips)
        if op is views.slice_:
            return _View(base, at.sliced(params["starts"], params["steps"], params["shape"]), flips)
        return _View(base, at.broadcast(params["shape"]), flips)

    def row(self, equation: Equation) -> _Row | None:
        op, inputs, (var, *_), params = equation
        if op is assemble.concatenate:
            axis = params["axis"]
            starts = [at[axis] for at in assemble.part_starts([x.spec for x in inputs], axis)]
            return _Row(axis, [(at, x) for at, x in zip(starts, inputs) if x.spec.size], False)
        if var not in self.sums:
            return None
        terms, pending = [], [equation]
        while pending:
            if (term := pending.pop()).op is scalar.add:
                pending += map(self.makers.__getitem__, term.inputs)
            else:
                terms.append(term)
        return _written_row(terms, var)

    def pieces(self, var: Var) -> Iterator[tuple[_View, _Write]]:
        """The copies that make `var`."""
        zero = Literal(np.zeros((), var.spec.dtype), var.spec.with_shape(()))
        pending = [_Write(var, Strided.dense(var.spec.shape))]
        while pending:
            write, is_shared = pending.pop(), False
            while equation := self.makers.get(write.atom):
                is_shared |= write.atom is not var and self.uses[write.atom] > 1
                if not (earlier := _undone(equation, write)):
                    break
                write = earlier
            row = self.row(equation) if equation and not is_shared else None
            if not row or (row.adds_zero and any(write.flips)):
                yield self.view(write.atom), write
                continue
            adds_zero, end, length = write.adds_zero or row.adds_zero, 0, write.at.shape[row.axis]
            for start, part in [*row.parts, (length, None)]:
                if start > end:
                    gap = write.at.span(row.axis, end, start - end)
                    yield _View(zero, Strided.dense(()).broadcast(gap.shape)), write._replace(at=gap)
                if part:
                    end = start + part.spec.shape[row.axis]
                    at = write.at.span(row.axis, start, end - start)
                    pending.append(_Write(part, at, write.flips, adds_zero))


def _written_row(terms: Sequence[Equation], var: Var) -> _Row | None:
    """The sum of written slices, if they lie side by side along one axis."""
    shape, parts = var.spec.shape, [term.inputs[0] for term in terms]
    cut = {axis for x in parts for axis, size in enumerate(x.spec.shape) if size != shape[axis]}
    dense = all(set(term.params["steps"]) == {1} and term.outputs[0].spec == var.spec for term in terms)
    if not dense or len(cut) != 1 or not all(x.spec.size for x in parts):
        return None
    (axis,) = cut
    placed = sorted(zip((term.params["starts"][axis] for term in terms), parts), key=lambda pair: pair[0])
    apart = all(at + x.spec.shape[axis] <= later for (at, x), (later, _) in itertools.pairwise(placed))
    return _Row(axis, placed, adds_zero=len(terms) > 1) if apart else None


def _undone(equation: Equation, write: _Write) -> _Write | None:
    """The same write in terms of the operand, if the op only rearranges that or changes its signs."""
    op, inputs, _, params = equation
    if op is views.reshape:
        at = write.at.reshaped(inputs[0].spec.shape)
        return _Write(inputs[0], at, write.flips, write.adds_zero) if at else None
    if op is views.transpose:
        inverse = sorted(range(len(params["axes"])), key=params["axes"].__getitem__)
        return _Write(inputs[0], write.at.transposed(inverse), write.flips, write.adds_zero)
    if op in _FLIPS:
        return write._replace(atom=inputs[0], flips=_both(write.flips, _FLIPS[op]))
    if op is scalar.add and _is_zero(inputs[1]) and not any(write.flips):
        return write._replace(atom=inputs[0], adds_zero=True)
    return None


def _as_copies(var: Var, pairs: Sequence[tuple[_View, _Write]]) -> Equation:
    sources: dict[Atom, int] = {}
    pieces = []
    for view, write in pairs:
        source, target = in_step(view.at, write.at)
        number, flips = sources.setdefault(view.base, len(sources)), _both(view.flips, write.flips)
        pieces.append(Piece(number, *source, target.start, target.strides, flips, write.adds_zero))
    return Equation(copies, tuple(sources), (var,), {"pieces": tuple(pieces), "result": var.spec})


def tabulate_copies(program: Program, target: GroupTarget) -> Program:
    """An equal program in which small values that must be stored, and are only moved data, are `copies`.

    That is done where many such copies are independent, and takes no arithmetic out of a fused kernel.
    """
    limits = target.groups
    if not limits.elements or sum(e.op in _MOVES for e in program.equations) < limits.min_pieces:
        return program
    moves, stored, read = _Moves(program), set(program.outputs), set[Atom]()
    found: dict[Var, Equation] = {}
    for equation in reversed(program.equations):
        op, inputs, outputs, _ = equation
        if not _is_fusible(equation):
            stored.update(inputs)
            continue
        var = outputs[0]
        if var not in stored and var not in read:
            continue
        must_store = var in stored or (op is assemble.concatenate and len(inputs) > target.max_parts)
        suits = is_inexact(var.spec.dtype) and 0 < var.spec.size <= limits.elements
        if op is views.reshape and must_store:
            stored.update(inputs)
        elif must_store and suits and (made := _tabulated(moves, equation, target)):
            found[var] = made
            stored.update(made.inputs)
        else:
            read.update(inputs)

    by_level = defaultdict[int, list[Equation]](list)
    for var, made in found.items():
        by_level[moves.levels[var]].append(made)
    chosen = {
        made.outputs: made
        for level in by_level.values()
        if len(level) > 1 and sum(len(made.params["pieces"]) for made in level) >= limits.min_pieces
        for made in level
    }
    if not chosen:
        return program
    equations = [chosen.get(equation.outputs, equation) for equation in program.equations]
    return Program(program.inputs, program.constants, equations, program.outputs).pruned()


def _tabulated(moves: _Moves, equation: Equation, target: GroupTarget) -> Equation | None:
    var = equation.outputs[0]
    if not moves.only_moves(equation):
        return None
    pairs = list(moves.pieces(var))
    makers = [moves.makers.get(view.base) for view, _ in pairs]
    computes = any(maker and _is_fusible(maker) and not moves.only_moves(maker) for maker in makers)
    if pairs[0][0].base is var or len(pairs) > MAX_BUFFERS or (computes and len(pairs) <= target.max_parts):
        return None
    return _as_copies(var, pairs)
