"""Runs the slices of `sum_slices` on a Dask cluster, which does all the scheduling and recovery."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import pullback.arrays as xp
from pullback.core.devices import resolve
from pullback.core.dtypes import Array, as_dtype
from pullback.core.engine import BackendKind, Engine
from pullback.core.failure import Failure
from pullback.core.locks import ForkSafeLock, cached_property
from pullback.core.program import Program
from pullback.core.progress import Progress
from pullback.core.registry import registry
from pullback.core.spec import Spec
from pullback.core.state import setting, state
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, BackendUnavailableError
from pullback.ops.higher_order import per_program
from pullback.transforms.prepared import make_program, prepare
from pullback.transforms.slicing import Cut, Slicing

Arrays = Sequence[Array]
Box = tuple[range, ...]  # a part of each loop
Pieces = Sequence[tuple[int, Array]]  # what a box reads of some operands, with their numbers

# The slices are halved at most this often, to give the tasks. So those, and the rounding with them, are the
# same on any cluster.
_HALVINGS = 8
_SHARED_BYTES = 1 << 20  # up to which an operand is sent whole, which costs less than its many pieces


class _Halves(NamedTuple):
    loop: int
    first: _Halves | Box
    second: _Halves | Box


def _halved(box: Box, times: int) -> _Halves | Box:
    loop = max(range(len(box)), key=lambda i: len(box[i]), default=0)
    if not times or not box or len(box[loop]) < 2:
        return box
    middle = len(box[loop]) // 2
    parts = ((*box[:loop], part, *box[loop + 1 :]) for part in (box[loop][:middle], box[loop][middle:]))
    return _Halves(loop, *(_halved(part, times - 1) for part in parts))


def _boxes(plan: _Halves | Box) -> list[Box]:
    return _boxes(plan.first) + _boxes(plan.second) if isinstance(plan, _Halves) else [plan]


class _Part(NamedTuple):
    """What some of the slices give."""

    arrays: Arrays
    warnings: Sequence[Failure]


class Job:
    """A sliced program with its operands, which each worker uploads once. Those sent in pieces are None."""

    def __init__(
        self, program: Program, slicing: Slicing, arrays: Sequence[Array | None], on_error: str | None = None
    ) -> None:
        self.program, self.slicing, self.arrays = program, slicing, arrays
        self.on_error = on_error or state.on_error

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self.program, self.slicing, self.arrays, self.on_error)

    def __sizeof__(self) -> int:
        return sum(x.nbytes for x in self.arrays if x is not None)

    @cached_property
    def _tensors(self) -> dict[int, Tensor]:
        return {i: xp.asarray(x, device=_device()) for i, x in enumerate(self.arrays) if x is not None}

    def divided(self, boxes: Sequence[Box]) -> tuple[Job, list[Pieces]]:
        """What all boxes share, and what each alone reads: the large operands that every loop cuts."""
        loops = {loop for loop, size in enumerate(self.slicing.sizes) if size > 1}
        pairs = enumerate(zip(self.arrays, self.slicing.inputs))
        large = {i: (x, cut) for i, (x, cut) in pairs if x is not None and x.nbytes > _SHARED_BYTES}
        own = {i: (x, cut) for i, (x, cut) in large.items() if loops and loops <= {*cut}}

        def piece(box: Box, x: Array, cut: Cut) -> Array:
            return x[tuple(slice(None) if i is None else slice(box[i].start, box[i].stop) for i in cut)]

        shared = [None if i in own else x for i, x in enumerate(self.arrays)]
        pieces: list[Pieces] = [tuple((i, piece(box, *pair)) for i, pair in own.items()) for box in boxes]
        return Job(self.program, self.slicing, shared, self.on_error), pieces

    def run(self, box: Box, pieces: Pieces = ()) -> _Part:
        slicing = dataclasses.replace(self.slicing, sizes=tuple(map(len, box)))
        found = self._tensors | {i: xp.asarray(x, device=_device()) for i, x in pieces}
        tensors, numbers = [found[i] for i in sorted(found)], tuple(i for i, _ in pieces)
        heard: list[Failure] = []
        with setting("on_error", self.on_error), setting("engine", _device()), setting("heard", heard):
            compiled = _compiled(self.program, slicing, numbers, *(x.spec for x in tensors))
            results = compiled(tensors, [part.start for part in box])
            return _Part([np.asarray(y.to_device("cpu")) for y in results], heard)


@dataclasses.dataclass(frozen=True)
class Cluster:
    """A Dask client, and whether to show progress. Errors, tasks and the bar bear the caller's `name`."""

    name: str
    client: Any
    progress: bool = False

    def __post_init__(self) -> None:
        if not all(hasattr(self.client, name) for name in ("submit", "map", "loop")):
            raise ArgumentError(
                f"{self.name}: executor must be a dask.distributed.Client; got {self.client!r}"
            )

    def run(self, job: Job) -> Arrays:
        from distributed import as_completed

        client, token, cuts = self.client, os.urandom(16).hex(), job.slicing.outputs
        plan = _halved(tuple(map(range, job.slicing.sizes)), _HALVINGS)
        boxes = _boxes(plan)
        # Dask spreads a group of tasks that has one dependency. Otherwise it would keep them beside the job.
        keys = [(f"{self.name}-slices-{token}", i) for i in range(len(boxes))]
        common, pieces = job.divided(boxes)
        # Each worker fetches the job once. Data is in tasks, since scattered data dies with its worker.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            shared = client.submit(_itself, common, key=(f"{self.name}-job-{token}", 0))
            tasks = dict(zip(boxes, client.map(Job.run, [shared] * len(boxes), boxes, pieces, key=keys)))
        # Waiting for marks, and joining early, lets the cluster drop each partial sum soon after it is made.
        marks = client.map(_mark, list(tasks.values()), pure=False, priority=2)
        whole = self._joined(plan, tasks, cuts)
        try:
            with Progress(self.name, len(marks), self.progress) as bar:
                for mark in as_completed(marks, loop=client.loop):
                    if mark.status != "finished":
                        mark.result()
                    bar.advance()
            arrays, heard = whole.result()
        finally:
            for future in (*marks, whole, shared):  # a traceback would keep them, and so the work, alive
                future.release()
        for warning in heard:
            warning.report(0)
        return [np.asarray(y).view(as_dtype(y.dtype)) for y in arrays]

    def _joined(self, plan: _Halves | Box, tasks: dict[Box, Any], cuts: Sequence[Cut]) -> Any:
        """The future of a plan's results. It takes those of the plan's boxes out of `tasks`."""
        if not isinstance(plan, _Halves):
            return tasks.pop(plan)
        axes = [cut.index(plan.loop) if plan.loop in cut else None for cut in cuts]
        halves = self._joined(plan.first, tasks, cuts), self._joined(plan.second, tasks, cuts)
        return self.client.submit(_join, axes, *halves, pure=False, priority=1)


_opening = ForkSafeLock()


def _device() -> Engine:
    with _opening:
        return _own_engine()


@functools.cache
def _own_engine() -> Engine:
    """The first accelerator that this process sees, or else its CPU.

    The engine is not the shared one, which a caller in the same process holds while it waits.
    """
    for kind in BackendKind:
        if kind is not BackendKind.CPU:
            with contextlib.suppress(BackendUnavailableError):
                return registry.open(kind, 0).private()
    return resolve("cpu")


@per_program
def _compiled(
    program: Program, slicing: Slicing, pieces: tuple[int, ...], *specs: Spec
) -> Callable[..., Sequence[Tensor]]:
    """It is compiled at once. `jit` would wait until it is hot, and the last digits would then change."""
    total = functools.partial(slicing.total, program, pieces=pieces)
    return prepare(make_program(total, [*specs], [0] * len(slicing.sizes)), _device()).run


def _itself(job: Job) -> Job:
    return job


def _mark(_: _Part) -> None:
    """Nothing, once its argument exists."""


def _join(axes: Sequence[int | None], first: _Part, second: _Part) -> _Part:
    """Each result of two halves: side by side along its axis, or added if it has none."""
    triples = zip(axes, first.arrays, second.arrays)
    with np.errstate(all="ignore"):
        arrays = [a + b if axis is None else np.concatenate([a, b], axis) for axis, a, b in triples]
    return _Part(arrays, [*dict.fromkeys([*first.warnings, *second.warnings])])
