"""Running sums, products and extremes, and linear recurrences on CUDA."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from pullback.core.spec import Spec
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source, scratch_layout
from pullback.gpu.kernels.launch import ceil_div
from pullback.ops import scalar
from pullback.ops.elementwise import Elementwise

SOURCE = cuda_source(__file__, "monoids.cuh", "cumulative.cu")
_ITEMS, _THREADS = 4, 256  # as in the source
_THREAD_BYTES = 128  # of a tile; with so many loads in flight, the wait for other tiles hardly shows
_LONG_ROW = 512  # elements; a shorter row leaves most of a tile empty
_BUSY_THREADS = 1 << 17  # lines are cut into chunks until about this many have work
_EXTREMES = {scalar.maximum: "Maximum", scalar.minimum: "Minimum", scalar.logaddexp: "LogSum"}
_TOTAL_BYTES = 32  # the largest monoid


class Level(NamedTuple):
    """A scan of the operands, or of the totals of the level before. `totals` counts its chunks, if cut."""

    launch: Launch
    totals: int


def _type(monoid: str, x: Spec) -> str:
    return (
        f"{monoid}<{ctype(x.dtype)}>" if monoid in _EXTREMES.values() else f"{monoid}<Wide<{ctype(x.dtype)}>>"
    )


def _levels(monoid: str, x: Spec, axis: int, reverse: bool) -> list[Level]:
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    monoid, levels = _type(monoid, x), list[Level]()
    while not levels or levels[-1].totals:
        # Neighbouring threads read neighbouring memory: along the line, or else across lines.
        team = 1 if inner >= 8 else min(32, 1 << ((length - 1) // _ITEMS).bit_length())
        stretch, wanted = team * _ITEMS, max(1, _BUSY_THREADS // (outer * inner * team))
        chunk = min(length, stretch * max(8, -(-length // (wanted * stretch))))
        chunks = -(-length // chunk)
        teams = outer * chunks * inner
        name = f"scan<{monoid}, {monoid}, true>" if levels else f"scan<{monoid}, {ctype(x.dtype)}, false>"
        args = (*[...] * 4, teams, team, length, inner, chunk, chunks, reverse and not levels)
        levels.append(Level(Launch(SOURCE, name, -(-teams * team // 256), 256, args), teams * (chunks > 1)))
        length = chunks
    return levels


@catalogue.entry(
    "core.cumulative",
    samples=[
        ("Sum", Spec((9, 5), "int8"), 1, False),
        ("Product", Spec((9999,), "complex64"), 0, False),
        ("Minimum", Spec((9, 5), "bool"), 1, True),
        ("LogSum", Spec((999, 9), "float32"), 0, False),
        ("Affine", Spec((9, 5), "float32"), 0, True),
    ],
)
def scan_launches(monoid: str, x: Spec, axis: int, reverse: bool) -> list[Launch]:
    """The launch of each level of a scan."""
    return [level.launch for level in _levels(monoid, x, axis, reverse)]


@catalogue.entry(
    "core.cumulative_rows",
    samples=[("Sum", Spec((3, 9999), "int8"), 1, False), ("Affine", Spec((9999,), "complex128"), 0, True)],
)
def rows_launch(monoid: str, x: Spec, axis: int, reverse: bool) -> Launch:
    """Scans contiguous rows in one pass."""
    length, kind, operands = x.shape[axis], ctype(x.dtype), 2 if monoid == "Affine" else 1
    most = _THREAD_BYTES // max(x.dtype.itemsize, 4) // operands
    each = min(most, 1 << (ceil_div(length, _THREADS) - 1).bit_length())
    tiles = ceil_div(length, _THREADS * each)
    name = f"scan_rows<{_type(monoid, x)}, {kind}, {operands}, {each}>"
    return Launch(SOURCE, name, x.size // length * tiles, _THREADS, (*[...] * 5, length, tiles, reverse))


def _plan_rows(monoid: str, engine: CudaEngine, x: Spec, axis: int, reverse: bool) -> Step:
    planned = rows_launch(monoid, x, axis, reverse)
    launch, (blocks, *_) = engine.bind(planned), planned.dimensions()
    is_cut = blocks > x.size // x.shape[axis]
    # Each tile has room for two reports, which take twice the bytes of their totals.
    (_, reports), total = scratch_layout(4 * is_cut, 4 * _TOTAL_BYTES * blocks * is_cut)

    def run(*addresses: int) -> None:
        *given, result, scratch = addresses
        engine.fill(scratch, 0, total)
        launch(given[0], given[-1], result, scratch, scratch + reports)

    return Step(run, f"scan {monoid.lower()} in one pass", total, launches=1 + is_cut, concurrent=True)


def _plan(monoid: str, engine: CudaEngine, *operands: Spec, axis: int, reverse: bool) -> Step:
    x = operands[0]
    if math.prod(x.shape[axis + 1 :]) == 1 and x.shape[axis] >= _LONG_ROW:
        return _plan_rows(monoid, engine, x, axis, reverse)
    levels = _levels(monoid, x, axis, reverse)
    launches = [engine.bind(level.launch) for level in levels]
    offsets, total = scratch_layout(*(level.totals * _TOTAL_BYTES for level in levels))

    def run(*addresses: int) -> None:
        *given, result, scratch = addresses
        totals = [scratch + offset for offset in offsets]
        places = [(given[0], given[-1], result), *((at, at, at) for at in totals)]  # totals scan in place
        work = list(zip(launches, places, totals))
        for launch, (a, b, _), at in work[:-1]:
            launch(a, b, 0, at)
        for launch, place, at in reversed(work):
            launch(*place, at)

    return Step(run, f"scan {monoid.lower()}", total, launches=2 * len(levels) - 1, concurrent=True)


def plan_extreme(engine: CudaEngine, x: Spec, *, axis: int, reverse: bool, by: Elementwise) -> Step:
    return _plan(_EXTREMES[by], engine, x, axis=axis, reverse=reverse)


plan_sum, plan_product, plan_recurrence = (partial(_plan, monoid) for monoid in ("Sum", "Product", "Affine"))
