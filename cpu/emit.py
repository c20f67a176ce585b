"""The kernel of a fused region, in explicit vectors.

A row is read in passes: each ends with the reductions that the next one needs. Costly values that a later
pass needs too are kept in scratch memory. Sums over rows leave partial results, one set for each task or
block, which a second kernel combines in a fixed order. Long sums in single precision go on in double.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from pullback.compiler.passes import Pass, plan_passes, stages
from pullback.compiler.region import Region, Sink
from pullback.core.dtypes import (
    DType,
    bool_,
    float32,
    float64,
    int64,
    is_bool,
    is_complex,
    is_float,
    is_integer,
    real_of,
    uint64,
)
from pullback.cpu import functions
from pullback.cpu.assembler import ERROR, WARNING
from pullback.cpu.ir import Builder, Pointer, Value, Variable
from pullback.cpu.lanes import Spread, gather, scatter
from pullback.cpu.machine import processor
from pullback.cpu.nest import STRIDED, Extents, Nest, is_costly
from pullback.cpu.quick import quick_form
from pullback.cpu.templates import mapped
from pullback.cpu.walks import share, walk
from pullback.ops.cumulative import widened
from pullback.ops.reduce import Reduction, reduce_max, reduce_min, reduce_prod, reduce_sum

# A kernel's arguments: these, then each buffer, then each failure's record. The table has the `Extents`,
# each access's offset, each buffer's size, and then the dimensions. `PART` is the bytes of one set of
# partial results, and `ROW` those of one kept value.
TABLE, STATUS, PARTIALS, PART, KEPT, ROW, BUFFERS = range(7)

_STRIP = 16  # vectors
_COMBINE: dict[Reduction | None, Callable[[Value, Value], Value]] = {
    reduce_sum: operator.add,
    reduce_prod: operator.mul,
    reduce_max: lambda total, x: functions.maximum(x, total),
    reduce_min: lambda total, x: functions.minimum(x, total),
}


class Passes(NamedTuple):
    """When each node is computed."""

    per_row: list[bool]
    stages: list[int]
    passes: list[Pass]
    kept: list[int]


@functools.lru_cache(256)
def row_passes(region: Region, nest: Nest) -> Passes:
    per_row: list[bool] = []
    costly: list[bool] = []
    for node in region.nodes:
        if node.kind in ("load", "index"):
            pattern = nest.accesses[node.detail[0] if node.kind == "load" else node.detail].pattern
            per_row.append(nest.per_row[pattern])
            costly.append(node.kind == "load" and nest.steps[pattern] == STRIDED)
        else:
            per_row.append(node.kind == "reduce" or all(per_row[arg] for arg in node.args))
            costly.append(is_costly(node) or any(costly[arg] and not per_row[arg] for arg in node.args))
    passes = plan_passes(region, per_row, costly)
    kept = sorted({number for each in passes for number in each.reused})
    return Passes(per_row, stages(region.nodes), passes, kept)


def partial_results(region: Region) -> list[tuple[Sink, int]]:
    """Each part of each sink that reduces."""
    return list(
        dict.fromkeys(
            (sink, part) for sink in region.sinks if sink.reducer for part in range(len(sink.nodes))
        )
    )


def _identity(b: Builder, reducer: Reduction | None, dtype: DType) -> Value:
    """Where a reduction starts, in the dtype that it accumulates in."""
    if reducer in (reduce_sum, reduce_prod):
        return b.value(reducer is reduce_prod, widened(dtype))
    if is_integer(dtype):
        return b.value(np.iinfo(dtype).min if reducer is reduce_max else np.iinfo(dtype).max, dtype)
    if is_bool(dtype):
        return b.value(reducer is reduce_min, dtype)
    return b.value(np.inf if reducer is reduce_min else -np.inf, dtype)


class _Point(NamedTuple):
    """Where the loops are: each pattern's position, and how many lanes are live there."""

    positions: Sequence[Value]
    lanes: int = 1
    live: Value | None = None  # None if all are
    safe: Mapping[int, Value] = MappingProxyType({})  # offsets that keep straying accesses inside, here
    verdicts: Mapping[int, bool] = MappingProxyType({})  # the nodes whose values are known here


class _Kernel:
    def __init__(self, b: Builder, arguments: Pointer, region: Region, nest: Nest) -> None:
        self.b, self.arguments, self.region, self.nest = b, arguments, region, nest
        b.hides_indices = True
        table = arguments[TABLE].pointer(int64)
        self.extents: Any = Extents._make(table[i] for i in range(len(Extents._fields)))
        offsets = table + len(Extents._fields)
        self.offsets = [offsets[i] for i in range(len(nest.accesses))]
        self.sizes = offsets + len(nest.accesses)
        vector, width = self.sizes + len(region.buffers), 1 + len(nest.steps)
        self.strides = [vector[1 + i] if step == STRIDED else step for i, step in enumerate(nest.steps)]
        self.tables = vector + width, vector + (self.extents.outer_rank + 1) * width
        self.buffers = [
            arguments[BUFFERS + i].pointer(real_of(dtype)) for i, dtype in enumerate(region.buffers)
        ]
        self.origin = [b.value(0)] * len(nest.steps)
        partials, size = arguments[PARTIALS], arguments[PART]
        self.identities = {
            (sink, part): _identity(b, sink.reducer, region.nodes[sink.nodes[part]].dtype)
            for sink, part in partial_results(region)
        }
        self.partials = {}
        for i, ((sink, part), identity) in enumerate(self.identities.items()):
            short = nest.short and sink.kind == "columns"
            dtype = region.nodes[sink.nodes[part]].dtype if short else identity.dtype
            self.partials[sink, part] = (partials + i * size).pointer(dtype)

    def walk(self, side: int, start: Value | int, stop: Value, base: Sequence[Value]) -> Any:
        """The outer (0) or the inner (1) walk."""
        rank, known = (self.extents.outer_rank, self.extents.inner_rank)[side], self.nest.ranks[side]
        return walk(self.tables[side], known if known < 2 else rank, start, stop, base)

    def vectors(self, start: Value, stop: Value, base: Sequence[Value]) -> Iterator[tuple[Value, _Point]]:
        """The loop over the vector dimension. Its body is written once for each time that this yields."""
        b, lanes = self.b, self.nest.lanes

        def point(index: Value, count: Value | None, offsets: dict[int, Value]) -> tuple[Value, _Point]:
            moved = [
                x + index * stride if step else x
                for x, step, stride in zip(base, self.nest.steps, self.strides)
            ]
            return index, _Point(moved, lanes, count, offsets)

        def masked(offsets: dict[int, Value], whole: bool) -> Iterator[tuple[Value, _Point]]:
            with b.loop(start, stop, lanes, once=True) as index:
                yield point(index, None if whole else (stop - index).intrinsic("smin", lanes), offsets)

        def quickest(offsets: dict[int, Value]) -> Iterator[tuple[Value, _Point]]:
            if self.nest.whole or processor().masks:
                yield from masked(offsets, self.nest.whole)
                return
            whole = stop & -lanes
            with b.loop(start, whole, lanes) as index:
                yield point(index, None, offsets)
            with b.when(whole < stop):
                yield point(whole, stop - whole, offsets)

        def around_the_interior() -> Iterator[tuple[Value, _Point]]:
            first = self.extents.interior_start.intrinsic("smax", start).intrinsic("smin", stop)
            last = self.extents.interior_stop.intrinsic("smin", stop).intrinsic("smax", first)
            offsets, safe = self._safe_offsets(first, last, base)
            last, counter = safe.select(last, first), b.variable(start)
            with b.repeat() as proceed:
                with b.when(counter.value == first):
                    with b.loop(first, last, lanes) as index:
                        yield (
                            index,
                            point(index, None, offsets)[1]._replace(verdicts=dict(self.nest.verdicts)),
                        )
                    counter.value = last
                index = counter.value
                proceed(index < stop)
                yield point(index, None if self.nest.whole else (stop - index).intrinsic("smin", lanes), {})
                counter.value = index + lanes

        if lanes == 1:
            yield start, _Point(base)
            return
        if self.nest.verdicts:
            yield from around_the_interior()
            return
        offsets, safe = self._safe_offsets(start, stop, base)
        with b.when(safe) if offsets else nullcontext():
            yield from quickest(offsets)
        if offsets:
            with b.when(~safe):
                yield from masked({}, self.nest.whole)

    def _safe_offsets(
        self, start: Value, stop: Value, base: Sequence[Value]
    ) -> tuple[dict[int, Value], Value]:
        """Offsets at which straying accesses need no checks over a run of vectors, and whether those hold.

        A run that misses its buffer reads the start of it instead. One that crosses an end has no offset.
        """
        offsets, safe, length = {}, self.b.value(True, bool_), stop - start
        for access, (buffer, pattern, strays) in enumerate(self.nest.accesses):
            if strays and self.nest.steps[pattern] == 1 and not (self.nest.across and self.nest.ranks[1]):
                first, size = self.offsets[access] + base[pattern] + start, self.sizes[buffer]
                inside, misses = (
                    (first >= 0) & (first + length <= size),
                    (first + length <= 0) | (first >= size),
                )
                offsets[access] = self.offsets[access] - inside.select(0, first)
                safe &= inside | (misses & (length <= size))
        return offsets, safe

    def _place(self, access: int, at: _Point) -> tuple[Pointer, int, Spread | None]:
        """The first element, the number of parts in an element, and where the lanes are unless dense."""
        buffer, pattern, _ = self.nest.accesses[access]
        parts = 1 + is_complex(self.region.buffers[buffer])
        pointer = (
            self.buffers[buffer]
            + at.safe.get(access, self.offsets[access]) * parts
            + at.positions[pattern] * parts
        )
        step = self.nest.steps[pattern]
        if at.lanes == 1 or step in (0, 1):
            return pointer, parts, None
        if step == -1 and at.live is None:
            return pointer + (1 - at.lanes) * parts, parts, None
        if self.nest.tiles:
            return pointer, parts, [parts * offset for offset in self.nest.tiles[pattern]]
        return pointer, parts, self.b.value(self.strides[pattern]) * parts

    def _lanes(self, access: int, at: _Point) -> range:
        """The order in which neighbours in memory fill the lanes."""
        return range(at.lanes)[:: self.nest.steps[self.nest.accesses[access].pattern] or 1]

    def positions(self, access: int, at: _Point) -> Value:
        """Each lane's position, or the one that they share."""
        pattern = self.nest.accesses[access].pattern
        first: Value = self.offsets[access] + at.positions[pattern]
        if self.nest.tiles:
            return first + self.b.vector(self.nest.tiles[pattern], int64)
        moves = at.lanes > 1 and self.nest.steps[pattern]
        return first + self.b.vector(range(at.lanes), int64) * self.strides[pattern] if moves else first

    def straying_load(self, access: int, part: int, at: _Point) -> Value:
        """A load from positions that may lie outside the buffer. Lanes that do get any value."""
        b, (buffer, pattern, _) = self.b, self.nest.accesses[access]
        if at.lanes == 1 or self.nest.steps[pattern] != 1:
            return self._lookup(buffer, part, self.positions(access, at))
        first, size = self.positions(access, at._replace(lanes=1)), self.sizes[buffer]
        inside = first.astype(uint64) < (size - (at.lanes - 1)).intrinsic("smax", 0).astype(uint64)
        value = b.variable(b.value(0, self.buffers[buffer].dtype).spread(at.lanes))
        with b.when(inside):
            value.value = self.load(access, part, at._replace(live=None))
        with b.when(~inside), b.when((first > -at.lanes) & (first < size)):  # it crosses an end
            edge = b.array(self.buffers[buffer].dtype, at.lanes)
            with b.loop(0, at.lanes, once=True) as lane:
                edge[lane] = self._lookup(buffer, part, first + lane)
            value.value = edge.load(at.lanes)
        return value.value

    def load(self, access: int, part: int, at: _Point) -> Value:
        pointer, parts, spread = self._place(access, at)
        if at.lanes == 1 or not self.nest.steps[self.nest.accesses[access].pattern]:
            return pointer[part]
        if spread is not None:
            return gather(pointer + part, spread, at.lanes, at.live)
        both = pointer.load(parts * at.lanes, None if at.live is None else parts * at.live)
        return both.shuffle(parts * lane + part for lane in self._lanes(access, at))

    def store(self, access: int, values: Sequence[Value], at: _Point) -> None:
        pointer, parts, spread = self._place(access, at)
        values = [value.astype(pointer.dtype).spread(at.lanes) for value in values]
        if at.lanes == 1 or spread is not None:
            for part, value in enumerate(values):
                scatter(pointer + part, spread, value, at.live)
        else:
            mixed = (lane + part * at.lanes for lane in self._lanes(access, at) for part in range(parts))
            pointer.store(values[0].shuffle(mixed, values[-1]), None if at.live is None else parts * at.live)

    def _lookup(self, operand: int, part: int, position: Value) -> Value:
        position = position.astype(int64).intrinsic("smin", self.sizes[operand] - 1).intrinsic("smax", 0)
        pointer = self.buffers[operand] + part
        position = 2 * position if is_complex(self.region.buffers[operand]) else position
        return pointer[position] if position.lanes == 1 else pointer.load(position.lanes, None, position)

    def _guard(self, slot: int, poisons: bool, at: _Point, x: Value, bad: Value, detail: Value) -> Value:
        b = self.b
        live = bad & b.leading(at.lanes, at.live)
        with b.when(live.any(), rare=True):
            record = self.arguments[BUFFERS + len(self.buffers) + slot].pointer(int64)
            record.atomic("min", 0)
            (record + 1).atomic("min", live.select(detail, np.iinfo(int64).max).fold(functions.minimum))
            self.arguments[STATUS].pointer(int64).atomic("or", ERROR if poisons else WARNING)
        return bad.select(np.nan if is_float(x.dtype) else 0, x) if poisons else x

    def compute(self, number: int, values: dict[int, Value], at: _Point) -> Value:
        kind, dtype, args, detail, _ = self.region.nodes[number]
        operands = [values[arg] for arg in args]
        if number in at.verdicts:
            return self.b.value(at.verdicts[number], bool_)
        if kind == "map":
            return mapped(self.b, detail[0], detail[1], dtype, operands)
        if kind == "load":
            access, part = detail
            checked = self.nest.accesses[access].strays and access not in at.safe
            return (self.straying_load if checked else self.load)(access, part, at)
        if kind == "index":
            return self.positions(detail, at)
        if kind == "const":
            return self.b.value(np.frombuffer(detail, dtype)[0], dtype)
        if kind == "scalar":
            return self.buffers[int(detail[0])][detail[1]]
        return (
            self._lookup(*detail, *operands)
            if kind == "lookup"
            else self._guard(detail[0], detail[1], at, *operands)
        )

    def accumulate(self, total: Variable, reducer: Reduction | None, x: Value, at: _Point) -> None:
        before = total.value
        after = _COMBINE[reducer](before, x.astype(before.dtype))
        total.value = after if at.live is None else self.b.leading(at.lanes, at.live).select(after, before)


class _Main(_Kernel):
    def write(self, task: Value, thread: Value) -> None:
        b, nest, extents = self.b, self.nest, self.extents
        self.passes = passes = row_passes(self.region, nest)
        outer_block = task // extents.blocks
        self.own = outer_block * extents.inner * extents.padded  # where its partial sums of columns start
        first_row, last_row = share(outer_block, extents.outer_block, extents.outer)
        self.start, self.stop = share(task % extents.blocks, extents.block, extents.length)
        kept, size = self.arguments[KEPT], self.arguments[ROW]
        self.kept = {
            number: (kept + (thread * len(passes.kept) + i) * size).pointer(self.region.nodes[number].dtype)
            for i, number in enumerate(passes.kept)
        }
        self.row_strides = [self.tables[0][1 + i] for i in range(len(nest.steps) * (nest.ranks[0] == 1))]
        self.totals = {
            key: b.variable(identity.spread(nest.lanes if nest.across or not key[0].is_per_row else 1))
            for key, identity in self.identities.items()
            if key[0].kind != "columns" or nest.down
        }
        columns = [key for key in self.identities if key[0].kind == "columns"]
        if columns and not nest.down:
            with (
                b.loop(0, extents.inner, once=True) as inner,
                b.loop(self.start, self.stop, nest.lanes, once=True) as index,
            ):
                for key in columns:
                    cell = self.partials[key] + (self.own + inner * extents.padded + index)
                    cell.store(self.identities[key].astype(cell.dtype).spread(nest.lanes))
        with self.walk(0, first_row, last_row, self.origin) as (outer, positions):
            if nest.across:
                for _, at in self.vectors(self.start, self.stop, positions):
                    self._row(at)
            else:
                self._row(_Point(positions))
            for key in columns if nest.down else ():
                self._finish(key, task % extents.blocks * extents.outer + outer)
                self.totals[key].value = self.identities[key]
        for key in self.totals:
            if key not in columns:
                self._finish(key, task)

    def _finish(self, key: tuple[Sink, int], place: Value) -> None:
        self.partials[key][place] = self.totals[key].value.fold(_COMBINE[key[0].reducer])

    def _row(self, at: _Point) -> None:
        nodes, (per_row, stage_of, passes, _) = self.region.nodes, self.passes
        values: dict[int, Value] = {}
        for stage, current in enumerate(passes):
            for number, node in enumerate(nodes):
                if per_row[number] and stage_of[number] == stage and node.kind != "reduce":
                    values[number] = self.compute(number, values, at)
            if current.roots:
                values |= self._pass(current, values, at)
        for sink in self.region.sinks:
            if sink.kind == "row_store":
                self.store(sink.access, [values[number] for number in sink.nodes], at)
        for (sink, part), total in self.totals.items():
            if sink.kind == "row_total":
                # Tasks that share a row count it once.
                with self.b.when((self.start == 0) | self.nest.across):
                    self.accumulate(total, sink.reducer, values[sink.nodes[part]], at)

    def _points(
        self, row: _Point, sums: Sequence[tuple[Variable, Variable]]
    ) -> Iterator[tuple[Value, _Point]]:
        """The points of a row, each with its place in scratch memory.

        `sums` pairs short sums in single precision with the totals that take them in after each strip.
        """
        b, strip = self.b, _STRIP * self.nest.lanes
        with self.walk(1, 0, self.extents.inner, row.positions) as (inner, positions):
            if self.nest.across:
                yield inner * row.lanes, row._replace(positions=positions)
                return
            with (
                b.loop(self.start, self.stop, strip, once=True) if sums else nullcontext(self.start) as start
            ):
                stop = (start + strip).intrinsic("smin", self.stop) if sums else self.stop
                for short, _ in sums:
                    short.value = 0
                for index, at in self.vectors(start, stop, positions):
                    yield inner * self.extents.padded + index, at
                for short, total in sums:
                    total.value += short.value.astype(float64)

    def _pass(self, current: Pass, known: dict[int, Value], row: _Point) -> dict[int, Value]:
        """Write one pass over a row, and give the reductions that it completes."""
        b, nodes, lanes = self.b, self.region.nodes, self.nest.lanes
        reductions = {
            n: b.variable(_identity(b, nodes[n].detail, nodes[n].dtype).spread(lanes))
            for n in current.reductions
        }
        # Each is (node, reducer, total), for a reduction of this row or of all points.
        running = [(nodes[n].args[0], nodes[n].detail, total) for n, total in reductions.items()]
        for (sink, part), total in self.totals.items():
            if sink in current.sinks.values():
                running.append((sink.nodes[part], sink.reducer, total))
        sums = []
        for i, (number, reducer, total) in enumerate(running):
            if reducer is reduce_sum and nodes[number].dtype is float32 and not self.nest.across:
                sums.append((b.variable(b.value(0, float32).spread(lanes)), total))
                running[i] = number, reducer, sums[-1][0]
        passes = [each for each in self.passes.passes if each.roots]
        longest = len(passes) > 1 and current is max(passes, key=lambda each: len(each.computed))
        for place, at in self._points(row, sums):
            if self.nest.prefetches and longest:
                self._prefetch(at)
            values = known | {n: (self.kept[n] + place).load(lanes) for n in current.reused}
            self._compute_all(current, values, at)
            for number in current.computed:
                if number in self.kept:
                    (self.kept[number] + place).store(values[number].spread(lanes))
            for number, reducer, total in running:
                self.accumulate(total, reducer, values[number], at)
            for sink in current.sinks.values():
                if (sink, 0) not in self.totals:
                    self._sink(sink, [values[number] for number in sink.nodes], place, at)
        results = {}
        for number, total in reductions.items():
            result = total.value if self.nest.across else total.value.fold(_COMBINE[nodes[number].detail])
            results[number] = result.astype(nodes[number].dtype)
        return results

    def _compute_all(self, current: Pass, values: dict[int, Value], at: _Point) -> None:
        """With plain products if there is a quick form, and then again with care if a NaN came of them."""
        b, nodes = self.b, self.region.nodes
        quick = quick_form(nodes, current, self.kept)
        for number in current.computed:
            if quick and number in quick.plain:
                values[number] = quick.plain[number](*(values[arg] for arg in nodes[number].args))
            else:
                values[number] = self.compute(number, values, at)
        if not quick:
            return
        doubt = functools.reduce(
            operator.add, (values[n].astype(nodes[quick.telling[0]].dtype) for n in quick.telling)
        )
        results = {number: b.variable(values[number]) for number in quick.results}
        with b.when(((doubt != doubt) & b.leading(at.lanes, at.live)).any(), rare=True):
            careful = dict(values)
            for number in quick.again:
                careful[number] = self.compute(number, careful, at)
            for number, result in results.items():
                result.value = careful[number]
        values |= {number: result.value for number, result in results.items()}

    def _prefetch(self, at: _Point) -> None:
        """Fetch the next row during the longest pass over this one, which leaves memory idle."""
        nest = self.nest
        for access, (buffer, pattern, _) in enumerate(nest.accesses):
            if nest.ranks == (1, 0) and not nest.across and buffer >= 0 and nest.steps[pattern] == 1:
                pointer, parts, _ = self._place(access, at)
                for line in range(0, at.lanes * parts, 64 // pointer.dtype.itemsize):
                    (pointer + self.row_strides[pattern] * parts + line).prefetch()

    def _sink(self, sink: Sink, values: Sequence[Value], place: Value, at: _Point) -> None:
        if sink.kind == "store":
            return self.store(sink.access, values, at)
        for part, value in enumerate(values):
            cell = self.partials[sink, part] + (self.own + place)
            cell.store(_COMBINE[sink.reducer](cell.load(at.lanes), value.astype(cell.dtype)))


class _Combining(_Kernel):
    def write(self, task: Value) -> None:
        extents = self.extents
        sinks = [sink for sink in self.region.sinks if sink.reducer]
        with self.b.when(task == 0):
            totals = [sink for sink in sinks if sink.kind != "columns"]
            self._combine(
                totals, self.b.value(0), extents.outer_blocks * extents.blocks, 1, _Point(self.origin)
            )
        if columns := [sink for sink in sinks if sink.kind == "columns"]:
            with self.walk(1, 0, extents.inner, self.origin) as (inner, positions):
                for index, at in self.vectors(*share(task, extents.block, extents.length), positions):
                    place, stride = inner * extents.padded + index, extents.inner * extents.padded
                    self._combine(columns, place, extents.outer_blocks, stride, at)

    def _combine(
        self, sinks: Sequence[Sink], place: Value, count: Value, stride: Value | int, at: _Point
    ) -> None:
        for sink in sinks:
            keys = [(sink, part) for part in range(len(sink.nodes))]
            totals = [self.b.variable(self.identities[key].spread(at.lanes)) for key in keys]
            with self.b.loop(0, count, once=True) as i:
                for key, total in zip(keys, totals):
                    x = (self.partials[key] + (place + i * stride)).load(at.lanes)
                    total.value = _COMBINE[sink.reducer](total.value, x.astype(self.identities[key].dtype))
            self.store(sink.access, [total.value for total in totals], at)


def write_kernel(
    b: Builder, arguments: Pointer, task: Value, thread: Value, region: Region, nest: Nest
) -> None:
    """The kernel that runs one task of a region."""
    _Main(b, arguments, region, nest).write(task, thread)


def write_combining(
    b: Builder, arguments: Pointer, task: Value, _: Value, region: Region, nest: Nest
) -> None:
    """The kernel that combines partial results. Its tasks are the blocks of the vector dimension."""
    _Combining(b, arguments, region, nest).write(task)
