"""CUDA C++ for a fused region.

A thread visits its columns of a row in one pass per level of reduction. If the row fits the block's
registers, values stay there between passes; otherwise each pass loads and computes them again. Threads
past the end repeat the last row or column and write nothing, so that every load is unconditional.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from pullback.compiler.region import Node, Region, Sink, Space
from pullback.core import dtypes as dt
from pullback.gpu.emit_tiling import Tiling, ceil_div, choose, is_packed
from pullback.gpu.kernels.launch import STATUS, Launch, ctype, cuda_source

_HEADER = cuda_source(__file__, "kernels/fused.cuh") + '#line 1 "generated"\n'
_UNROLL = "#pragma unroll"


class Partials(NamedTuple):
    """What each block leaves in scratch memory for the second kernel to combine into `buffer`."""

    buffer: int
    reducer: str
    dtype: dt.DType
    rows: int
    columns: int


class Kernels(NamedTuple):
    """`first` takes every buffer and then each of `partials`; `second` takes their pairs of addresses."""

    first: Launch
    partials: list[Partials]
    second: Launch | None


def _widened(dtype: dt.DType, long: bool) -> dt.DType:
    """What reductions of `dtype` accumulate in. A `long` sum of floats would drift in single precision."""
    return dt.int32 if dtype.itemsize < 4 else dt.float64 if long and dtype is dt.float32 else dtype


def _constant(node: Node) -> str:
    bits = int.from_bytes(node.detail, "little")
    if node.dtype.kind != "f":
        return f"{bits}ull"
    return f"__int_as_float({bits:#x})" if node.dtype is dt.float32 else f"__longlong_as_double({bits:#x}ull)"


class _Writer:
    def __init__(self, region: Region, space: Space, tiling: Tiling, sizes: Sequence[int]) -> None:
        self.nodes, self.sinks, self.buffers = region
        self.space, self.tiling, self.sizes = space, tiling, sizes
        self.lines: list[str] = []
        self.parameters: dict[str, tuple[str, Any]] = {}
        self.partials: list[Partials] = []
        self.kept: set[int] = set()
        self.uses = Counter(arg for item in self.nodes for arg in item.args)
        self.uses.update(part for sink in self.sinks for part in sink.nodes)
        self.stages: list[int] = []
        for node in self.nodes:
            self.stages.append(
                max((self.stages[arg] for arg in node.args), default=0) + (node.kind == "reduce")
            )
        self.reduces = max(self.stages) > 0
        self.threads = tiling.across * tiling.down
        self.count = tiling.items * tiling.vector

    # Text

    def line(self, text: str) -> None:
        self.lines.append(text)

    @contextmanager
    def block(self, *head: str) -> Iterator[None]:
        self.lines += [*head[:-1], f"{head[-1]} {{".lstrip()]
        start = len(self.lines)
        yield
        self.lines[start:] = [f"  {line}" for line in self.lines[start:]] + ["}"]

    def parameter(self, name: str, value: Any, kind: str = "I") -> str:
        self.parameters[name] = kind, value
        return name

    def name(self, number: int) -> str:
        return f"v{number}[e]" if number in self.kept else f"v{number}"

    # Addresses

    def indices(self, prefix: str, flat: str, sizes: Sequence[int]) -> None:
        """Declare the index along each dimension, from the flat one."""
        self.line(f"U {prefix}0 = {flat};")
        for dim in range(len(sizes) - 1, 0, -1):
            size = self.parameter(f"size_{prefix}{dim}", sizes[dim], "U")
            self.line(f"const U {prefix}{dim} = {prefix}0 % {size}; {prefix}0 /= {size};")

    def terms(self, access: int, prefix: str, strides: Sequence[int], lane: str = "") -> Iterator[str]:
        for dim, stride in enumerate(strides):
            index = f"I({prefix}{dim}{lane if dim == len(strides) - 1 else ''})"
            if stride:
                yield (
                    index
                    if stride == 1
                    else f"{index} * {self.parameter(f'step{access}_{prefix}{dim}', stride)}"
                )

    def position(self, access: int, lane: str = "") -> str:
        return " + ".join(
            [f"row{access}", *self.terms(access, "c", self.space.accesses[access].columns, lane)]
        )

    def element(self, access: int, lane: str = "") -> str:
        return f"b{self.space.accesses[access].buffer}[{self.position(access, lane)}]"

    def pack(self, access: int) -> str:
        return f"pb::Pack<{ctype(self.buffers[self.space.accesses[access].buffer])}, {self.tiling.vector}>"

    @contextmanager
    def each_item(self) -> Iterator[None]:
        tiling = self.tiling
        with self.block(_UNROLL, f"for (int k = 0; k < {tiling.items}; ++k)"):
            self.line(f"const I column = tile + (k * across + tx) * {tiling.vector};")
            self.line("const bool inside = column < columns;")
            self.indices("c", f"inside ? column : columns - {tiling.vector}", self.space.columns)
            yield

    def each_lane(self) -> Any:
        vector = self.tiling.vector
        return self.block(_UNROLL, f"for (int j = 0, e = k * {vector}; j < {vector}; ++j, ++e)")

    # Values

    def expression(self, number: int) -> str:
        node = self.nodes[number]
        args = [self.name(arg) for arg in node.args]
        if node.kind == "const":
            return _constant(node)
        if node.kind == "index":
            return self.position(node.detail, " + j")
        if node.kind == "guard":
            slot, poisons = node.detail
            failure = self.parameter(f"failure{slot}", self.space.failures[slot], "int")
            report = f"pb_fail({self.parameter('status', STATUS, 'void*')}, {failure}, {args[2]})"
            poison = f"pb::not_a_number<{ctype(node.dtype)}>()" if node.dtype.kind == "f" else "0"
            return f"{args[1]} ? ({report}, {poison if poisons else args[0]}) : {args[0]}"
        if node.kind == "map":
            name, template = node.detail
            dtype = self.nodes[node.args[-1]].dtype
            if name == "multiply" and dtype.kind == "f" and self.uses[number] > 1:
                # Fusing it into one reader alone would make `x - max(x)` differ from 0 at the maximum.
                template = "__fmul_rn({0}, {1})" if dtype is dt.float32 else "__dmul_rn({0}, {1})"
            unsigned = ctype(dt.uint64 if dtype.itemsize > 4 else dt.uint32)
            return str(template.format(*args, T=ctype(dtype), U=unsigned, R=ctype(node.dtype)))
        source, part = node.detail
        buffer = self.space.accesses[source].buffer if node.kind == "load" else source
        if node.kind == "load":
            value = self.element(source) if node.per_row else f"load{source}[k].v[j]"
        elif node.kind == "lookup":
            last = self.parameter(f"last{buffer}", self.sizes[buffer] - 1, "pb::i64")
            value = f"b{buffer}[I(max(0ll, min({args[0]}, {last})))]"
        else:
            value = f"b{buffer}"
        return f"{value}.{('re', 'im')[part]}" if self.buffers[buffer].kind == "c" else value

    def define(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            declared = "" if number in self.kept else f"const {ctype(self.nodes[number].dtype)} "
            self.line(f"{declared}{self.name(number)} = {self.expression(number)};")

    def stored(self, sink: Sink) -> str:
        parts = ", ".join(map(self.name, sink.nodes))
        return parts if len(sink.nodes) == 1 else f"{{{parts}}}"

    def sources(self, roots: Iterable[int]) -> set[int]:
        """The nodes that vary along a row and that `roots` need."""
        found = {root for root in roots if not self.nodes[root].per_row}
        for number in range(max(found, default=0), -1, -1):
            if number in found:
                found.update(arg for arg in self.nodes[number].args if not self.nodes[arg].per_row)
        return found

    # Reductions

    def accumulator(self, name: str, reducer: str, dtype: dt.DType, long: bool) -> None:
        kind = ctype(_widened(dtype, long and reducer == "sum"))
        self.line(f"{kind} {name} = {reducer.title()}::identity<{kind}>();")

    def combine(self, name: str, reducer: str, value: str, condition: str = "") -> None:
        update = f"{name} = {reducer.title()}()({name}, decltype(+{name})({value}));"
        self.line(f"if ({condition}) {update}" if condition else update)

    def reduce_rows(self, numbers: Sequence[int]) -> None:
        """Combine the threads' accumulators, so that every thread of a row has the row's results."""
        across, down = self.tiling.across, self.tiling.down
        first, last = (min(down, 32), 32) if self.tiling.rows_first else (1, min(across, 32))
        lanes = last // first if across > 1 else 1
        for number in numbers:
            op = self.nodes[number].detail.title()
            if lanes > 1:
                self.line(f"acc{number} = across_lanes<{op}, {first}, {last}>(acc{number});")
            if across > lanes:
                self.line(f"__shared__ decltype(acc{number}) warps{number}[{down}][{across // lanes}];")
                self.line(f"if (tx % {lanes} == 0) warps{number}[ty][tx / {lanes}] = acc{number};")
        if across > lanes:
            self.line("__syncthreads();")
        for number in numbers:
            node = self.nodes[number]
            value = (
                f"across_warps<{node.detail.title()}>(warps{number}[ty])"
                if across > lanes
                else f"acc{number}"
            )
            self.line(f"const {ctype(node.dtype)} v{number} = {value};")
        if across > lanes and max(self.stages) == 1:
            self.line("__syncthreads();  // before the next row overwrites what was just read")

    # The kernel

    def one_pass(
        self, nodes: list[int], loads: set[int], reductions: list[int], sinks: dict[int, Sink]
    ) -> None:
        """One visit to a tile's columns."""
        vector = self.tiling.vector
        sums = [(f"acc{n}", self.nodes[n].detail, self.nodes[n].args[0], "") for n in reductions]
        sums += [
            (f"sink{i}_{part}", sink.reducer, node, "live")
            for i, sink in sinks.items()
            if sink.kind == "total"
            for part, node in enumerate(sink.nodes)
        ]
        for access in sorted(loads):
            self.line(f"{self.pack(access)} load{access}[{self.tiling.items}];")
        if loads:
            with self.each_item():
                for access in sorted(loads):
                    if is_packed(self.space.accesses[access], vector):
                        self.line(f"load{access}[k] = *(const {self.pack(access)}*)&{self.element(access)};")
                    else:
                        with self.each_lane():
                            self.line(f"load{access}[k].v[j] = {self.element(access, ' + j')};")
        # Within a tile, sums stay in the precision of their terms.
        for name, reducer, node, _ in sums:
            self.accumulator(f"tile_{name}", reducer, self.nodes[node].dtype, long=False)
        stores = [sink for sink in sinks.values() if sink.kind == "store"]
        with self.each_item():
            for sink in stores:
                self.line(f"{self.pack(sink.access)} store{sink.access};")
            with self.each_lane():
                self.define(nodes)
                for name, reducer, node, _ in sums:
                    self.combine(f"tile_{name}", reducer, self.name(node), "inside")
                for i, sink in sinks.items():
                    if sink.kind == "store":
                        self.line(f"store{sink.access}.v[j] = {self.stored(sink)};")
                    elif sink.kind == "columns":
                        for part, node in enumerate(sink.nodes):
                            self.combine(f"sink{i}_{part}[e]", sink.reducer, self.name(node), "live")
            for access in (sink.access for sink in stores):
                if is_packed(self.space.accesses[access], vector):
                    self.line(
                        f"if (live && inside) *({self.pack(access)}*)&{self.element(access)} = store{access};"
                    )
                else:
                    with self.each_lane():
                        self.line(f"if (live && inside) {self.element(access, ' + j')} = store{access}.v[j];")
        for name, reducer, _, condition in sums:
            self.combine(name, reducer, f"tile_{name}", condition)

    def one_row(self) -> None:
        stages, looping = self.stages, self.tiling.looping
        self.line("const bool live = first + ty < rows;")
        self.indices("r", "live ? first + ty : rows - 1", self.space.rows)
        for i, access in enumerate(self.space.accesses):
            offset = self.parameter(f"offset{i}", access.offset) if access.offset else "0"
            self.line(f"const I row{i} = {' + '.join([offset, *self.terms(i, 'r', access.rows)])};")

        passes, done = [], set[int]()
        for stage in range(max(stages) + 1):
            reductions = [
                n for n, node in enumerate(self.nodes) if node.kind == "reduce" and stages[n] == stage + 1
            ]
            sinks = {
                i: sink
                for i, sink in enumerate(self.sinks)
                if not sink.kind.startswith("row_") and max(stages[n] for n in sink.nodes) == stage
            }
            roots = [self.nodes[n].args[0] for n in reductions] + [
                n for sink in sinks.values() for n in sink.nodes
            ]
            nodes = sorted(self.sources(roots) - done)
            self.kept |= done & {*roots, *(arg for n in nodes for arg in self.nodes[n].args)}
            done |= set() if looping else set(nodes)
            passes.append((nodes, reductions, sinks))
        for number in sorted(self.kept):
            self.line(f"{ctype(self.nodes[number].dtype)} v{number}[{self.count}];")

        loaded: set[int] = set()
        for stage, (nodes, reductions, sinks) in enumerate(passes):
            self.define(
                n
                for n, node in enumerate(self.nodes)
                if node.per_row and stages[n] == stage and node.kind != "reduce"
            )
            if not reductions and not sinks:
                continue
            for n in reductions:
                self.accumulator(f"acc{n}", self.nodes[n].detail, self.nodes[n].dtype, long=looping)
            # A row that stays in registers is requested all at once, before the first barrier.
            early = [
                n
                for n in done
                if self.nodes[n].kind == "load" and any(self.space.accesses[self.nodes[n].detail[0]].rows)
            ]
            loads = {self.nodes[n].detail[0] for n in nodes + early if self.nodes[n].kind == "load"} - loaded
            if looping:
                with self.block(
                    "for (I tile = I(blockIdx.x) * width; tile < columns; tile += I(gridDim.x) * width)"
                ):
                    self.one_pass(nodes, loads, reductions, sinks)
            else:
                loaded |= loads
                self.one_pass(nodes, loads, reductions, sinks)
            if reductions:
                self.reduce_rows(reductions)

        for i, sink in enumerate(self.sinks):
            leader = "live && tx == 0 && blockIdx.x == 0"
            if sink.kind == "row_store":
                self.line(f"if ({leader}) {self.element(sink.access)} = {self.stored(sink)};")
            elif sink.kind == "row_total":
                for part, node in enumerate(sink.nodes):
                    self.combine(f"sink{i}_{part}", sink.reducer, self.name(node), leader)

    def write_sums(self, i: int, sink: Sink, dtype: dt.DType) -> None:
        """Combine a sink's accumulators within the block, and write them: as results, if no other block has any."""
        op, parts, (column_blocks, row_blocks) = sink.reducer.title(), len(sink.nodes), self.tiling.grid
        by_column, buffer = sink.kind == "columns", self.space.accesses[sink.access].buffer
        blocks = row_blocks if by_column else column_blocks * row_blocks
        target = f"(({ctype(dt.real_of(self.buffers[buffer]))}*)b{buffer})"
        if blocks > 1:
            target = f"partial{len(self.partials)}"
            self.partials.append(Partials(buffer, op, dtype, blocks, self.sizes[buffer] * parts))
        for part in range(parts):
            if by_column:
                with self.each_item(), self.each_lane():
                    self.line(
                        f"const auto x = across < {self.threads} ? down_block<{op}, {self.threads}>(sink{i}_{part}[e], across) : sink{i}_{part}[e];"
                    )
                    self.line(
                        f"if (ty == 0 && inside) {target}[(pb::i64(blockIdx.y) * columns + column + j) * {parts} + {part}] = x;"
                    )
            else:
                self.line(f"sink{i}_{part} = whole_block<{op}>(sink{i}_{part});")
                self.line(
                    f"if (threadIdx.x == 0) {target}[(blockIdx.y * gridDim.x + blockIdx.x) * {parts} + {part}] = sink{i}_{part};"
                )

    def body(self) -> None:
        tiling, across = self.tiling, self.tiling.across
        self.parameter("rows", math.prod(self.space.rows))
        self.parameter("columns", math.prod(self.space.columns))
        shift = across.bit_length() - 1  # only a reduction within rows needs it at compile time
        self.line(
            f"const int shift = {shift if self.reduces else self.parameter('log_across', shift, 'int')};"
        )
        self.line(
            f"const int across = 1 << shift, down = {self.threads} >> shift, width = across * {self.count};"
        )
        if tiling.rows_first:
            self.line("const int tx = threadIdx.x / down, ty = threadIdx.x % down;")
        else:
            self.line("const int tx = threadIdx.x & (across - 1), ty = threadIdx.x >> shift;")
        self.line(f"const I tile = {'0' if self.reduces else 'I(blockIdx.x) * width'};")

        sums = {}
        for i, sink in enumerate(self.sinks):
            if sink.reducer:
                # Beside a row in registers there is no room for wide column sums, and a block has few rows.
                long = sink.reducer == "sum" and not (sink.kind == "columns" and self.reduces)
                sums[i] = _widened(self.nodes[sink.nodes[0]].dtype, long)
                kind = ctype(sums[i])
                identity = f"{sink.reducer.title()}::identity<{kind}>()"
                for part in range(len(sink.nodes)):
                    if sink.kind == "columns":
                        self.line(
                            f"{kind} sink{i}_{part}[{self.count}] = {{{', '.join([identity] * self.count)}}};"
                        )
                    else:
                        self.line(f"{kind} sink{i}_{part} = {identity};")
        unroll = (
            4
            if not self.reduces and len(self.nodes) < 16 and any(s.kind == "columns" for s in self.sinks)
            else 1
        )
        loop = "for (I first = I(blockIdx.y) * down; first < rows; first += I(gridDim.y) * down)"
        with self.block(f"{_UNROLL} {unroll}", loop):
            self.one_row()
        for i, dtype in sums.items():
            self.write_sums(i, self.sinks[i], dtype)

    def launch(self) -> Launch:
        with self.block(""):
            self.body()
        by_value = {node.detail[0] for node in self.nodes if node.kind == "scalar"}
        first_result = len(self.buffers) - len(self.sinks)
        declared = [
            f"{ctype(dtype)} b{i}"
            if i in by_value
            else f"{'const ' * (i < first_result)}{ctype(dtype)}* __restrict__ b{i}"
            for i, dtype in enumerate(self.buffers)
        ]
        declared += [f"{ctype(p.dtype)}* __restrict__ partial{i}" for i, p in enumerate(self.partials)]
        args = [...] * len(declared) + [value for _, value in self.parameters.values()]
        declared += [f"{kind} {name}" for name, (kind, _) in self.parameters.items()]
        extents = [*self.sizes, math.prod(self.space.rows), math.prod(self.space.columns)]
        extents += [_reach(access, self.space) for access in self.space.accesses if access.buffer < 0]
        index = "long long" if max(extents) >= 1 << 30 else "int"
        head = f"__global__ void __launch_bounds__({self.threads}) fused({', '.join(declared)})"
        source = "\n".join(
            [f"{_HEADER}using I = {index};", f"using U = unsigned {index};", head, *self.lines]
        )
        return Launch(source, "fused", self.tiling.grid, self.threads, tuple(args))


def _reach(access: Any, space: Space) -> int:
    """A bound on the positions of an access."""
    steps = zip(access.rows + access.columns, space.rows + space.columns)
    return int(abs(access.offset) + sum(abs(stride) * size for stride, size in steps))


def _second(partials: Sequence[Partials], buffers: Sequence[dt.DType]) -> Launch:
    """The kernel that combines the blocks' partial results, for all sinks at once."""
    pointers, declared, lines, args, blocks = [], [], [], [], 0
    for i, (buffer, reducer, dtype, rows, columns) in enumerate(partials):
        width = min(32, 1 << (columns - 1).bit_length())
        pointers.append(f"{ctype(dt.real_of(buffers[buffer]))}* out{i}, const {ctype(dtype)}* partial{i}")
        declared.append(f"int rows{i}, pb::i64 columns{i}, int width{i}, unsigned start{i}")
        call = f"finish<{reducer}, {ctype(_widened(dtype, reducer == 'Sum'))}>"
        lines.append(
            f"if (blockIdx.x >= start{i}) return {call}(out{i}, partial{i}, rows{i}, columns{i}, width{i}, blockIdx.x - start{i});"
        )
        args += [rows, columns, width, blocks]
        blocks += ceil_div(columns, width)
    head = f"__global__ void __launch_bounds__(1024) second({', '.join(pointers + declared)}) {{"
    return Launch(
        "\n".join([_HEADER + head, *lines[::-1], "}"]),
        "second",
        blocks,
        1024,
        (*[...] * 2 * len(partials), *args),
    )


def emit(region: Region, space: Space, sizes: Sequence[int], multiprocessors: int) -> Kernels:
    """The launches that compute a region whose buffers have `sizes` elements. Needs no device."""
    writer = _Writer(region, space, choose(region, space, multiprocessors), sizes)
    first = writer.launch()
    return Kernels(
        first, writer.partials, _second(writer.partials, region.buffers) if writer.partials else None
    )
