"""An engine's device memory.

All of an engine's work is on one stream, so a buffer may be reused as soon as Python drops it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from pullback.core.caching import BoundedCache
from pullback.gpu.driver import cupy

V = TypeVar("V")
Buffer: TypeAlias = Any  # CuPy's MemoryPointer: `.ptr` is the address, and `buffer + n` a view

_SMALL = 1 << 20
_MAX_WORKSPACE = 64 << 20


class MemoryStats(NamedTuple):
    """In bytes: what live buffers take, what the pool holds now and at most so far, and its limit."""

    used: int
    reserved: int
    peak_reserved: int
    limit: int | None


@dataclass
class Ledger:
    """A pool's account with the driver."""

    reserved: int = 0  # bytes
    releases: int = 0  # blocks that have gone back


class Block:
    """Memory from the driver, which is in the ledger for as long as it lives."""

    def __init__(self, memory: Any, ledger: Ledger) -> None:
        self.memory, self._ledger = memory, ledger
        ledger.reserved += memory.size

    def __del__(self) -> None:
        self._ledger.reserved -= self.memory.size
        self._ledger.releases += 1


class AddressCache(BoundedCache[tuple[int, ...], V]):
    """Graphs, or facts about them, by their addresses.

    A graph's memory must stay allocated for as long as it is launched. The driver may hand out a freed
    address again, so `find` forgets everything once a block has gone back to it.
    """

    _releases = 0

    def find(self, addresses: tuple[int, ...], ledger: Ledger) -> V | None:
        if self._releases != ledger.releases:
            self._releases = ledger.releases
            self.clear()
        return self.get(addresses)


class Pool:
    """Caches freed memory. Small buffers are kept apart, so that none of them pins a large block.

    So are large workspaces. A result that took a part of one would move the next, whose graphs would then be
    recorded again.
    """

    def __init__(self, index: int, limit: int | None) -> None:
        self.limit = limit
        self._index, self.ledger, self._peak = index, Ledger(), 0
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
        return MemoryStats(used, self.ledger.reserved, self._peak, self.limit)

    def _free_blocks(self) -> None:
        for part in self._parts:
            part.free_all_blocks()

    def _outgrow(self, nbytes: int) -> Buffer:
        """A larger workspace serves every program, so the smaller one goes."""
        self._workspaces.free_all_blocks()
        return self._grow(nbytes)

    def _grow(self, nbytes: int) -> Buffer:
        if self.limit is not None and self.ledger.reserved + nbytes > self.limit:
            self._free_blocks()
            if self.ledger.reserved + nbytes > self.limit:
                raise MemoryError(f"{nbytes:,} more bytes would pass the engine's limit of {self.limit:,}")
        cuda = cupy().cuda
        block = Block(cuda.Memory(nbytes), self.ledger)
        self._peak = max(self._peak, self.ledger.reserved)
        return cuda.MemoryPointer(cuda.UnownedMemory(block.memory.ptr, nbytes, block, self._index), 0)
