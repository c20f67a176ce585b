"""Library calls side by side: each lane is an engine, with a stream and handles of its own.

A factorization of a few hundred rows is a long chain of small kernels, which leaves most of the device idle.
One that cannot be captured also waits for the device, so its lane gets a thread of the host too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

from pullback.gpu.driver import cupy
from pullback.gpu.engine import CudaEngine
from pullback.gpu.step import Step
from pullback.gpu.vendor import Blas

MAX_LANES = 8  # a device has that many hardware queues by default
_BLAS_WORKSPACE = 1 << 20  # of each further lane, whose matrices are small


def lane(engine: CudaEngine, number: int) -> CudaEngine:
    """Lane 0 is the engine itself. The others report failures to it, and are closed with it."""

    def opened() -> CudaEngine:
        other = engine.private()
        other.queue.failures = engine.queue.failures
        other.release_with = other.queue.release_with = engine.release_with  # type: ignore[method-assign]
        other.resource(Blas, partial(Blas, other.stream, _BLAS_WORKSPACE), Blas.close)
        return other

    return engine.resource((lane, number), opened, CudaEngine.close) if number else engine


def shared_out(costs: Sequence[float]) -> list[list[int]]:
    """The numbers of the steps on each lane. The costliest goes first, each to the lane with the least."""
    lanes: list[list[int]] = [[] for _ in costs[:MAX_LANES]]
    for step in sorted(range(len(costs)), key=lambda step: -costs[step]):
        min(lanes, key=lambda steps: sum(costs[i] for i in steps)).append(step)
    return lanes


def side_by_side(engine: CudaEngine, lanes: Sequence[Sequence[Step]]) -> Step:
    """One step for the steps of each lane, which all take the same addresses."""
    cuda, steps = cupy().cuda, [step for its_steps in lanes for step in its_steps]
    engines = [lane(engine, number) for number in range(len(lanes))]
    start, *ends = events = [cuda.Event(disable_timing=True) for _ in lanes]
    waits = [not all(step.capturable for step in its_steps) for its_steps in lanes]
    threads = partial(ThreadPoolExecutor, MAX_LANES, "pullback-lane")
    workers = engine.resource(ThreadPoolExecutor, threads, ThreadPoolExecutor.shutdown)

    def follow(number: int, addresses: Sequence[int]) -> None:
        with engines[number].queue.entered():
            for step in lanes[number]:
                step.run(*addresses)

    def run(*addresses: int) -> None:
        cuda.runtime.eventRecord(start.ptr, engine.stream)
        for other in engines[1:]:
            cuda.runtime.streamWaitEvent(other.stream, events[0].ptr)
        jobs: list[Callable[[], None]] = [partial(follow, number, addresses) for number in range(len(lanes))]
        running = [workers.submit(job) for job, waiting in zip(jobs[1:], waits[1:]) if waiting]
        try:
            for job in [job for job, waiting in zip(jobs[1:], waits[1:]) if not waiting] + jobs[:1]:
                job()
        finally:  # whatever happens, nothing that follows may overtake a lane
            wait(running)
            for other, end in zip(engines[1:], ends):
                cuda.runtime.eventRecord(end.ptr, other.stream)
                cuda.runtime.streamWaitEvent(engine.stream, end.ptr)
        for future in running:
            future.result()

    labels = ", ".join(dict.fromkeys(step.label for step in steps))
    launches = sum(step.launches for step in steps)
    return Step(run, f"{len(steps)} on {len(lanes)} streams ({labels})", 0, not any(waits), launches)
