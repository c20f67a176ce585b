"""Records steps as CUDA graphs, in which independent steps overlap."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from pullback.gpu import driver

if TYPE_CHECKING:
    from pullback.gpu.engine import CudaEngine
    from pullback.gpu.lowering import Call

_RELAXED = 2  # cudaStreamCaptureMode: other threads may go on allocating
_SET_DEPENDENCIES = 1


def capture(engine: CudaEngine, work: Callable[[], object]) -> Callable[[], None]:
    """Records what `work` queues without running it, and gives the function that replays it."""
    runtime = driver.cupy().cuda.runtime
    runtime.streamBeginCapture(engine.stream, _RELAXED)
    try:
        work()
    except BaseException:
        with contextlib.suppress(runtime.CUDARuntimeError):
            runtime.graphDestroy(runtime.streamEndCapture(engine.stream))
        raise
    graph = runtime.streamEndCapture(engine.stream)
    try:
        instance = runtime.graphInstantiate(graph)
    finally:
        runtime.graphDestroy(graph)
    replay = partial(runtime.graphLaunch, instance, engine.stream)
    engine.release_with(replay, partial(runtime.graphExecDestroy, instance))
    return replay


def dependencies(calls: Sequence[Call], extents: dict[int, tuple[int, int]]) -> list[set[int]]:
    """For each call, the earlier ones that it must wait for. `extents` places slots in the arena."""
    writer: dict[int, int] = {}
    users: defaultdict[int, list[int]] = defaultdict(list)
    tenants: list[tuple[int, int, int]] = []  # the last slot in each part of the arena: (start, stop, slot)
    exclusive: list[int] = []
    waits: list[set[int]] = []
    for index, (step, reads, writes) in enumerate(calls):
        wait = {writer[slot] for slot in reads if slot in writer}
        for slot in writes:
            start, stop = extents.get(slot, (0, 0))
            for evicted in _move_in(tenants, start, stop, slot):
                wait.update(users[evicted])
            writer[slot] = index
        if not step.concurrent:
            wait.update(exclusive)
            exclusive = [index]
        for slot in (*reads, *writes):
            users[slot].append(index)
        waits.append(wait)
    # Dropping the edges that two others imply leaves a chain a chain, which the driver launches fastest.
    return [wait.difference(*(waits[earlier] for earlier in wait)) for wait in waits]


def _move_in(tenants: list[tuple[int, int, int]], start: int, stop: int, slot: int) -> list[int]:
    """Gives a part of the arena to `slot`, and returns the slots that had any of it."""
    if start == stop:
        return []
    low = bisect.bisect_right(tenants, start, key=lambda tenant: tenant[1])
    high = bisect.bisect_left(tenants, stop, key=lambda tenant: tenant[0])
    evicted = tenants[low:high]
    before = [(a, start, other) for a, _, other in evicted[:1] if a < start]
    after = [(stop, b, other) for _, b, other in evicted[-1:] if b > stop]
    tenants[low:high] = [*before, (start, stop, slot), *after]
    return [other for _, _, other in evicted]


def queue_branches(stream: int, runs: Sequence[Callable[[], object]], waits: Sequence[set[int]]) -> None:
    """During a capture, calls each of `runs` so that its work follows only that of its `waits`."""
    ends: list[list[int]] = []
    for run, wait in zip(runs, waits):
        _follow(stream, {node for earlier in wait for node in ends[earlier]})
        run()
        ends.append(_frontier(stream))
    awaited = set().union(*waits)
    _follow(stream, {node for index, end in enumerate(ends) if index not in awaited for node in end})


def _follow(stream: int, nodes: set[int]) -> None:
    array, count = (ctypes.c_void_p * len(nodes))(*nodes), ctypes.c_size_t(len(nodes))
    driver.call("cuStreamUpdateCaptureDependencies", ctypes.c_void_p(stream), array, count, _SET_DEPENDENCIES)


def _frontier(stream: int) -> list[int]:
    """The nodes that the next work on the stream would follow."""
    status, count = ctypes.c_int(), ctypes.c_size_t()
    nodes: Any = ctypes.POINTER(ctypes.c_void_p)()
    outputs = ctypes.byref(status), None, None, ctypes.byref(nodes), ctypes.byref(count)
    driver.call("cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream), *outputs)
    return nodes[: count.value] if count.value else []
