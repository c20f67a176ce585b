"""LU with partial and with full pivoting."""

import numpy as np

from pullback.gpu import Launch, catalogue
from pullback.linalg import primitives
from pullback.linalg.cuda import blocked_lu
from pullback.linalg.cuda.builder import StepBuilder, planner
from pullback.linalg.cuda.copies import by_columns, copy
from pullback.linalg.cuda.launches import (
    MAX_TILE,
    WARP,
    ceil_div,
    fits,
    kernel,
    power_of_two,
    team_kernel,
    tile_of,
)
from pullback.linalg.cuda.matrices import Matrices, sample

_ONE_BLOCK = 128 * 128  # up to this many entries, one block outruns two launches a step


@catalogue.entry(
    "linalg.lu",
    samples=[(sample(t, n), sample(t, n), 0, 0, 0) for t, n in (("complex64", 5), ("float64", 64))],
)
def small_lu(a: Matrices, lu: Matrices, pivots: int, permutation: int, info: int) -> Launch:
    """LU with a thread to a row."""
    side, nbytes = tile_of(a)
    name = f"elimination:small_lu<{a.ctype}, {side}>"
    return team_kernel(name, a.count, side, nbytes, a, lu, pivots, permutation, info)


@catalogue.entry("linalg.follow_swaps", samples=[(sample("int32", 1, 9),)])
def follow_swaps(
    permutation: Matrices, pivots: int = 0, swaps: int = 0, base: int = 0, rebased: int = 0
) -> Launch:
    """The permutation that `swaps` pivots make, which count from `base`. With none, the identity."""
    args = pivots, rebased, permutation.address, permutation.count, swaps, permutation.columns, base
    return kernel("pivoting:follow_swaps", min(ceil_div(permutation.size, 128), 1 << 16), 128, *args)


@catalogue.entry("linalg.full_pivot_lu", samples=[(sample(t, 9), 0, 0, 0) for t in ("float32", "complex128")])
def full_pivot_phases(lu: Matrices, rows: int, columns: int, candidates: int) -> list[Launch]:
    """LU with full pivoting, in place."""
    phases, entries = 2 * min(lu.shape) + 1, lu.rows * lu.columns

    def launch(start: int, stop: int, blocks: int, threads: int) -> Launch:
        args = lu, rows, columns, candidates, start, stop
        return kernel(f"pivoting:full_pivot_lu<{lu.ctype}>", (lu.count, blocks), threads, *args)

    if entries <= _ONE_BLOCK * lu.count:
        return [launch(0, phases, 1, power_of_two(entries // 16, WARP, 512))]
    sharing = min(ceil_div(lu.rows, 4), 1024)
    return [launch(p, p + 1, 1, 512) if p % 2 else launch(p, p + 1, sharing, 4 * WARP) for p in range(phases)]


@catalogue.entry("linalg.around_getrf", samples=[(sample(t, 9).T, 0, 0) for t in ("float32", "complex128")])
def around_getrf(a: Matrices, exponents: int, info: int) -> tuple[Launch, Launch]:
    """What makes matrices safe for cuSOLVER's getrf, and what undoes that."""
    grid = a.count * a.columns
    return (
        kernel(f"pivoting:before_getrf<{a.ctype}>", grid, 256, a, exponents),
        kernel(f"pivoting:after_getrf<{a.ctype}>", grid, 128, a, exponents, info),
    )


@planner(primitives.lu)
def plan_lu(
    builder: StepBuilder, a: Matrices, lu: Matrices, pivots: Matrices, permutation: Matrices, info: Matrices
) -> None:
    if max(a.shape) <= MAX_TILE:
        launch = small_lu(a, lu, pivots.address, permutation.address, info.address)
        if fits(launch, builder.engine.shared_memory):
            return builder.launch(launch)
    if not a.size:
        builder.clear(info.address, info.nbytes)
        if permutation.size:
            builder.launch(follow_swaps(permutation))
    elif blocked_lu.has_room(builder, a):
        builder.launch(copy(a, lu))
        blocked_lu.factor(builder, lu, pivots, info)
        builder.launch(follow_swaps(permutation, pivots.address, pivots.columns))
    else:
        work, swaps = by_columns(builder, a), builder.temporary(np.int32, a.count, 1, pivots.columns)
        _getrf(builder, work, swaps, info)
        builder.launch(copy(work, lu))
        builder.launch(follow_swaps(permutation, swaps.address, swaps.columns, 1, pivots.address))


def _getrf(builder: StepBuilder, a: Matrices, swaps: Matrices, info: Matrices) -> None:
    (m, n), solver = a.shape, builder.engine.cusolver
    work = builder.reserve(solver.routine("getrf_buffer_size", a.dtype)(m, n, 0, m) * a.dtype.itemsize)
    before, after = around_getrf(a, builder.reserve(4 * a.count * n), info.address)
    builder.launch(before)
    for one, *results in zip(a, swaps, info):
        builder.call("cusolver getrf", solver.routine("getrf", a.dtype), m, n, one, m, work, *results)
    builder.launch(after)


@planner(primitives.pivots_to_permutation)
def plan_permutation(builder: StepBuilder, pivots: Matrices, permutation: Matrices, *, size: int) -> None:
    builder.launch(follow_swaps(permutation, pivots.address, pivots.columns))


@planner(primitives.full_pivot_lu)
def plan_full_pivot_lu(
    builder: StepBuilder, a: Matrices, lu: Matrices, rows: Matrices, columns: Matrices
) -> None:
    for order in (rows, columns):
        if order.size:
            builder.launch(follow_swaps(order))
    if a.size:
        builder.launch(copy(a, lu))
        candidates = builder.reserve(16 * rows.size)
        builder.launch(*full_pivot_phases(lu, rows.address, columns.address, candidates))
