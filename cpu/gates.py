"""Native code for `gate_chain`. Each element of a vector belongs to another tile, so no stage mixes lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.core.dtypes import Array, DType, int32, int64, is_complex, real_of
from pullback.core.spec import Spec
from pullback.cpu.assembler import Address, Argument, Assembler, Routine, task_count
from pullback.cpu.ir import Builder, Pointer, Value
from pullback.cpu.machine import vector_lanes
from pullback.cpu.numbers import elements
from pullback.cpu.packed import Dot, add_slices, exchanged, joined, signed
from pullback.ops.gates import Kind, Stage, Tile
from pullback.ops.gemm import Axis, extent, offsets

_USUAL_SIDES = {2, 4}  # which always get code, so that one kernel serves a whole circuit of qubits
_HEAD = 7  # arguments ahead of those of the stages


class _Record(NamedTuple):
    """The arguments of one stage."""

    kind: int
    size: int
    state_sign: int  # of its imaginary parts
    operand_sign: int
    table: Argument  # see `_table`
    operand: Argument  # or the result that keeps the state
    partial: Argument  # an overlap's sums for each tile


def _table(stage: Stage, tile: Tile) -> Array:
    """A fibre's members in the tile, their `t` and their `s` in the small tensor, and each fibre's start.

    A fibre is the elements that differ only on the stage's wires.
    """
    wires = [Axis(wire.size, (tile.stride(wire), wire.of_t, wire.of_s)) for wire in stage.wires]
    starts = np.arange(extent(tile.inside))
    for size, (stride, _, _) in wires:
        starts = starts[starts // stride % size == 0]
    return np.concatenate([*(offsets(wires, i) for i in range(3)), starts], dtype=int32)


def _write(b: Builder, given: Pointer, task: Value, _: Value, dtype: DType, sides: Sequence[int]) -> None:
    """A task takes `share` tiles. Only stages of these `sides` get code."""
    count, tiles, share, stages = (given[i] for i in range(3, _HEAD))
    lanes, fields = vector_lanes(real_of(dtype)), len(_Record._fields)
    tile, abreast = b.array(real_of(dtype), count, lanes), lanes // (1 + is_complex(dtype))
    with b.loop(task * share, (task * share + share).intrinsic("smin", tiles), abreast, once=True) as first:
        numbers = [(first + i).intrinsic("smin", tiles - 1) for i in range(abreast)]  # spare lanes repeat one
        writer = _Writer(b, given, dtype, tile, numbers)
        writer.load(given[0])
        with b.loop(0, stages, once=True) as k:
            kind, size, *signs, table, operand, partial = (
                given[_HEAD + k * fields + i] for i in range(fields)
            )
            with b.when(kind == Kind.KEEP):
                writer.keep(operand)
            for side in sides:
                with b.when((kind == Kind.APPLY) & (size == side)):
                    writer.apply(side, signs[0], signs[1], table, operand)
                with b.when((kind == Kind.OVERLAP) & (size == side)):
                    writer.overlap(side, signs[0], signs[1], table, operand, partial)


class _Writer:
    """Writes the stages, for the tiles with these `numbers`, which lie side by side in `tile`."""

    def __init__(
        self, b: Builder, given: Pointer, dtype: DType, tile: Pointer, numbers: Sequence[Value]
    ) -> None:
        self.b, self.dtype, self.real, self.parts = b, dtype, real_of(dtype), 1 + is_complex(dtype)
        self.tile, self.lanes, self.numbers = tile, tile.lanes, numbers
        self.places, self.count = given[1].pointer(int32), given[3]
        self.origins = [given[2].pointer(int64)[number] for number in numbers]

    def load(self, state: Value) -> None:
        starts = self.starts(state)
        with self.b.loop(0, self.count, once=True) as i:
            self.tile[i] = self.gathered(starts, i)

    def starts(self, state: Value) -> list[Pointer]:
        return [elements(state, self.dtype) + origin for origin in self.origins]

    def gathered(self, starts: Sequence[Pointer], i: Value) -> Value:
        place = self.places[i].astype(int64)
        return joined([start[place] for start in starts])

    def scatter(self, x: Value, targets: Sequence[Pointer], at: Value) -> None:
        for i, target in enumerate(targets):
            target[at] = x.shuffle(range(i * self.parts, (i + 1) * self.parts))

    def keep(self, result: Value) -> None:
        starts = self.starts(result)
        with self.b.loop(0, self.count, once=True) as i:
            self.scatter(self.tile[i], starts, self.places[i].astype(int64))

    def apply(self, side: int, state_sign: Value, gate_sign: Value, address: Value, operand: Value) -> None:
        b, lanes, table = self.b, self.lanes, address.pointer(int32)
        factors, gate = b.array(self.real, side * side * self.parts, lanes), elements(operand, self.dtype)
        with b.loop(0, side * side, once=True) as i:
            entry = gate[(table[side + i // side] + table[2 * side + i % side]).astype(int64)]
            if self.parts == 1:
                factors[i] = entry
            else:  # of an element, and of it with its parts exchanged
                one = b.value(1, self.real)
                flip = joined([one, state_sign.astype(self.real)] * (lanes // 2))
                factors[2 * i] = entry.shuffle([0] * lanes) * flip
                factors[2 * i + 1] = signed(
                    entry.shuffle([1] * lanes) * gate_sign.astype(self.real) * exchanged(flip), -1, 1
                )
        members = [self.tile + table[s].astype(int64) for s in range(side)]
        with b.loop(0, self.count // side, once=True) as fibre:
            start = table[3 * side + fibre].astype(int64)
            xs = [member[start] for member in members]
            terms = [y for x in xs for y in ((x, exchanged(x)) if self.parts > 1 else (x,))]
            for t, member in enumerate(members):
                total = b.value(0, self.real).spread(lanes)
                for s, term in enumerate(terms):
                    total = term.intrinsic("fmuladd", factors[t * len(terms) + s], total)
                member[start] = total

    def overlap(
        self, side: int, state_sign: Value, second_sign: Value, address: Value, operand: Value, partial: Value
    ) -> None:
        b, table, second = self.b, address.pointer(int32), self.starts(operand)
        members = [self.tile + table[s].astype(int64) for s in range(side)]
        sums = [elements(partial, self.dtype) + number * (side * side) for number in self.numbers]
        with b.loop(0, side, once=True) as t:
            row = [start + self.places[table[t].astype(int64)].astype(int64) for start in second]
            dots = [Dot(b, b.value(0, self.real).spread(self.lanes), self.parts > 1) for _ in members]
            with b.loop(0, self.count // side, once=True) as fibre:
                start = table[3 * side + fibre].astype(int64)
                y = self.gathered(row, start)
                for member, dot in zip(members, dots):
                    dot.add(member[start], y)
            for s, dot in enumerate(dots):
                at = (table[side + t] + table[2 * side + s]).astype(int64)
                self.scatter(dot.value(state_sign.astype(self.real), second_sign.astype(self.real)), sums, at)


def _write_total(b: Builder, given: Pointer, _: Value, __: Value, real: DType) -> None:
    partial, out, size = given[0].pointer(real), given[1].pointer(real), given[2]
    with b.loop(0, size) as i:
        out[i] = add_slices(b, partial + i, given[3], size)


def routine(
    state: Spec, *operands: Spec, stages: Sequence[Stage], tile: Tile, results: Sequence[Spec]
) -> Routine:
    dtype, real, count, tiles = state.dtype, real_of(state.dtype), extent(tile.inside), extent(tile.outside)
    abreast = vector_lanes(real) * real.itemsize // dtype.itemsize
    cycles = state.nbytes * sum(stage.size for stage in stages) / 32
    share = -(-tiles // (task_count(cycles) * abreast)) * abreast
    sizes = tuple(sorted({stage.size for stage in stages if stage.wires} | _USUAL_SIDES))
    rooms = [(stage.kind is Kind.OVERLAP) * stage.size**2 * dtype.itemsize * tiles for stage in stages]

    def emit(code: Assembler, x: Address, *others: Address) -> None:
        given, made, partial = iter(others), iter(others[len(operands) :]), others[-1]
        records, totals = list[Argument](), []
        for stage, room in zip(stages, rooms):
            operand, signs = (
                next(made if stage.kind is Kind.KEEP else given),
                (1 - 2 * flag for flag in stage.conj),
            )
            table = code.constant(_table(stage, tile)) if stage.wires else 0
            records += _Record(int(stage.kind), stage.size, next(signs), next(signs), table, operand, partial)
            if room:
                totals.append((partial, next(made), room // tiles // real.itemsize, tiles))
            partial += room
        places, origins = (
            code.constant(offsets(tile.inside, 0).astype(int32)),
            code.constant(offsets(tile.outside, 0)),
        )
        code.launch(
            _write,
            (dtype, sizes),
            -(-tiles // share),
            x,
            places,
            origins,
            count,
            tiles,
            share,
            len(stages),
            *records,
        )
        for total in totals:
            code.launch(_write_total, (real,), 1, *total)

    return Routine(f"kernel gate_chain of {len(operands)}", emit, sum(rooms))
