"""Runs a lowered program as CUDA graphs, although its operands move from call to call.

A graph's addresses are fixed, so graphs are cached by them. In a loop they repeat, because the pool hands
the same blocks out again. Where they do not, or there are many, the small operands are staged: one launch
copies them into the arena, and another out of it. Large operands are never copied.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from pullback.gpu import graphs
from pullback.gpu.kernels.addresses import MAX_STAGED, stage_launch, stage_pieces
from pullback.gpu.lowering import Lowered
from pullback.gpu.ordering import Call, dependencies
from pullback.gpu.pool import AddressCache, Buffer
from pullback.gpu.step import scratch_layout

MIN_LAUNCHES = 4  # fewer are as quick one by one
_MAX_STAGED_SIZE, _MAX_STAGED_TOTAL = 1 << 20, 16 << 20
MAX_GRAPHS = 8
_SHARING = 16  # results in one allocation; keeping one of them keeps them all

_address = attrgetter("ptr")


class Segment(NamedTuple):
    """Consecutive calls that are replayed as one graph, or else launched one by one."""

    calls: list[Call]
    graph: bool


def segments(lowered: Lowered) -> list[Segment]:
    """The program, split at the steps that cannot be captured."""
    found = []
    for capturable, group in itertools.groupby(lowered.calls, lambda call: call.step.capturable):
        calls = list(group)
        pays = sum(call.step.launches for call in calls) >= MIN_LAUNCHES
        found.append(Segment(calls, capturable and pays))
    return found


class Replay:
    """The graphs of one program."""

    def __init__(self, lowered: Lowered, staging: bool) -> None:
        self.staging, self.misses = staging, 0
        self._lowered, self._engine, self._pool = lowered, lowered.engine, lowered.engine.pool
        self._segments = segments(lowered)
        read = {slot for call in lowered.calls for slot in call.reads}
        inputs = {slot: spec.nbytes for slot, spec in enumerate(lowered.input_specs) if slot in read}
        results = dict(zip(lowered.result_slots, lowered.result_sizes))
        small_inputs, small_results = (_smallest(inputs), _smallest(results)) if staging else ({}, {})
        staged = small_inputs | small_results
        (_, *places), self.arena_size = scratch_layout(lowered.arena_size, *staged.values())
        self._places = dict(zip(staged, places))
        self._held: list[Buffer] = []
        self._copy_in, self._copy_out = self._copies(small_inputs, True), self._copies(small_results, False)
        self._blocks = [(self._pool.allocator(size), size, at) for at, size in _blocks(small_results)]
        self._large_inputs = [slot for slot in inputs if slot not in staged]
        self._large_results = [(slot, size) for slot, size in results.items() if slot not in staged]
        self._collect = lowered.collector([*(slot for slot, _ in self._large_results), *small_results])

        self._graphs: AddressCache[list[graphs.Work]] = AddressCache(MAX_GRAPHS)
        self._sightings: AddressCache[int] = AddressCache(4 * MAX_GRAPHS)
        self._patience = 1  # how often addresses must have been seen before they earn a graph

    def run(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        """The program's outputs."""
        pool = self._pool
        workspace = pool.workspace(self.arena_size)
        arena = workspace.ptr
        results = [pool.allocate(size) for _, size in self._large_results]
        key = (arena, *[inputs[slot].ptr for slot in self._large_inputs], *map(_address, results))
        launches = self._graphs.find(key, pool.ledger) or self._miss(key)

        for copy, pack, slots in self._copy_in:
            copy(pack(*map(_address, map(inputs.__getitem__, slots))), arena)
        for launch in launches:
            launch()
        # The device is busy by now, so the small results are allocated for free.
        small: list[Buffer] = []
        for allocate, size, offsets in self._blocks:
            block = allocate(size)
            small += map(block.__add__, offsets) if len(offsets) > 1 else (block,)
        addresses = map(_address, small)
        for copy, pack, slots in self._copy_out:
            copy(pack(*itertools.islice(addresses, len(slots))), arena)
        return self._collect(inputs, results + small)

    def _miss(self, key: tuple[int, ...]) -> list[graphs.Work]:
        self.misses += 1
        lowered, (arena, *addresses) = self._lowered, key
        large = [*self._large_inputs, *(slot for slot, _ in self._large_results)]
        where = dict(zip(large, addresses)) | {slot: arena + place for slot, place in self._places.items()}
        table = lowered.table([where.get(slot, 0) for slot in range(lowered.result_slots.stop)], arena)
        # The first run is never captured, since libraries set themselves up during it.
        seen = self._sightings.find(key, self._pool.ledger) or 0
        if self._sightings.put(key, seen + 1) <= self._patience:
            return [partial(lowered.launch, table)]
        if len(self._graphs) == MAX_GRAPHS:  # the addresses do not settle, so back off
            self._patience *= 2
            self._sightings.clear()
        launches = [launch for segment in self._segments for launch in self._record(segment, table)]
        return self._graphs.put(key, launches)

    def _record(self, segment: Segment, table: list[Any]) -> list[graphs.Work]:
        queue, runs = self._engine.queue, self._lowered.bound(segment.calls, table)
        if not segment.graph:
            return runs
        waits = dependencies(segment.calls, self._lowered.extents)
        work = partial(graphs.queue_branches, queue, runs, lambda: waits)
        suspects = dict.fromkeys(call.step.label for call in segment.calls if not call.step.concurrent)
        return [graphs.capture(queue, work, suspects)]

    def _copies(self, sizes: dict[int, int], inward: bool) -> list[tuple[Any, Any, list[int]]]:
        """For each launch that stages these slots: its function, what packs its addresses, and its slots."""
        copies, everything = [], list(sizes)
        for start in range(0, len(sizes), MAX_STAGED):
            slots = everything[start : start + MAX_STAGED]
            pieces = stage_pieces([sizes[slot] for slot in slots], [self._places[slot] for slot in slots])
            self._held.append(self._engine.upload(pieces))
            copy = self._engine.bind(stage_launch(len(slots), len(pieces), self._held[-1].ptr, inward))
            copies.append((copy, struct.Struct(f"{len(slots)}Q").pack, slots))
        return copies


def _smallest(sizes: dict[int, int]) -> dict[int, int]:
    """The slots that are worth staging, by size."""
    small = sorted((slot for slot in sizes if 0 < sizes[slot] <= _MAX_STAGED_SIZE), key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[slot] for slot in small)
    return {slot: sizes[slot] for slot, total in zip(small, totals) if total <= _MAX_STAGED_TOTAL}


def _blocks(sizes: dict[int, int]) -> list[tuple[list[int], int]]:
    """Layouts of shared allocations. Only results of one size share, so a kept loss pins no gradient."""
    layouts = []
    for size, group in itertools.groupby(sizes.values()):
        count = len(list(group))
        layouts += [scratch_layout(*[size] * min(_SHARING, count - n)) for n in range(0, count, _SHARING)]
    return layouts
