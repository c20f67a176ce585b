"""Running sums, running products and linear recurrences on CUDA."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from pullback.core.spec import Spec
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source, scratch_layout

SOURCE = cuda_source(__file__, "cumulative.cu")
_ITEMS = 4  # as in the source
_BUSY_THREADS = 1 << 17  # lines are cut into chunks until about this many have work
_TOTAL_BYTES = 32  # the largest monoid


class Level(NamedTuple):
    """A scan of the operands, or of the totals of the level before. `totals` counts its chunks, if cut."""

    launch: Launch
    totals: int


def _levels(monoid: str, x: Spec, axis: int, reverse: bool) -> list[Level]:
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    monoid, levels = f"{monoid}<Wide<{ctype(x.dtype)}>>", list[Level]()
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
        ("Affine", Spec((9, 5), "float32"), 0, True),
    ],
)
def scan_launches(monoid: str, x: Spec, axis: int, reverse: bool) -> list[Launch]:
    """The launch of each level of a scan."""
    return [level.launch for level in _levels(monoid, x, axis, reverse)]


def _plan(monoid: str, engine: CudaEngine, *operands: Spec, axis: int, reverse: bool) -> Step:
    levels = _levels(monoid, operands[0], axis, reverse)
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


plan_sum, plan_product, plan_recurrence = (partial(_plan, monoid) for monoid in ("Sum", "Product", "Affine"))
