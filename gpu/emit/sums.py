"""The C++ for reductions: within a row, within a block, and across blocks in a second kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from pullback.core import dtypes as dt
from pullback.gpu.emit.text import HEADER, Text
from pullback.gpu.kernels.launch import Launch, ceil_div, ctype
from pullback.ops.cumulative import widened
from pullback.ops.reduce import Reduction, reduce_max, reduce_min, reduce_prod, reduce_sum

_FUNCTORS: dict[Reduction | None, str] = {
    reduce_sum: "Sum",
    reduce_prod: "Prod",
    reduce_max: "Max",
    reduce_min: "Min",
}


class Partials(NamedTuple):
    """What each block leaves in scratch memory for the second kernel to combine into `buffer`."""

    buffer: int
    reducer: Reduction | None
    dtype: dt.DType
    rows: int
    columns: int


def _widened(dtype: dt.DType, reducer: Reduction | None, long: bool) -> dt.DType:
    """What a reduction accumulates in. A `long` sum of floats would drift in single precision."""
    if dtype.itemsize < 4:
        return dt.int32
    return widened(dtype) if long and reducer is reduce_sum else dtype


class SumWriter(Text):
    """A row reduction accumulates in `acc<node>`, and a sink in `sink<number>_<part>`."""

    @cached_property
    def partials(self) -> list[Partials]:
        return []

    def accumulator(
        self, name: str, reducer: Reduction | None, dtype: dt.DType, long: bool, count: int = 0
    ) -> dt.DType:
        """Declare one accumulator, or an array of `count`."""
        dtype = _widened(dtype, reducer, long)
        identity = f"{_FUNCTORS[reducer]}::identity<{ctype(dtype)}>()"
        start = f"[{count}] = {{{', '.join([identity] * count)}}}" if count else f" = {identity}"
        self.line(f"{ctype(dtype)} {name}{start};")
        return dtype

    def combine(self, name: str, reducer: Reduction | None, value: str, condition: str = "") -> None:
        update = f"{name} = {_FUNCTORS[reducer]}()({name}, decltype(+{name})({value}));"
        self.line(f"if ({condition}) {update}" if condition else update)

    def reduce_rows(self, numbers: Sequence[int], only_barrier: bool) -> None:
        """Combine the threads' accumulators, so that every thread of a row has the row's results."""
        if not numbers:
            return
        across, down = self.tiling.across, self.tiling.down
        first, last = (min(down, 32), 32) if self.tiling.rows_first else (1, min(across, 32))
        lanes = last // first if across > 1 else 1
        shared = across > lanes
        for n in numbers:
            if lanes > 1:
                self.line(
                    f"acc{n} = across_lanes<{_FUNCTORS[self.nodes[n].detail]}, {first}, {last}>(acc{n});"
                )
            if shared:
                self.line(f"__shared__ alignas(16) decltype(acc{n}) warps{n}[{down}][{across // lanes}];")
                self.line(f"if (tx % {lanes} == 0) warps{n}[ty][tx / {lanes}] = acc{n};")
        if shared:
            self.line("__syncthreads();")
        for n in numbers:
            value = f"across_warps<{_FUNCTORS[self.nodes[n].detail]}>(warps{n}[ty])" if shared else f"acc{n}"
            self.line(f"const {ctype(self.nodes[n].dtype)} v{n} = {value};")
        if shared and only_barrier:
            self.line("__syncthreads();  // before the next row overwrites what was just read")

    def write_sink(self, number: int, dtype: dt.DType) -> None:
        """Combine a sink within the block, and write it: as the result, if no other block has a share."""
        sink, (column_blocks, row_blocks) = self.sinks[number], self.tiling.grid
        op, parts, threads = _FUNCTORS[sink.reducer], len(sink.nodes), self.tiling.threads
        buffer = self.space.accesses[sink.access].buffer
        blocks = row_blocks if sink.kind == "columns" else column_blocks * row_blocks
        target = f"(({ctype(dt.real_of(self.buffers[buffer]))}*)b{buffer})"
        if blocks > 1:
            target = f"partial{len(self.partials)}"
            self.partials.append(Partials(buffer, sink.reducer, dtype, blocks, self.sizes[buffer] * parts))
        for part in range(parts):
            name = f"sink{number}_{part}"
            if sink.kind == "columns":
                with self.each_item(), self.each_lane():
                    self.line(f"if (down > 1) {name}[e] = down_block<{op}, {threads}>({name}[e], across);")
                    at = f"(pb::i64(blockIdx.y) * columns + column + j) * {parts} + {part}"
                    self.line(f"if (ty == 0 && inside) {target}[{at}] = {name}[e];")
            else:
                self.line(f"{name} = whole_block<{op}>({name});")
                at = f"(blockIdx.y * gridDim.x + blockIdx.x) * {parts} + {part}"
                self.line(f"if (threadIdx.x == 0) {target}[{at}] = {name};")


def second_kernel(partials: Sequence[Partials], buffers: Sequence[dt.DType]) -> Launch:
    """The kernel that combines the blocks' partial results, for all sinks at once."""
    pointers, sizes, lines, args, blocks = [], [], [], [], 0
    for i, (buffer, reducer, dtype, rows, columns) in enumerate(partials):
        width = min(32, 1 << (columns - 1).bit_length())
        pointers.append(f"{ctype(dt.real_of(buffers[buffer]))}* out{i}, const {ctype(dtype)}* partial{i}")
        sizes.append(f"int rows{i}, pb::i64 columns{i}, int width{i}, unsigned start{i}")
        finish = f"finish<{_FUNCTORS[reducer]}, {ctype(_widened(dtype, reducer, long=True))}>"
        operands = f"out{i}, partial{i}, rows{i}, columns{i}, width{i}, blockIdx.x - start{i}"
        lines.append(f"  if (blockIdx.x >= start{i}) return {finish}({operands});")
        args += [rows, columns, width, blocks]
        blocks += ceil_div(columns, width)
    head = f"__global__ void __launch_bounds__(1024) second({', '.join(pointers + sizes)}) {{"
    source = "\n".join([HEADER + head, "  pb::await_earlier();", *lines[::-1], "}"])
    return Launch(source, "second", blocks, 1024, (*[...] * 2 * len(partials), *args), overlaps=True)
