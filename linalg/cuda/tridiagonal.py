"""The eigendecomposition of middling Hermitian matrices, where cuSOLVER's time is mostly latency.

Reflections make a matrix tridiagonal while it stays in shared memory. Divide and conquer solves that in
double precision, merging from single rows upwards, with one batch of launches for each level.
"""

from typing import NamedTuple

import numpy as np

from pullback.gpu import Launch, catalogue
from pullback.linalg.cuda.blas import multiply
from pullback.linalg.cuda.builder import StepBuilder
from pullback.linalg.cuda.launches import WARP, ceil_div, kernel, power_of_two, room
from pullback.linalg.cuda.matrices import Location, Matrices, sample

_MAX_ROWS = 512  # a block has a thread for each
_CLUSTER, _CLUSTER_ARCHITECTURE = 8, 90  # the most blocks that every such device runs together
_MAX_CLUSTERS = 16  # a larger batch fills the device by itself, and cuSOLVER's batched routine is as good
_MAX_ALONE = 128  # rows, above which sharing the columns saves more than the blocks' meetings cost
_VECTORS = 7  # columns' worth of shared memory that a block needs besides its own
_WARPS = 4  # of a block in which a warp takes a row
_POLE_BYTES, _ROOT_BYTES = 24, 16  # as in kernels/tridiagonal.cu


class Level(NamedTuple):
    """The arrays of divide and conquer. Each has an entry for every one of the `rows` of all matrices."""

    rows: int
    values: int
    couplings: int
    poles: int
    roots: int
    z: int


def _by_warps(name: str, items: int, *args: int | Matrices) -> Launch:
    return kernel(f"tridiagonal:{name}", ceil_div(items, _WARPS), _WARPS * WARP, *args)


_SAMPLES = [sample("float32", 99).T, sample("complex128", 300).T]
_LEVEL = Level(512, 0, 0, 0, 0, 0)


@catalogue.entry(
    "linalg.tridiagonalize",
    samples=[(a, a, a, 0, _LEVEL, 0, blocks, 8) for a, blocks in zip(_SAMPLES, (1, 8))],
)
def tridiagonalize(
    a: Matrices, spilled: Matrices, v: Matrices, tau: int, level: Level, ones: int, blocks: int, kept: int
) -> Launch:
    """hetd2, with a cluster of `blocks` to a matrix, each of which keeps so many columns in shared memory."""
    args = a, spilled, v, tau, level.values, level.couplings, ones, power_of_two(a.rows), kept
    nbytes = (kept + _VECTORS) * a.rows * a.dtype.itemsize
    return kernel(
        f"tridiagonal:tridiagonalize<{a.ctype}, {blocks}>", a.count * blocks, 512, *args, shared=nbytes
    )


@catalogue.entry("linalg.merge_spectra", samples=[(_LEVEL, 0, 0, size) for size in (2, 512)])
def merge_spectra(level: Level, halves: int, turns: int, size: int) -> list[Launch]:
    """The values of each pair of `halves`, and the `turns` that make its vectors from theirs."""
    rows, values, couplings, poles, roots, z = level
    return [
        _by_warps("sort_poles", rows, values, halves, couplings, poles, size, rows),
        _by_warps(f"find_roots<{ceil_div(size, WARP)}>", rows, poles, couplings, roots, values, size, rows),
        _by_warps("fit_weights", rows, poles, couplings, roots, z, size, rows),
        _by_warps("form_turns", rows, poles, couplings, roots, z, turns, size, rows),
    ]


@catalogue.entry("linalg.reflect_back", samples=[(a, 0, 0, 0, 0, a) for a in _SAMPLES])
def reflect_back(v: Matrices, tau: int, values: int, vectors: int, w: int, out: Matrices) -> Launch:
    """ormtr, with a warp to a vector."""
    size = power_of_two(v.rows)
    name = f"reflect_back<{v.ctype}, {ceil_div(size, WARP)}>"
    return _by_warps(name, v.count * v.rows, v, tau, values, vectors, size, w, out)


def _columns_in_room(builder: StepBuilder, a: Matrices) -> int:
    return room(builder.engine.shared_memory) // (a.rows * a.dtype.itemsize) - _VECTORS


def _blocks(builder: StepBuilder, a: Matrices) -> int:
    """How many share one matrix."""
    clusters = int(builder.engine.architecture.removeprefix("sm_")) >= _CLUSTER_ARCHITECTURE
    alone = a.rows <= min(_MAX_ALONE, _columns_in_room(builder, a))
    return _CLUSTER if clusters and a.count <= _MAX_CLUSTERS and not alone else 1


def suits(builder: StepBuilder, a: Matrices) -> bool:
    """Whether a block has a thread for each row, and room for at least a third of its columns."""
    return 1 < a.rows <= min(_MAX_ROWS, 3 * _blocks(builder, a) * _columns_in_room(builder, a))


def eigh(builder: StepBuilder, a: Matrices, w: Location, out: Matrices) -> None:
    """Decomposes well scaled matrices. `out` may be `a`, and has no columns if the vectors are not wanted."""
    n, size, blocks = a.rows, power_of_two(a.rows), _blocks(builder, a)
    rows, kept = a.count * size, min(ceil_div(n, blocks), _columns_in_room(builder, a))
    level = Level(rows, *(builder.reserve(rows * each) for each in (8, 8, _POLE_BYTES, _ROOT_BYTES, 8)))
    v, spilled = (builder.temporary(a.dtype, a.count, n, width) for width in (n, n * (kept * blocks < n)))
    tau = builder.reserve(a.count * n * a.dtype.itemsize)
    vectors, merged, turns = (builder.reserve(8 * rows * size) for _ in range(3))
    builder.launch(tridiagonalize(a, spilled, v, tau, level, vectors, blocks, kept))
    for half in (1 << i for i in range(size.bit_length() - 1)):
        builder.launch(*merge_spectra(level, vectors, turns, 2 * half))
        halves, its_turns, results = (
            Matrices.dense(address, np.float64, rows // half, *shape)
            for address, shape in (
                (vectors, (half, half)),
                (turns, (2 * half, half)),
                (merged, (half, 2 * half)),
            )
        )
        multiply(builder, halves, its_turns.T, results)
        vectors, merged = merged, vectors
    builder.launch(reflect_back(v, tau, level.values, vectors, w, out))
