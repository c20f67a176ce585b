"""`gram_product` on CUDA."""

from __future__ import annotations

import ctypes

from pullback.core.dtypes import as_dtype
from pullback.core.spec import Spec
from pullback.gpu import CudaEngine, Launch, Step, catalogue, ctype, cuda_source, driver
from pullback.gpu.kernels.launch import ceil_div
from pullback.gpu.launcher import LaunchConfig
from pullback.gpu.ops import contract
from pullback.gpu.ops.contract_kernels import add_slices
from pullback.gpu.step import scratch_layout
from pullback.ops.gemm import Conj
from pullback.ops.gram import ALONG_COLUMNS, ALONG_ROWS

SOURCE = cuda_source(__file__, "gram.cu")
_THREADS = 512
_THREAD_BYTES = 112  # of a row. With the next row and the sums, that takes 84 of a thread's 128 registers
_PORTABLE_BLOCKS, _MAX_BLOCKS = 8, 16  # of a cluster: on every device that has them, and on an H100
_ALLOW_LARGE_CLUSTERS = 14  # of CUfunction_attribute
_CLUSTERS_SINCE = 90  # the architecture


def blocks_per_row(matrix: Spec) -> int:
    needed = ceil_div(matrix.shape[1] * matrix.dtype.itemsize, _THREADS * _THREAD_BYTES)
    return min(1 << (needed - 1).bit_length(), _MAX_BLOCKS)


@catalogue.entry("gram_product", samples=[(Spec((99, 5001), as_dtype("float32")), (False, False), 30)])
def gram_launch(matrix: Spec, conj: Conj, clusters: int) -> Launch:
    """Multiplies by a matrix and by its transpose, with each row shared out among the blocks of a cluster."""
    (rows, width), item, blocks = matrix.shape, matrix.dtype.itemsize, blocks_per_row(matrix)
    pack = next(count for count in (4, 2, 1) if count * item <= 16 and not width % count)
    each = ceil_div(width // pack, blocks * _THREADS)
    name = f"gram_product<{ctype(matrix.dtype)}, {pack}, {each}, {blocks}>"
    args = (..., ..., ..., ..., rows, width // pack, *conj)
    return Launch(SOURCE, name, clusters * blocks, _THREADS, args, each * pack * item * _THREADS)


def _allow_large_clusters(engine: CudaEngine, launch: Launch) -> None:
    handle = ctypes.c_void_p(engine.launcher.load(launch.source, launch.name).handle)
    driver.call("cuFuncSetAttribute", handle, _ALLOW_LARGE_CLUSTERS, 1)


def _resident_clusters(engine: CudaEngine, launch: Launch, large: bool) -> int:
    """How many run at once. A cluster needs neighbouring multiprocessors, so some may stay idle."""
    function, count = engine.launcher.load(launch.source, launch.name), ctypes.c_int()
    handle, config = ctypes.c_void_p(function.handle), LaunchConfig(launch.dimensions(), launch.shared)
    try:
        if large:
            _allow_large_clusters(engine, launch)
        driver.call("cuOccupancyMaxActiveClusters", ctypes.byref(count), handle, ctypes.byref(config))
    except driver.cupy().cuda.driver.CUDADriverError as error:
        if "CLUSTER_SIZE" not in str(error):
            raise
    return count.value


def two_passes(engine: CudaEngine, matrix: Spec, vector: Spec, *weights: Spec, conj: Conj) -> Step:
    """For a device without clusters of the size needed."""
    middle, plain = matrix.with_shape(matrix.shape[:1]), (False, False)
    first = contract.plan(engine, matrix, vector, labels=ALONG_ROWS, conj=(conj[0], False))
    scale = contract.plan(engine, middle, middle, labels=((0,), (0,), (0,)), conj=plain)
    second = contract.plan(engine, matrix, middle, labels=ALONG_COLUMNS, conj=(conj[1], False))
    steps = [first, scale, second] if weights else [first, second]
    offsets, size = scratch_layout(middle.nbytes, middle.nbytes, max(step.scratch for step in steps))

    def run(a: int, v: int, *others: int) -> None:
        *scales, out, scratch = others
        product, scaled, rest = (scratch + offset for offset in offsets)
        first.run(a, v, product, rest)
        if scales:
            scale.run(scales[0], product, scaled, rest)
        second.run(a, scaled if scales else product, out, rest)

    launches = sum(step.launches for step in steps)
    return Step(run, f"{first.label}, then {second.label}", size, launches=launches)


def plan(engine: CudaEngine, matrix: Spec, vector: Spec, *weights: Spec, conj: Conj) -> Step:
    clusters = engine.multiprocessors * (int(engine.info.architecture.removeprefix("sm_")) >= _CLUSTERS_SINCE)
    large = blocks_per_row(matrix) > _PORTABLE_BLOCKS
    if clusters and blocks_per_row(matrix) > 1:
        clusters = _resident_clusters(engine, gram_launch(matrix, conj, clusters), large)
    if not clusters:
        return two_passes(engine, matrix, vector, *weights, conj=conj)
    clusters = min(clusters, matrix.shape[0])
    first = engine.bind(launch := gram_launch(matrix, conj, clusters))
    second = engine.bind(add_slices(matrix.dtype, vector.size, clusters))

    def run(a: int, v: int, *others: int) -> None:
        *scales, out, scratch = others
        if large:  # the kernel may have been unloaded since
            _allow_large_clusters(engine, launch)
        first(a, v, scales[0] if scales else 0, scratch)
        second(scratch, out)

    return Step(
        run, f"gram_product {matrix} in {clusters}", clusters * vector.nbytes, launches=2, concurrent=True
    )
