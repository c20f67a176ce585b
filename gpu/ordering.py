"""Which steps of a graph must wait for which. Nothing here needs a device."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from pullback.compiler.memory import Lifetime
from pullback.gpu.step import Step

_SMALL = 256 << 10  # bytes. A step on larger buffers fills the device by itself
_REST = 32  # steps that may overlap, or small buffers that they write


class Call(NamedTuple):
    """A step, with the slots that it reads, and those that it writes: its results and its scratch."""

    step: Step
    reads: tuple[int, ...]
    writes: tuple[int, ...]


class _Tenant(NamedTuple):
    """The slot that was last in a part of the arena."""

    start: int
    stop: int
    slot: int


def with_rests(buffers: Collection[Lifetime]) -> list[Lifetime]:
    """Keeps the place of a small buffer free for a while, since reusing it orders steps that could overlap.

    The rest also ends once enough others were born, so that it costs little where a step writes hundreds.
    """
    births = sorted(buffer.first for buffer in buffers if buffer.nbytes <= _SMALL)

    def rested(buffer: Lifetime) -> Lifetime:
        later = bisect.bisect_right(births, buffer.last) + _REST
        return buffer._replace(last=min([buffer.last + _REST, *(at - 1 for at in births[later : later + 1])]))

    return [rested(buffer) if buffer.nbytes <= _SMALL else buffer for buffer in buffers]


def dependencies(calls: Sequence[Call], extents: Mapping[int, tuple[int, int]]) -> list[set[int]]:
    """For each call, the earlier ones that it must wait for. `extents` places slots in the arena.

    The calls may be any stretch of a program: what they read may have been written before them.
    """
    writer: dict[int, int] = {}
    users: defaultdict[int, list[int]] = defaultdict(list)
    tenants: list[_Tenant] = []
    exclusive: list[int] = []
    waits: list[set[int]] = []
    for index, (step, reads, writes) in enumerate(calls):
        wait = {writer[slot] for slot in reads if slot in writer}
        for slot in reads:
            if slot not in writer:
                _move_in(tenants, _Tenant(*extents.get(slot, (0, 0)), slot))
        for slot in writes:
            evicted = _move_in(tenants, _Tenant(*extents.get(slot, (0, 0)), slot))
            for old in [slot] if slot in reads else evicted:  # an update in place evicts its own operand
                wait.update(users[old])
            writer[slot] = index
        if not step.concurrent:
            wait.update(exclusive)
            exclusive = [index]
        for slot in (*reads, *writes):
            users[slot].append(index)
        waits.append(wait)
    # Dropping the edges that two others imply leaves a chain a chain, which the driver launches fastest.
    return [wait.difference(*(waits[earlier] for earlier in wait)) for wait in waits]


def _move_in(tenants: list[_Tenant], new: _Tenant) -> list[int]:
    """Gives a part of the arena to a slot, and returns the slots that had any of it."""
    if new.start == new.stop:
        return []
    low = bisect.bisect_right(tenants, new.start, key=lambda tenant: tenant.stop)
    high = bisect.bisect_left(tenants, new.stop, key=lambda tenant: tenant.start)
    evicted = tenants[low:high]
    before = [old._replace(stop=new.start) for old in evicted[:1] if old.start < new.start]
    after = [old._replace(start=new.stop) for old in evicted[-1:] if old.stop > new.stop]
    tenants[low:high] = [*before, new, *after]
    return [old.slot for old in evicted]
