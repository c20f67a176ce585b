"""A loop kernel in explicit vectors.

Where the kernel has lanes, a vector holds neighbours along one of their dimensions, and a mask says which
of them a branch or a loop is running for. Where it has none, the vectors run along each `Spread`. A last
vector that would reach past the end starts earlier instead, and repeats some work.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from pullback.compiler.addressing import Affine
from pullback.compiler.loops import form
from pullback.compiler.loops.form import Assign, Block, Buffer, Cell, For, If, Kernel, Spread, Store, While
from pullback.core.dtypes import bool_, float64, int64, is_float
from pullback.cpu import functions
from pullback.cpu.assembler import ERROR, WARNING, aligned
from pullback.cpu.ir import Builder, Pointer, Value, Variable
from pullback.cpu.machine import vector_lanes
from pullback.cpu.runtime import FATAL, REPORTED, WATCH
from pullback.cpu.templates import mapped
from pullback.cpu.threads import Watch, look_for_signals

# A kernel's arguments: these, then each operand, each result and each failure's record.
LENGTH, STATUS, ARRAYS, SHARE, BUFFERS = range(5)
_LINE, _AHEAD, _PREFETCHES = 64, 8, 32  # bytes of a cache line; steps; lines that a step asks for
_POLL = 1 << 20  # statements between looks at whether to stop


class Vectors(NamedTuple):
    """How the lanes are cut: `width` at a time along dimension `axis`, into `total` vectors."""

    axis: int
    width: int
    total: int
    operands: int  # how many the kernel has
    results: int


def widest(size: int, most: int) -> int:
    """The widest vector, of `most` lanes at most, that fits in `size`."""
    return min(1 << size.bit_length() - 1, most)


def array_bytes(kernel: Kernel, width: int) -> int:
    """Of one thread."""
    return sum(aligned(buffer.nbytes * width) for buffer in kernel.locals)


def _varying(kernel: Kernel, sources: set[int], in_arrays: bool) -> set[int | Cell]:
    """The nodes and cells that may differ within a vector, given the indices that do."""
    found: set[int | Cell] = {*sources}

    def visit(block: Block, masked: bool) -> None:
        for statement in block:
            reads = not found.isdisjoint(form.nodes_read(statement, kernel.nodes))
            if isinstance(statement, int):
                detail = kernel.nodes[statement].detail
                source = detail.source if isinstance(detail, form.Read) else None
                local = isinstance(source, Buffer) and source.kind == "local"
                if reads or (isinstance(source, Cell) and source in found) or (in_arrays and local):
                    found.add(statement)
            elif isinstance(statement, Assign) and (reads or masked):
                found.add(statement.cell)
            for inner in form.blocks(statement):
                visit(inner, masked or reads)

    size = -1
    while size != len(found):
        size = len(found)
        visit(kernel.body, False)
    return found


class _Place(NamedTuple):
    """The elements of a vector: `stride` apart from `pointer` on, or at `offsets` from it."""

    pointer: Pointer
    stride: int
    offsets: Value | None


class _Function:
    def __init__(
        self, b: Builder, arguments: Pointer, thread: Value, kernel: Kernel, vectors: Vectors
    ) -> None:
        self.b, self.arguments, self.thread, self.kernel, self.vectors = b, arguments, thread, kernel, vectors
        self.watch, self.status = (arguments[word].pointer(int64) for word in (WATCH, STATUS))
        self.length = arguments[LENGTH]
        self.budget = b.variable(_POLL)
        self.values: dict[int, Value] = {}
        self.cells: dict[Cell, Variable] = {}
        self.mask: Value | None = None
        self.width = vectors.width  # of the vectors here
        self.runs: dict[int, Value] = {}  # the first lane of each index that counts along a vector
        self.across = vectors.width > 1  # whether vectors hold lanes, each with its own arrays
        statements = list(form.walk(kernel.body))
        if self.across:
            sources = {kernel.indices[vectors.axis]}
        else:
            sources = {s.indices[-1] for s in statements if isinstance(s, Spread) and s.indices}
        self.varying = _varying(kernel, sources, self.across)
        for cell in dict.fromkeys(s.cell for s in statements if self.across and isinstance(s, Assign)):
            self.assign(cell, b.value(0, cell.dtype))  # a lane that a mask leaves out must hold some number
        self.pointers: dict[Buffer, Pointer] = {}
        arrays = arguments[ARRAYS] + thread * array_bytes(kernel, vectors.width)
        for buffer in kernel.locals:
            self.pointers[buffer] = arrays.pointer(buffer.dtype)
            arrays = arrays + aligned(buffer.nbytes * vectors.width)
        for buffer in form.loaded(kernel.body, kernel.nodes) | form.stored(kernel.body):
            if buffer not in self.pointers:
                number = buffer.number + vectors.operands * (buffer.kind == "result")
                self.pointers[buffer] = arguments[BUFFERS + number].pointer(buffer.dtype)

    # Memory

    def place(self, buffer: Buffer, position: Affine) -> _Place:
        b, own = self.b, self.across and buffer.kind == "local"
        scale = self.width if own else 1  # an array keeps each element of all lanes side by side
        pointer, stride, offsets = self.pointers[buffer], int(own), None
        for node, step in position.terms:
            index = self.values[node]
            if node in self.runs:
                index, stride = self.runs[node], stride + step * scale
            if index.lanes == 1:
                pointer = pointer + index * (step * scale)
            else:
                offsets = index * (step * scale) if offsets is None else offsets + index * (step * scale)
        if offsets is not None and stride:
            offsets = offsets + b.vector(range(0, stride * self.width, stride), int64)
        return _Place(pointer + position.offset * scale, stride, offsets)

    def load(self, place: _Place) -> Value:
        pointer, stride, offsets = place
        if offsets is not None:
            return pointer.load(self.width, None, offsets)
        if stride in (0, 1):
            return pointer.load(self.width if stride else 1)
        parts = [pointer[lane * stride] for lane in range(self.width)]  # faster than the processor's gather
        vector = self.b.value(0, pointer.dtype).spread(self.width)
        for lane, part in enumerate(parts):
            vector = self.b.pure(part.dtype, self.width, f"insertelement {vector}, {part}, i32 {lane}")
        return vector

    def store(self, place: _Place, value: Value) -> None:
        pointer, stride, offsets = place
        if self.mask is not None:  # no other thread writes what is written under a mask
            value = self.mask.select(value, self.load(place))
        if offsets is not None or stride == 1:
            return pointer.store(value.spread(self.width), None, offsets)
        for lane in range(self.width if stride else 1):
            pointer[lane * stride] = value.shuffle([lane]) if value.lanes > 1 else value

    # Scalars

    def guard(self, slot: int, poisons: bool, x: Value, bad: Value, detail: Value) -> Value:
        live = bad if self.mask is None else bad & self.mask
        with self.b.when(live.any()):
            record = self.arguments[BUFFERS + self.vectors.operands + self.vectors.results + slot].pointer(
                int64
            )
            record.atomic("min", 0)
            (record + 1).atomic("min", live.select(detail, np.iinfo(int64).max).fold(functions.minimum))
            self.status.atomic("or", ERROR if poisons else WARNING)
            self.budget.value = 0
        return bad.select(np.nan if is_float(x.dtype) else 0, x) if poisons else x

    def compute(self, number: int) -> Value:
        kind, dtype, args, detail, _ = self.kernel.nodes[number]
        operands = [self.values[arg] for arg in args]
        if kind == "const":
            return self.b.value(np.frombuffer(detail, dtype)[0], dtype)
        if kind == "map":
            return mapped(self.b, detail[0], detail[1], dtype, operands)
        if kind == "guard":
            return self.guard(detail[0], detail[1], *operands)
        if kind == "scalar":
            return self.cells[detail.source].value
        return self.load(self.place(detail.source, detail.position))

    def assign(self, cell: Cell, value: Value) -> None:
        value = value.spread(self.width if cell in self.varying else 1)
        if cell not in self.cells:
            self.cells[cell] = self.b.variable(value)
        elif self.mask is None:
            self.cells[cell].value = value
        else:
            self.cells[cell].value = self.mask.select(value, self.cells[cell].value)

    def count_along(self, node: int, first: Value) -> None:
        """Lets an index count along the vector."""
        self.values[node] = first
        if self.width > 1:
            self.runs[node], self.values[node] = first, first + self.b.vector(range(self.width), int64)

    # Statements

    def block(self, block: Block) -> None:
        for statement in block:
            match statement:
                case int():
                    self.values[statement] = self.compute(statement)
                case Assign(cell, value):
                    self.assign(cell, self.values[value])
                case Store(buffer, position, value):
                    self.store(self.place(buffer, position), self.values[value])
                case Spread():
                    self.spread(statement)
                case For():
                    self.loop(statement)
                case While():
                    self.repeat(statement)
                case If(test, body, otherwise):
                    for holds, branch in ((self.values[test], body), (~self.values[test], otherwise)):
                        if branch:
                            with self.only(holds) as anyone, self.b.when(anyone):
                                self.block(branch)

    @contextmanager
    def only(self, holds: Value) -> Iterator[Value]:
        """Narrows the mask, and gives whether any lane is left."""
        outer = self.mask
        if holds.lanes > 1:
            self.mask = holds = holds if outer is None else holds & outer
        yield holds.any()
        self.mask = outer

    def spread(self, spread: Spread) -> None:
        b, width, mask = self.b, self.width, self.mask
        with ExitStack() as loops:
            for node, size in zip(spread.indices, spread.shape):
                if self.across or node != spread.indices[-1]:
                    self.values[node] = loops.enter_context(b.loop(0, size, once=True))
                    continue
                self.width = widest(size, max(2 * vector_lanes(float64) // (1 + (size > 16)), 8))
                first = b.value(0)
                if size > self.width:
                    first = loops.enter_context(b.loop(0, size, self.width, once=True))
                self.count_along(
                    node, first.intrinsic("smin", size - self.width) if size % self.width else first
                )
                if size % self.width and self.updates(spread):  # what is repeated must not be stored
                    self.mask = self.values[node] >= first
            self.block(spread.body)
        self.width, self.mask = width, mask

    def updates(self, spread: Spread) -> bool:
        """Whether it reads what it writes."""
        return not form.stored(spread.body).keys().isdisjoint(form.loaded(spread.body, self.kernel.nodes))

    def loop(self, loop: For) -> None:
        count = self.length if loop.count is None else self.b.value(loop.count)
        with self.b.loop(0, count, once=True) as turn:
            self.values[loop.index] = count - 1 - turn if loop.reverse else turn
            if loop.count is None or form.cost((loop,)) > _POLL:
                self.poll(loop.body)
            if loop.count is None and self.across:
                self.prefetch(loop)
            self.block(loop.body)

    def prefetch(self, loop: For) -> None:
        """A vector's rows lie too far apart for the processor to see where the next one is."""
        known = {loop.index, *self.kernel.indices}
        lines: dict[tuple[Buffer, Affine], None] = {}
        reads = (self.kernel.nodes[s].detail for s in loop.body if isinstance(s, int))
        accesses = [
            (r.source, r.position) for r in reads if isinstance(r, form.Read) and isinstance(r.source, Buffer)
        ]
        for buffer, position in accesses + [
            (s.buffer, s.position) for s in loop.body if isinstance(s, Store)
        ]:
            steps = dict(position.terms)
            line = _LINE // buffer.dtype.itemsize
            if steps.get(loop.index, 0) > line and known >= steps.keys():
                first = position.offset + steps[loop.index] * (-_AHEAD if loop.reverse else _AHEAD)
                for lane in range(self.width):
                    offset = first + lane * steps.get(self.kernel.indices[self.vectors.axis], 0)
                    lines[buffer, position._replace(offset=offset - offset % line)] = None
        for buffer, position in list(lines)[:_PREFETCHES]:
            self.place(buffer, position).pointer.prefetch()

    def repeat(self, loop: While) -> None:
        b, outer = self.b, self.mask
        apart = loop.test in self.varying
        running = b.variable((b.value(True, bool_) if outer is None else outer).spread(self.width))
        with b.repeat() as proceed:
            self.poll(loop.head + loop.body)
            self.mask = running.value if apart else outer
            self.block(loop.head)
            with self.only(self.values[loop.test].spread(self.width if apart else 1)) as anyone:
                proceed(anyone)
                if apart and self.mask is not None:
                    running.value = self.mask
                self.block(loop.body)
        self.mask = outer

    def poll(self, turn: Block) -> None:
        """Now and then, leaves the kernel if a guard has failed or a signal's handler has raised."""
        self.budget.value -= form.cost(turn) + 1
        with self.b.when(self.budget.value < 0):
            self.budget.value = _POLL
            with self.b.when(self.thread == 0):
                look_for_signals(self.b, self.watch)
            failed = (self.status + REPORTED).atomic("load") & self.status[FATAL]
            with self.b.when((failed | (self.watch + Watch.RAISED).atomic("load")) != 0):
                self.b.finish()

    def vector(self, number: Value) -> None:
        """The whole loop, for one vector of lanes."""
        kernel, (axis, width, *_) = self.kernel, self.vectors
        for dim in reversed(range(len(kernel.lanes))):
            size = kernel.lanes[dim]
            count = -(-size // width) if dim == axis else size
            number, index = number // count, number % count
            if dim == axis:
                self.count_along(kernel.indices[dim], (index * width).intrinsic("smin", size - width))
            else:
                self.values[kernel.indices[dim]] = index
        self.block(kernel.body)


def write_loop(
    b: Builder, arguments: Pointer, task: Value, thread: Value, kernel: Kernel, vectors: Vectors
) -> None:
    """The kernel that runs one task's share of the vectors."""
    function, share = _Function(b, arguments, thread, kernel, vectors), arguments[SHARE]
    with b.loop(task * share, (task * share + share).intrinsic("smin", vectors.total), once=True) as number:
        function.vector(number)
