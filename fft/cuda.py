"""The transforms through cuFFT. Their axes are adjacent, and only a complex one has any after them."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Hashable

import pullback as pb
from pullback.extend import Spec, real_of
from pullback.fft.ops import Axes
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source, scratch_layout

SOURCE = cuda_source(__file__, "hermitian.cu")
_FORWARD, _INVERSE = -1, 1
_CHUNK_BYTES = 16 << 20  # two of these fill what an H100's second-level cache keeps
_OVERLAPPING = 2  # chunks at a time, so that one starts while the last blocks of another finish
_TYPES = {  # cufftType
    "c2c": {pb.float32: 0x29, pb.float64: 0x69},
    "r2c": {pb.float32: 0x2A, pb.float64: 0x6A},
    "c2r": {pb.float32: 0x2C, pb.float64: 0x6C},
}


class Plan:
    """A cuFFT plan. Its work area is the scratch of the step that runs it."""

    def __init__(self, engine: CudaEngine, cufft_type: int, sizes: Axes, outer: int, inner: int) -> None:
        self._api = api = engine.cufft
        self._handle = handle = api.create()
        engine.release_with(self, functools.partial(api.destroy, handle))
        api.set_auto_allocation(handle, 0)
        layout = (list(sizes), inner, 1) if inner > 1 else (0, 1, 0)  # null asks for the dense layout
        self.scratch: int = api.make_plan_many64(
            handle, len(sizes), list(sizes), *layout, *layout, cufft_type, outer * inner
        )
        api.set_stream(handle, engine.stream)

    def run(self, source: int, result: int, scratch: int, direction: int) -> None:
        if self.scratch:
            self._api.set_work_area(self._handle, scratch)
        self._api.xt_exec(self._handle, source, result, direction)


class _Transform:
    """The plan of some steps. One that no graph has recorded may be dropped, and is then made again."""

    def __init__(self, engine: CudaEngine, make: Callable[[], Plan]) -> None:
        plan = make()
        self._engine, self._plan, self.scratch = engine, engine.resident(plan, make), plan.scratch
        self._recorded: Plan | None = None

    def run(self, source: int, result: int, scratch: int, direction: int) -> None:
        plan = self._recorded or self._plan.get()
        if self._engine.queue.capturing:
            self._recorded = plan
        plan.run(source, result, scratch, direction)


def _shared_plan(engine: CudaEngine, kind: str, x: Spec, axes: Axes, size: int | None = None) -> _Transform:
    """Steps share equal plans. The caches that hold steps are bounded, and so this one is."""
    plans: weakref.WeakValueDictionary[Hashable, _Transform]
    plans = engine.resource(Plan, weakref.WeakValueDictionary)
    sizes = (*x.shape[axes[0] : axes[-1]], size or x.shape[axes[-1]])
    cufft_type = _TYPES[kind][real_of(x.dtype)]
    key = (cufft_type, sizes, math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :]))
    return plans.get(key) or plans.setdefault(key, _Transform(engine, functools.partial(Plan, engine, *key)))


def chunks(x: Spec, axes: Axes) -> list[int]:
    """How many of a batch's signals each call takes, so that its later passes find them in the cache."""
    count = math.prod(x.shape[: axes[0]])
    most = _CHUNK_BYTES // (x.nbytes // count)
    if len(axes) == 1 or not most:
        return [count]
    each = math.ceil(count / math.ceil(count / most))
    return [min(each, count - first) for first in range(0, count, each)]


def plan_c2c(engine: CudaEngine, x: Spec, *, axes: Axes, inverse: bool) -> Step:
    signal, direction = x.with_shape(x.shape[axes[0] :]), _INVERSE if inverse else _FORWARD
    counts, moved = chunks(x, axes), tuple(range(1, len(axes) + 1))
    plans = [_shared_plan(engine, "c2c", x.with_shape((count, *signal.shape)), moved) for count in counts]
    calls = list(zip(plans, range(0, x.nbytes, counts[0] * signal.nbytes)))
    work_area = max(plan.scratch for plan in plans)

    def run(source: int, result: int, scratch: int) -> None:
        works = [
            functools.partial(plan.run, source + at, result + at, scratch, direction) for plan, at in calls
        ]
        engine.overlap(works, 1 if work_area else _OVERLAPPING)

    return Step(run, "cufft c2c", work_area, launches=len(axes) * len(plans), overwrites=0)


def plan_r2c(engine: CudaEngine, x: Spec, *, axes: Axes) -> Step:
    plan = _shared_plan(engine, "r2c", x, axes)
    return Step(
        functools.partial(plan.run, direction=_FORWARD), "cufft r2c", plan.scratch, launches=len(axes)
    )


@catalogue.entry(
    "fft.hermitian_copy", samples=[(Spec((4, 3), t), (0, 1), 4) for t in ("complex64", "complex128")]
)
def hermitian_copy(x: Spec, axes: Axes, size: int) -> Launch:
    """Copies half spectra, without the parts that no real signal has."""
    planes, rows = (1, 1, *x.shape[axes[0] : axes[-1]])[-2:]
    name = f"hermitian_copy<{ctype(x.dtype)}, {'unsigned' if x.size < 2**31 else 'pb::i64'}>"
    return Launch(SOURCE, name, min(-(-x.size // 256), 1 << 14), 256, (..., ..., x.size, planes, rows, size))


def plan_c2r(engine: CudaEngine, x: Spec, *, axes: Axes, size: int) -> Step:
    """cuFFT overwrites the input of this transform, so it gets a copy."""
    plan, copy = _shared_plan(engine, "c2r", x, axes, size), engine.bind(hermitian_copy(x, axes, size))
    (work, spectrum), total = scratch_layout(plan.scratch, x.nbytes)

    def run(source: int, result: int, scratch: int) -> None:
        copy(source, scratch + spectrum)
        plan.run(scratch + spectrum, result, scratch + work, _INVERSE)

    return Step(run, "hermitian copy, cufft c2r", total, launches=len(axes) + 1)
