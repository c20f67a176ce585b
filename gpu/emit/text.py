"""The text of one kernel as it is written: its lines, its parameters and its addressing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from pullback.compiler.region import Region, Space
from pullback.gpu.emit.tiling import Tiling
from pullback.gpu.kernels.launch import ctype, cuda_source

HEADER = cuda_source(__file__, "fused.cuh") + '#line 1 "generated"\n'
_SIZED_FROM = 1 << 14  # points; in a smaller kernel, the launch hides the arithmetic on indices


def _is_worth_sizing(region: Region, space: Space) -> bool:
    """Whether a loop would spend much of a kernel's time on indices, were its sizes arguments."""
    indexes = len(space.rows) > 1 or len(space.columns) > 1 or any(n.kind == "index" for n in region.nodes)
    return space.looped and indexes and math.prod(space.rows + space.columns) >= _SIZED_FROM


class Text:
    """In the kernel, `I` and `U` are the index types, `b0` is the first buffer, and `v0` the first node."""

    def __init__(self, region: Region, space: Space, tiling: Tiling, sizes: Sequence[int]) -> None:
        self.region = region
        self.nodes, self.sinks, self.buffers = region
        self.space, self.tiling, self.sizes = space, tiling, sizes
        self.sized = _is_worth_sizing(region, space)
        self.lines: list[str] = []
        self.parameters: dict[str, tuple[str, Any]] = {}

    def line(self, text: str) -> None:
        self.lines.append(text)

    @contextmanager
    def block(self, *head: str) -> Iterator[None]:
        self.lines += [*head[:-1], f"{head[-1]} {{".lstrip()]
        start = len(self.lines)
        yield
        self.lines[start:] = [f"  {line}" for line in self.lines[start:]] + ["}"]

    def parameter(self, name: str, value: Any, kind: str = "I") -> str:
        """Pass `value` at run time, so that it is no part of the source; a size may be compiled in."""
        if self.sized and isinstance(value, int):
            return f"{kind}({value})"
        self.parameters[name] = kind, value
        return name

    def indices(self, prefix: str, flat: str, sizes: Sequence[int]) -> None:
        """Declare the index along each dimension, from the flat one."""
        self.line(f"U {prefix}0 = {flat};")
        for dim in range(len(sizes) - 1, 0, -1):
            size = self.parameter(f"size_{prefix}{dim}", sizes[dim], "U")
            self.line(f"const U {prefix}{dim} = {prefix}0 % {size}; {prefix}0 /= {size};")

    def terms(self, access: int, prefix: str, strides: Sequence[int], lane: str = "") -> Iterator[str]:
        for dim, stride in enumerate(strides):
            index = f"I({prefix}{dim}{lane if dim == len(strides) - 1 else ''})"
            if stride == 1:
                yield index
            elif stride:
                yield f"{index} * {self.parameter(f'step{access}_{prefix}{dim}', stride)}"

    def position(self, access: int, lane: str = "") -> str:
        return " + ".join(
            [f"row{access}", *self.terms(access, "c", self.space.accesses[access].columns, lane)]
        )

    def element(self, access: int, lane: str = "") -> str:
        buffer, position = self.space.accesses[access].buffer, self.position(access, lane)
        if self.space.accesses[access].strays:  # as an unsigned number, a negative position is too large
            last = self.parameter(f"end{buffer}", self.sizes[buffer] - 1, "U")
            position = f"clamped(U({position}), {last})"
        return f"b{buffer}[{position}]"

    def pack(self, access: int) -> str:
        """The type of one vector of an access."""
        return f"pb::Pack<{ctype(self.buffers[self.space.accesses[access].buffer])}, {self.tiling.vector}>"

    @contextmanager
    def each_item(self) -> Iterator[None]:
        """A loop of `k` over the thread's vectors in a tile."""
        items, vector = self.tiling.items, self.tiling.vector
        with self.block("#pragma unroll", f"for (int k = 0; k < {items}; ++k)"):
            self.line(f"const I ahead = tile + (k * across + tx) * {vector};")
            self.line("const bool inside = ahead < columns;")
            self.line(f"const I column = {f'columns - {vector} - ' * self.space.backwards}ahead;")
            self.indices("c", f"inside ? column : columns - {vector}", self.space.columns)
            yield

    def each_lane(self) -> AbstractContextManager[None]:
        """A loop of `j` over one vector. `e` counts all of the thread's elements."""
        vector = self.tiling.vector
        return self.block("#pragma unroll", f"for (int j = 0, e = k * {vector}; j < {vector}; ++j, ++e)")
