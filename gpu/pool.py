"""An engine's device memory.

All of an engine's work is on one stream, so a buffer may be reused as soon as Python drops it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from pullback.gpu.driver import cupy

Buffer: TypeAlias = Any  # CuPy's MemoryPointer: `.ptr` is the address, and `buffer + n` a view

_SMALL = 1 << 20
_MAX_WORKSPACE = 64 << 20


class MemoryStats(NamedTuple):
    """In bytes: what live buffers take, what the pool holds now and at most so far, and its limit."""

    used: int
    reserved: int
    peak_reserved: int
    limit: int | None


class _Block:
    """Memory from the driver, which is counted in `sizes` for as long as it lives."""

    def __init__(self, memory: Any, sizes: list[int]) -> None:
        self.memory, self._sizes = memory, sizes
        sizes[0] += memory.size

    def __del__(self) -> None:
        self._sizes[0] -= self.memory.size


class Pool:
    """Caches freed memory. Small buffers are kept apart, so that none of them pins a large block.

    So are large workspaces. A result that took a part of one would move the next, whose graphs would then be
    recorded again.
    """

    def __init__(self, index: int, limit: int | None) -> None:
        self.limit = limit
        self._index, self._reserved, self._peak = index, [0], 0
        growers = self._grow, self._grow, self._outgrow
        self._parts = [cupy().cuda.memory.SingleDeviceMemoryPool(grow) for grow in growers]
        self._small, self._large, self._workspaces = self._parts
        self._workspace: Buffer = None
        self._workspace_size = -1

    def allocator(self, nbytes: int) -> Callable[[int], Buffer]:
        """The function that allocates buffers of this size."""
        return (self._small if nbytes <= _SMALL else self._large).malloc  # type: ignore[no-any-return]

    def allocate(self, nbytes: int) -> Buffer:
        return self.allocator(nbytes)(nbytes)

    def workspace(self, nbytes: int) -> Buffer:
        """Memory for one run's temporaries. Runs share it, so its address seldom changes."""
        if nbytes > self._workspace_size:
            if nbytes > _MAX_WORKSPACE:
                return self._workspaces.malloc(nbytes)
            self._workspace, self._workspace_size = None, -1
            self._workspace, self._workspace_size = self.allocate(nbytes), nbytes
        return self._workspace

    def trim(self) -> None:
        """Gives the driver back all that no buffer uses."""
        self._workspace, self._workspace_size = None, -1
        self._free_blocks()

    def stats(self) -> MemoryStats:
        used = sum(part.used_bytes() for part in self._parts)
        return MemoryStats(used, self._reserved[0], self._peak, self.limit)

    def _free_blocks(self) -> None:
        for part in self._parts:
            part.free_all_blocks()

    def _outgrow(self, nbytes: int) -> Buffer:
        """A larger workspace serves every program, so the smaller one goes."""
        self._workspaces.free_all_blocks()
        return self._grow(nbytes)

    def _grow(self, nbytes: int) -> Buffer:
        if self.limit is not None and self._reserved[0] + nbytes > self.limit:
            self._free_blocks()
            if self._reserved[0] + nbytes > self.limit:
                raise MemoryError(f"{nbytes:,} more bytes would pass the engine's limit of {self.limit:,}")
        cuda = cupy().cuda
        block = _Block(cuda.Memory(nbytes), self._reserved)
        self._peak = max(self._peak, self._reserved[0])
        return cuda.MemoryPointer(cuda.UnownedMemory(block.memory.ptr, nbytes, block, self._index), 0)
