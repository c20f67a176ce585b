"""`scan` on CUDA: its steps one after another in a graph or, if they are many, a graph of a few, replayed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from pullback.compiler.carries import rings
from pullback.core.program import Program
from pullback.core.spec import Spec
from pullback.gpu import graphs
from pullback.gpu.engine import CudaEngine
from pullback.gpu.kernels import catalogue
from pullback.gpu.kernels.launch import Launch
from pullback.gpu.ops.control import COPIES, SOURCE, copy_grid, pack_pairs
from pullback.gpu.pool import AddressCache
from pullback.gpu.replay import MAX_GRAPHS
from pullback.gpu.step import Step, scratch_layout

_MAX_UNROLLED = 1 << 13  # launches. A longer scan replays a graph of a few steps, and so is quick to record
_CYCLE = 128  # launches in that graph
_MIN_CYCLES = 4  # that repay recording it
_LARGE = 1 << 22  # bytes in a step's rows, from which copying them costs more than launching directly
_ALIGNED = 16  # bytes, as every step may expect of its operands


@catalogue.entry("control.exchange_rows", samples=[([(24, 0), (1, -1)], 100, True)])
def exchange_launch(rows: Sequence[tuple[int, int]], length: int, reverse: bool) -> Launch:
    """Copies rows, each given as `(nbytes, lag)`, between stacked arrays and fixed places."""
    table = np.zeros((COPIES, 2), np.int64)
    table[: len(rows)] = rows
    grid = copy_grid([nbytes for nbytes, _ in rows])
    return Launch(
        SOURCE, f"exchange_rows<{COPIES}>", grid, 256, (..., table, ..., ..., length, reverse), overlaps=True
    )


@catalogue.entry("control.advance", samples=[(8,)])
def advance_launch(steps: int) -> Launch:
    """Adds to the count of steps that a replayed graph keeps."""
    return Launch(SOURCE, "advance", 1, 1, (..., steps), overlaps=True)


class _Scan:
    """A ring's buffers are its carries' results and a spare, in the order that ends each carry in its own."""

    def __init__(
        self, engine: CudaEngine, body: Program, consts: int, carries: int, length: int, reverse: bool
    ) -> None:
        self.engine, self.length, self.reverse = engine, length, reverse
        self.state = state = slice(consts, consts + carries)
        lowered = engine.lower(body, state=state, rows=len(body.outputs) - carries)
        self.step, variables = lowered.as_step(), lowered.program.inputs[state]
        self.carry_sizes = [var.spec.nbytes for var in variables]
        self.rings = rings(lowered.program, variables, lowered.storage)
        # The first step reads a carry from where it was given, if that changes and passes on no buffer.
        anew = (ring.carries[0] for ring in self.rings if (len(ring.carries), ring.size) == (1, 2))
        self.borrowed = {i for i in anew if variables[i] not in lowered.storage.overwritten}

        # The rows of xs, and then those of ys.
        self.inputs = len(body.inputs) - state.stop
        slots = [*range(state.stop, len(body.inputs)), *lowered.outputs[carries:]]
        self.row_sizes = [
            spec.nbytes for spec in (*body.input_specs[state.stop :], *body.output_specs[carries:])
        ]
        self.launches = self.step.launches + bool(slots)
        rotation = math.lcm(*(ring.size for ring in self.rings))
        self.period = rotation * max(_CYCLE // (rotation * max(self.launches, 1)), 1)
        self.unrolled = self.step.capturable and length * self.launches <= _MAX_UNROLLED
        repeats = length > _MIN_CYCLES * self.period and sum(self.row_sizes) < _LARGE
        self.replayed = self.step.capturable and repeats and not self.unrolled

        # A row goes through a fixed place if a graph fixes its address, or if it would be misaligned.
        misaligned = [
            size % _ALIGNED and slot not in lowered.loose for size, slot in zip(self.row_sizes, slots)
        ]
        moved = [i for i, size in enumerate(self.row_sizes) if size and (self.replayed or misaligned[i])]
        self.groups = [moved[i : i + COPIES] for i in range(0, len(moved), COPIES)]
        self.exchanges = [
            engine.bind(
                exchange_launch([(self.row_sizes[i], -(i >= self.inputs)) for i in group], length, reverse)
            )
            for group in self.groups
        ]
        self.advance = engine.bind(advance_launch(self.period)) if self.replayed else None
        spares = [self.carry_sizes[ring.carries[0]] * (ring.size - len(ring.carries)) for ring in self.rings]
        (self.work, self.counter, *offsets), self.scratch = scratch_layout(
            self.step.scratch, 8, *spares, *(self.row_sizes[i] for i in moved)
        )
        self.spares, self.places = offsets[: len(spares)], dict(zip(moved, offsets[len(spares) :]))
        self._graphs: AddressCache[graphs.Work] = AddressCache(MAX_GRAPHS)

    def run(self, *addresses: int) -> None:
        engine, length, state, scratch = self.engine, self.length, self.state, addresses[-1]
        given = iter(addresses[state.stop : -1])
        xs, results = (list(itertools.islice(given, n)) for n in (self.inputs, len(self.carry_sizes)))
        fixed, init, stacked = addresses[: state.start], addresses[state], [*xs, *given]
        place = {i: scratch + offset for i, offset in self.places.items()}
        tables = [pack_pairs([(stacked[i], place[i]) for i in group]) for group in self.groups]

        def carry(done: int) -> list[int]:
            found = list(init)
            for ring, spare in zip(self.rings, self.spares):
                buffers = [*(results[i] for i in ring.carries), scratch + spare]
                for seat, i in enumerate(ring.carries):
                    if done or i not in self.borrowed:
                        found[i] = buffers[(seat + length - done) % ring.size]
            return found

        def exchange(index: int, counter: int) -> None:
            for launch, table in zip(self.exchanges, tables):
                launch(table, counter, index)

        def steps(first: int, stop: int, counter: int = 0) -> None:
            now = carry(first)
            for index in range(first, stop):
                exchange(index, counter)
                row, then = length - 1 - index if self.reverse else index, carry(index + 1)
                rows = [
                    place.get(i, at + row * size) for i, (at, size) in enumerate(zip(stacked, self.row_sizes))
                ]
                self.step.run(
                    *fixed, *now, *rows[: self.inputs], *then, *rows[self.inputs :], scratch + self.work
                )
                now = then

        def cycle() -> None:
            assert self.advance
            steps(1, 1 + self.period, scratch + self.counter)
            self.advance(scratch + self.counter)

        for target, source, nbytes in zip(carry(0), init, self.carry_sizes):
            engine.copy(target, source, nbytes)
        steps(0, 1)
        cycles = (length - 1) // self.period if self.replayed else 0
        if cycles:
            replay = self._graphs.find(addresses, engine.pool.ledger)
            replay = replay or self._graphs.put(addresses, engine.capture(cycle))
            engine.fill(scratch + self.counter, 0, 8)
            for _ in range(cycles):
                replay()
        steps(1 + cycles * self.period, length)
        exchange(length, 0)


def plan(
    engine: CudaEngine, *_: Spec, body: Program, consts: int, carries: int, length: int, reverse: bool
) -> Step:
    scan = _Scan(engine, body, consts, carries, length, reverse)
    label = f"scan of {length} x ({scan.step.label}){', replayed' * scan.replayed}"
    in_place = {ring.carries[0]: consts + ring.carries[0] for ring in scan.rings if ring.size == 1}
    return Step(scan.run, label, scan.scratch, scan.unrolled, length * scan.launches, overwrites=in_place)
