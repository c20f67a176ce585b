"""The loops of a generated kernel.

A thread visits its columns of a row in one pass per level of reduction. If the row fits the block's
registers, values stay there between passes; otherwise each pass loads and computes them again. Threads
past the end repeat the last row or column and write nothing, so that every load is unconditional.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

from pullback.compiler.passes import Pass, plan_passes, stages
from pullback.core.dtypes import float64
from pullback.gpu.emit.sums import SumWriter
from pullback.gpu.emit.text import HEADER
from pullback.gpu.emit.tiling import is_packed
from pullback.gpu.emit.values import ValueWriter
from pullback.gpu.kernels.launch import Launch, ctype

_SHORT_SUM = 16  # rows, which keep single precision and hide the cost of one addition in double
_OVERLAPS_BELOW = 1 << 17  # points; a larger kernel gains more from `__restrict__`


class KernelWriter(ValueWriter, SumWriter):
    @cached_property
    def levels(self) -> list[int]:
        return stages(self.nodes)

    @cached_property
    def overlaps(self) -> bool:
        return math.prod(self.space.rows + self.space.columns) < _OVERLAPS_BELOW

    def passes(self) -> list[Pass]:
        """A row that fits the registers keeps every value there from one pass to the next."""
        per_row = [node.per_row for node in self.nodes]
        passes = plan_passes(self.region, per_row, [not self.tiling.looping] * len(per_row))
        self.kept = frozenset(number for each in passes for number in each.reused)
        return passes

    def stored(self, nodes: Sequence[int]) -> str:
        parts = ", ".join(map(self.name, nodes))
        return parts if len(nodes) == 1 else f"{{{parts}}}"

    def passes_through(self, number: int) -> bool:
        """Whether an access is the kernel's only one to each element of a buffer that need not be cached."""
        access, space = self.space.accesses[number], self.space
        once = self.sizes[access.buffer] == math.prod(space.rows + space.columns)
        alone = sum(other.buffer == access.buffer for other in space.accesses) == 1
        return access.buffer in space.passing and once and alone and max(self.levels) == 0

    def load(self, accesses: Iterable[int]) -> None:
        for access in sorted(accesses):
            self.line(f"{self.pack(access)} load{access}[{self.tiling.items}];")
            with self.each_item():
                if is_packed(self.space.accesses[access], self.tiling.vector):
                    read = "load_passing" if self.passes_through(access) else "*"
                    self.line(
                        f"load{access}[k] = {read}((const {self.pack(access)}*)&{self.element(access)});"
                    )
                else:
                    with self.each_lane():
                        self.line(f"load{access}[k].v[j] = {self.element(access, ' + j')};")

    def store(self, access: int) -> None:
        if is_packed(self.space.accesses[access], self.tiling.vector):
            write = "store_passing({}, {})" if self.passes_through(access) else "*{} = {}"
            at = f"({self.pack(access)}*)&{self.element(access)}"
            self.line(f"if (live && inside) {write.format(at, f'store{access}')};")
        else:
            with self.each_lane():
                self.line(f"if (live && inside) {self.element(access, ' + j')} = store{access}.v[j];")

    def visit_tile(self, step: Pass) -> None:
        sums = [(f"acc{n}", self.nodes[n].detail, self.nodes[n].args[0], "") for n in step.reductions]
        for i, sink in step.sinks.items():
            if sink.kind == "total":
                sums += [(f"sink{i}_{part}", sink.reducer, n, "live") for part, n in enumerate(sink.nodes)]
        for name, reducer, n, _ in sums:  # within a tile, sums stay in the precision of their terms
            self.accumulator(f"tile_{name}", reducer, self.nodes[n].dtype, long=False)
        stores = [sink.access for sink in step.sinks.values() if sink.kind == "store"]
        with self.each_item():
            self.lines += [f"{self.pack(access)} store{access};" for access in stores]
            define = self.prepare_vector(step.computed, step.roots)
            with self.each_lane():
                define()
                for name, reducer, n, _ in sums:
                    self.combine(f"tile_{name}", reducer, self.name(n), "inside")
                for i, sink in step.sinks.items():
                    if sink.kind == "store":
                        self.line(f"store{sink.access}.v[j] = {self.stored(sink.nodes)};")
                    elif sink.kind == "pick":
                        test, position, *parts = sink.nodes
                        target = f"b{self.space.accesses[sink.access].buffer}[{self.name(position)}]"
                        self.line(
                            f"if (live && inside && {self.name(test)}) {target} = {self.stored(parts)};"
                        )
                    elif sink.kind == "columns":
                        for part, n in enumerate(sink.nodes):
                            self.combine(
                                f"{'short' if i in self.short else 'sink'}{i}_{part}[e]",
                                sink.reducer,
                                self.name(n),
                                "live",
                            )
            for access in stores:
                self.store(access)
        for name, reducer, _, condition in sums:
            self.combine(name, reducer, f"tile_{name}", condition)

    def visit_row(self) -> None:
        self.line("const bool live = first + ty < rows;")
        row = "rows - 1 - (first + ty)" if self.space.backwards else "first + ty"
        self.indices("r", f"live ? {row} : rows - 1", self.space.rows)
        for i, access in enumerate(self.space.accesses):
            offset = self.parameter(f"offset{i}", access.offset) if access.offset else "0"
            self.line(f"const I row{i} = {' + '.join([offset, *self.terms(i, 'r', access.rows)])};")
        passes, looping = self.passes(), self.tiling.looping
        self.lines += [f"{self.declared(n)}[{self.tiling.elements}];" for n in sorted(self.kept)]

        def accesses(numbers: Iterable[int]) -> set[int]:
            return {self.nodes[n].detail[0] for n in numbers if self.nodes[n].kind == "load"}

        # A row that stays in registers is requested all at once, before the first barrier.
        everything = accesses(n for step in passes for n in step.computed)
        loaded = set() if looping else {a for a in everything if any(self.space.accesses[a].rows)}
        self.load(loaded)
        for stage, step in enumerate(passes):
            here = (n for n, at in enumerate(self.levels) if at == stage)
            self.define(n for n in here if self.nodes[n].per_row and self.nodes[n].kind != "reduce")
            for n in step.reductions:
                self.accumulator(f"acc{n}", self.nodes[n].detail, self.nodes[n].dtype, long=looping)
            if step.roots and looping:
                with self.block(
                    "for (I tile = I(blockIdx.x) * width; tile < columns; tile += I(gridDim.x) * width)"
                ):
                    self.load(accesses(step.computed))
                    self.visit_tile(step)
            elif step.roots:
                self.load(accesses(step.computed) - loaded)
                loaded |= accesses(step.computed)
                self.visit_tile(step)
            self.reduce_rows(step.reductions, only_barrier=len(passes) == 2)

        leader = "live && tx == 0 && blockIdx.x == 0"
        for i, sink in enumerate(self.sinks):
            if sink.kind == "row_store":
                self.line(f"if ({leader}) {self.element(sink.access)} = {self.stored(sink.nodes)};")
            elif sink.kind == "row_total":
                for part, n in enumerate(sink.nodes):
                    self.combine(f"sink{i}_{part}", sink.reducer, self.name(n), leader)

    @cached_property
    def short(self) -> set[int]:
        """The sums of columns that take a few rows in single precision, before each goes on in double."""
        return set()

    def flush_short_sums(self) -> None:
        for i in sorted(self.short):
            for part in range(len(self.sinks[i].nodes)):
                with self.block("#pragma unroll", f"for (int e = 0; e < {self.tiling.elements}; ++e)"):
                    self.line(f"sink{i}_{part}[e] += short{i}_{part}[e], short{i}_{part}[e] = 0;")

    def body(self) -> None:
        tiling, reduces = self.tiling, max(self.levels) > 0
        self.lines += ["pb::await_earlier();"] * self.overlaps
        for name, sizes in (("rows", self.space.rows), ("columns", self.space.columns)):
            self.line(f"const I {name} = {self.parameter(f'all_{name}', math.prod(sizes))};")
        if self.sized:
            self.line(f"__builtin_assume(blockIdx.x < {tiling.grid[0]} && blockIdx.y < {tiling.grid[1]});")
            self.line(f"__builtin_assume(threadIdx.x < {tiling.threads});")
        shift = tiling.across.bit_length() - 1  # only a reduction within rows needs it at compile time
        self.line(f"const int shift = {shift if reduces else self.parameter('log_across', shift, 'int')};")
        self.line(f"const int across = 1 << shift, down = {tiling.threads} >> shift;")
        if tiling.rows_first:
            self.line("const int tx = threadIdx.x / down, ty = threadIdx.x % down;")
        else:
            self.line("const int tx = threadIdx.x & (across - 1), ty = threadIdx.x >> shift;")
        self.line(
            f"const I width = across * {tiling.elements}, tile = {'0' if reduces else 'blockIdx.x * width'};"
        )

        sums = {}
        for i, sink in enumerate(self.sinks):
            count = tiling.elements if sink.kind == "columns" else 0
            # Beside a row in registers there is no room for wide column sums, and a block has few rows.
            long = not (count and reduces)
            for part, n in enumerate(sink.nodes if sink.reducer else ()):
                sums[i] = self.accumulator(f"sink{i}_{part}", sink.reducer, self.nodes[n].dtype, long, count)
                if (
                    long
                    and count
                    and sums[i] is float64 is not self.nodes[n].dtype
                    and self.tiling.slow_doubles
                ):
                    self.short.add(i)
                    self.accumulator(f"short{i}_{part}", sink.reducer, self.nodes[n].dtype, False, count)
        self.lines += ["int turns = 0;"] * bool(self.short)
        light = not reduces and len(self.nodes) < 16 and any(sink.kind == "columns" for sink in self.sinks)
        blocks = f"I({tiling.grid[1] if self.sized else 'gridDim.y'})"
        loop = f"for (I first = I(blockIdx.y) * down; first < rows; first += {blocks} * down)"
        with self.block(f"#pragma unroll {4 if light else 1}", loop):
            self.visit_row()
            if self.short:
                with self.block(f"if (++turns % {_SHORT_SUM} == 0)"):
                    self.flush_short_sums()
        self.flush_short_sums()
        for i, dtype in sums.items():
            self.write_sink(i, dtype)

    def index_type(self) -> str:
        extents = [*self.sizes, math.prod(self.space.rows), math.prod(self.space.columns)]
        for access in self.space.accesses:
            steps = zip(access.rows + access.columns, self.space.rows + self.space.columns)
            extents.append(abs(access.offset) + sum(abs(stride) * (size - 1) for stride, size in steps))
        return "long long" if max(extents) >= 1 << 30 else "int"

    def launch(self) -> Launch:
        with self.block(""):
            self.body()
        by_value = {node.detail[0] for node in self.nodes if node.kind == "scalar"}
        operands = len(self.buffers) - len(self.sinks)
        shared = {i for result, operand in self.space.overwrites for i in (operands + result, operand)}
        suffixes = dict.fromkeys(shared, "*") | dict.fromkeys(by_value, "")
        pointer = "*" if self.overlaps else "* __restrict__"
        declared = [
            f"{'const ' * (i < operands)}{ctype(dtype)}{suffixes.get(i, pointer)} b{i}"
            for i, dtype in enumerate(self.buffers)
        ]
        declared += [f"{ctype(p.dtype)}{pointer} partial{i}" for i, p in enumerate(self.partials)]
        args = [...] * len(declared) + [value for _, value in self.parameters.values()]
        declared += [f"{kind} {name}" for name, (kind, _) in self.parameters.items()]
        index, threads = self.index_type(), self.tiling.threads
        types = f"using I = {index};\nusing U = unsigned {index};"
        bounds = f"__launch_bounds__({threads}, {self.tiling.residents})"
        head = f"__global__ void {bounds} fused({', '.join(declared)})"
        source = "\n".join([HEADER + types, *self.functions, head, *self.lines])
        return Launch(source, "fused", self.tiling.grid, threads, tuple(args), overlaps=self.overlaps)
