"""Records steps as CUDA graphs, in which independent steps overlap, and loops and branches need no host."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import NamedTuple

from pullback.gpu import driver
from pullback.gpu.queue import Queue, is_cuda_error

Work = Callable[[], object]

_RELAXED = 2  # CUstreamCaptureMode: other threads may go on allocating
_SET_DEPENDENCIES = 1
_CONDITIONAL_NODE = 13  # CUgraphNodeType
_ATTEMPTS = 3  # at a capture, which another thread spoils by synchronizing the device just then


def capture(queue: Queue, work: Work, suspects: Collection[str] = ()) -> Work:
    """Records what `work` queues without running it, and gives the function that replays it.

    If CUDA refuses, it warns and gives `work` itself. `suspects` name the steps that may be the cause.
    """
    for _ in range(_ATTEMPTS):
        try:
            return _captured(queue, work)
        except Exception as error:
            if not is_cuda_error(error):
                raise
            cause = str(error)
    others = f", or one of these needs capturable=False: {list(suspects)}" if suspects else ""
    warnings.warn(
        f"a CUDA graph was not captured, so its steps are launched one by one ({cause}). "
        f"Another thread synchronized the device{others}",
        RuntimeWarning,
        stacklevel=2,
    )
    return work


def _captured(queue: Queue, work: Work) -> Work:
    runtime = driver.cupy().cuda.runtime
    runtime.streamBeginCapture(queue.stream, _RELAXED)
    queue.capturing, queue.must_finish = True, False
    try:
        work()
    except BaseException:
        with contextlib.suppress(runtime.CUDARuntimeError):
            runtime.graphDestroy(runtime.streamEndCapture(queue.stream))
        raise
    finally:
        queue.capturing = False
    graph = runtime.streamEndCapture(queue.stream)
    try:
        instance = runtime.graphInstantiate(graph)
    finally:
        runtime.graphDestroy(graph)
    launch = partial(runtime.graphLaunch, instance, queue.stream)
    queue.release_with(launch, partial(runtime.graphExecDestroy, instance))

    def launch_and_finish() -> None:
        launch()
        queue.finish()

    return launch_and_finish if queue.must_finish else launch


def queue_branches(queue: Queue, runs: Sequence[Work], waits: Callable[[], Sequence[set[int]]]) -> None:
    """Calls each of `runs`. In a graph, its work follows only that of the runs that `waits` lists for it."""
    if queue.capturing and len(runs) > 1:
        return _capture_branches(queue.stream, runs, waits())
    for run in runs:
        run()


def _capture_branches(stream: int, runs: Sequence[Work], waits: Sequence[set[int]]) -> None:
    entry = _position(stream).nodes
    ends: list[list[int]] = []
    for run, wait in zip(runs, waits):
        _follow(stream, {node for earlier in wait for node in ends[earlier]} if wait else entry)
        run()
        ends.append(_position(stream).nodes)
    awaited = set().union(*waits)
    _follow(stream, {node for index, end in enumerate(ends) if index not in awaited for node in end})


class Control(enum.IntEnum):
    """CUgraphConditionalNodeType."""

    IF = 0
    WHILE = 1


@cache
def has_conditionals() -> bool:
    """Whether the driver has the graph nodes that loop and branch."""
    return bool(driver.cupy().cuda.runtime.driverGetVersion() >= 12040)


def new_condition(queue: Queue) -> int:
    """During a capture, a handle by which kernels steer one `conditional` that follows."""
    handle, graph = ctypes.c_uint64(), ctypes.c_void_p(_position(queue.stream).graph)
    driver.call(
        "cuGraphConditionalHandleCreate", ctypes.byref(handle), graph, ctypes.c_void_p(queue.context), 0, 0
    )
    return handle.value


class _ConditionalNode(ctypes.Structure):
    """CUgraphNodeParams, which has 256 bytes, for that type of node."""

    _fields_ = (
        ("node_type", ctypes.c_int),
        ("reserved", ctypes.c_int * 3),
        ("condition", ctypes.c_uint64),
        ("control", ctypes.c_int),
        ("count", ctypes.c_uint),
        ("bodies", ctypes.POINTER(ctypes.c_void_p)),
        ("context", ctypes.c_void_p),
        ("padding", ctypes.c_char * 208),
    )


def conditional(queue: Queue, control: Control, condition: int, body: Work) -> None:
    """During a capture, adds a node that runs what `body` queues if, or while, the condition is set.

    Steps are bound to one stream, so the capture pauses while that stream records the body.
    """
    runtime, stream = driver.cupy().cuda.runtime, queue.stream
    graph, nodes = _position(stream)
    params = _ConditionalNode(_CONDITIONAL_NODE, condition=condition, control=control, count=1)
    params.context, node = queue.context, ctypes.c_void_p()
    after = _pointers(nodes), ctypes.c_size_t(len(nodes))
    driver.call("cuGraphAddNode", ctypes.byref(node), ctypes.c_void_p(graph), *after, ctypes.byref(params))
    runtime.streamEndCapture(stream)
    _resume(stream, _Position(params.bodies[0], []))
    try:
        body()
    except BaseException:
        with contextlib.suppress(runtime.CUDARuntimeError):  # the node owns the body, so nobody may free that
            runtime.streamEndCapture(stream)
        raise
    runtime.streamEndCapture(stream)
    _resume(stream, _Position(graph, [node.value or 0]))


class _Position(NamedTuple):
    """The graph that is being captured, and the nodes that the next work would follow."""

    graph: int
    nodes: list[int]


def _pointers(nodes: Collection[int]) -> ctypes.Array[ctypes.c_void_p] | None:
    return (ctypes.c_void_p * len(nodes))(*nodes) if nodes else None


def _position(stream: int) -> _Position:
    status, graph, count = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t()
    nodes = ctypes.POINTER(ctypes.c_void_p)()
    outputs = ctypes.byref(status), None, ctypes.byref(graph), ctypes.byref(nodes), ctypes.byref(count)
    driver.call("cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream), *outputs)
    return _Position(graph.value or 0, nodes[: count.value] if count.value else [])


def _follow(stream: int, nodes: Collection[int]) -> None:
    after = _pointers(nodes), ctypes.c_size_t(len(nodes))
    driver.call("cuStreamUpdateCaptureDependencies", ctypes.c_void_p(stream), *after, _SET_DEPENDENCIES)


def _resume(stream: int, at: _Position) -> None:
    after = _pointers(at.nodes), None, ctypes.c_size_t(len(at.nodes))
    driver.call(
        "cuStreamBeginCaptureToGraph", ctypes.c_void_p(stream), ctypes.c_void_p(at.graph), *after, _RELAXED
    )
