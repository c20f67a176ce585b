"""The thread pool, in generated code. Workers never touch Python.

A job is a kernel and a number of tasks, which the caller and the workers claim one at a time, so
nobody waits for a worker that has not started. An idle worker yields its core for a moment and then
sleeps, which leaves the cores to BLAS's pool. One caller has the pool at a time; others work alone.
"""

from __future__ import annotations

import enum
import functools
import os

import numpy as np

from pullback.core.dtypes import int32, int64
from pullback.cpu.ir import Builder, Pointer, Value

# The words of the pool's state. A record of (lock, asleep, number, pool) follows for each worker.
_OWNED, _STARTED, _THREADS, _KERNEL, _ARGUMENTS, _TASKS, _UNCLAIMED, _DONE, _WORKERS = range(9)
_LOCK, _ASLEEP, _NUMBER, _POOL, _RECORD = range(5)
_LOOKS = 200_000  # at the last tasks before the caller yields, which on a busy machine costs milliseconds
_YIELDS = 400  # before a worker sleeps: a few times what waking it costs
_MAX_THREADS = 64  # each may call BLAS, and OpenBLAS's table of callers is built for no more


class Watch(enum.IntEnum):
    """The words with which native code looks out for signals."""

    SECOND = 0  # at which it last did
    THREAD = 1  # Python's state of the calling thread, or 0 within a task
    RAISED = 2


@functools.lru_cache(1)
def thread_count() -> int:
    """`OMP_NUM_THREADS`, which BLAS reads too, or else the cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, _MAX_THREADS)
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(given), cores) if given.isdecimal() and int(given) else cores


@functools.lru_cache(1)
def pool_state() -> np.ndarray:
    """The memory that the pool's threads share. A forked child has no workers, and starts its own."""
    import ctypes

    state = np.zeros(_WORKERS + _RECORD * thread_count(), int64)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(state))  # workers outlive the interpreter

    def reset() -> None:
        state[:] = 0
        state[_THREADS] = thread_count()

    reset()
    os.register_at_fork(after_in_child=reset)
    return state


def look_for_signals(b: Builder, watch: Pointer) -> None:
    """Once a second, let Python handle signals. Only the calling thread may."""
    now = b.call("time", 0)
    with b.when((now != watch[Watch.SECOND]) & (watch[Watch.RAISED] == 0) & (watch[Watch.THREAD] != 0)):
        watch[Watch.SECOND] = now
        b.call("PyEval_RestoreThread", watch[Watch.THREAD])
        watch[Watch.RAISED] = (b.call("PyErr_CheckSignals", returns=int32) != 0).astype(int64)
        b.call("PyEval_SaveThread")


def _interrupted() -> Builder:
    """`interrupted(watch)` looks for signals, and says whether a handler has raised."""
    b = Builder("interrupted", 1)
    look_for_signals(b, watch := b.parameters[0].pointer(int64))
    b.finish(watch[Watch.RAISED])
    return b


def _work(b: Builder, pool: Pointer, thread: Value | int, watch: Value | None = None) -> None:
    """Run tasks until none is left. A job cannot end, nor its fields change, while a task is claimed."""
    with b.repeat() as proceed:
        ticket = (pool + _UNCLAIMED).atomic("add", -1)
        proceed(ticket > 0)
        b.call(pool[_KERNEL], pool[_ARGUMENTS], pool[_TASKS] - ticket, thread)
        (pool + _DONE).atomic("add", 1)
        if watch is not None:
            with b.when(b.call("interrupted", watch) != 0):  # what nobody has claimed counts as done
                (pool + _DONE).atomic("add", (pool + _UNCLAIMED).atomic("xchg", 0).intrinsic("smax", 0))


def _worker() -> Builder:
    b = Builder("worker", 1)
    record = b.parameters[0].pointer(int64)
    pool, idle = record[_POOL].pointer(int64), b.variable(0)
    with b.repeat():
        with b.when((pool + _UNCLAIMED).atomic("load") > 0):
            _work(b, pool, record[_NUMBER])
            idle.value = 0
        b.call("sched_yield")
        idle.value += 1
        with b.when(idle.value > _YIELDS):
            (record + _ASLEEP).atomic("xchg", 1)
            b.call("PyThread_acquire_lock", record[_LOCK], 1)
            idle.value = 0
    return b


def _start_workers(b: Builder, pool: Pointer) -> None:
    handle = b.array(int64, 1)
    with b.loop(1, pool[_THREADS]) as number:
        record = pool + (_WORKERS + number * _RECORD)
        record[_NUMBER], record[_POOL] = number, pool.address
        record[_LOCK] = lock = b.call("PyThread_allocate_lock")
        with b.when(lock != 0):  # a worker that cannot start is not missed
            b.call("PyThread_acquire_lock", lock, 1)
            b.call("pthread_create", handle.address, 0, b.address_of("worker"), record.address, returns=int32)
    pool[_STARTED] = 1


def _share() -> Builder:
    b = Builder("share", 5)
    state, kernel, arguments, tasks, watch = b.parameters
    pool = state.pointer(int64)
    with b.when((pool + _OWNED).atomic("xchg", 1) != 0):
        b.finish(0)
    with b.when(pool[_STARTED] == 0):
        _start_workers(b, pool)
    pool[_KERNEL], pool[_ARGUMENTS], pool[_TASKS], pool[_DONE] = kernel, arguments, tasks, 0
    (pool + _UNCLAIMED).atomic("xchg", tasks)
    with b.loop(1, tasks.intrinsic("smin", pool[_THREADS])) as number:
        record = pool + (_WORKERS + number * _RECORD)
        with b.when((record + _ASLEEP).atomic("xchg", 0) != 0):
            b.call("PyThread_release_lock", record[_LOCK])
    _work(b, pool, 0, watch)
    looks = b.variable(0)
    with b.repeat() as proceed:
        proceed((pool + _DONE).atomic("load") < tasks)
        looks.value += 1
        with b.when(looks.value > _LOOKS):
            b.call("sched_yield")
            b.call("interrupted", watch)  # a worker may be in a loop that only this ends
    (pool + _OWNED).atomic("xchg", 0)
    b.finish(1)
    return b


def functions() -> list[Builder]:
    """They include `share(state, kernel, arguments, tasks, watch)`, which gives 0 if the pool is taken."""
    return [_interrupted(), _worker(), _share()]
