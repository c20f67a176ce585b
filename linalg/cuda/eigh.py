"""The eigendecomposition of Hermitian matrices."""

from pullback.extend import DType, real_of
from pullback.gpu import Launch, catalogue, data_type
from pullback.linalg import primitives
from pullback.linalg.cuda import tridiagonal
from pullback.linalg.cuda.blas import LOWER, multiply
from pullback.linalg.cuda.builder import StepBuilder, planner
from pullback.linalg.cuda.checks import check_eigenpairs, check_trace, check_unitary
from pullback.linalg.cuda.copies import Part, by_columns, copy
from pullback.linalg.cuda.launches import fits, kernel
from pullback.linalg.cuda.matrices import Matrices, sample
from pullback.linalg.cuda.spectral import jacobi_kernel, normalized, workspaces

_MAX_JACOBI = 64
_MAX_BATCHED = 512  # up to here, syevBatched stays on the device
_MAX_BATCH = 256  # its workspace is a megabyte or more for each matrix


@catalogue.entry(
    "linalg.eigh",
    samples=[(sample(t, n), 0, sample(t, n), 0) for t, n in (("float32", 5), ("complex128", 40))],
)
def jacobi_eigh(a: Matrices, w: int, v: Matrices, info: int) -> Launch:
    """Jacobi's method in shared memory. `v` has no columns if it is not wanted."""
    slices = 2 if a.rows <= 8 else 4 if a.rows <= 16 or (a.rows <= 32 and a.count > 256) else 16
    return jacobi_kernel("jacobi_eigh", a, slices, a.rows + v.columns, a.rows, w, v, info)


@catalogue.entry(
    "linalg.redo_eigh", samples=[(a, 0, a, 0) for a in (sample("float32", 99).T, sample("complex128", 99).T)]
)
def redo_eigh(a: Matrices, w: int, v: Matrices, info: int) -> Launch:
    """Jacobi's method at any size, for the matrices that `info` says have failed. It overwrites `a`."""
    return kernel(f"jacobi:redo_eigh<{a.ctype}>", a.count, 512, a, w, v, info)


def eigh_problem(
    builder: StepBuilder, dtype: DType, vectors: bool, n: int, a: int, pitch: int, w: int
) -> tuple[int, ...]:
    """The arguments with which cuSOLVER's 64-bit eigensolvers start."""
    params, kind = builder.engine.cusolver.params, data_type(dtype)
    return params, int(vectors), LOWER, n, kind, a, pitch, data_type(real_of(dtype)), w, kind


@planner(primitives.eigh)
def plan_eigh(builder: StepBuilder, a: Matrices, w: Matrices, *rest: Matrices, vectors: bool) -> None:
    n, v, info = a.rows, rest[0] if vectors else a[:, :0], rest[-1]
    if not n:
        return builder.clear(info.address, info.nbytes)
    if n <= _MAX_JACOBI and fits(
        launch := jacobi_eigh(a, w.address, v, info.address), builder.engine.shared_memory
    ):
        return builder.launch(launch)

    with normalized(builder, a, Part.HERMITIAN, w, info) as work:
        whole = by_columns(builder, work, Part.MIRRORED)
        if tridiagonal.suits(builder, work):
            builder.clear(info.address, info.nbytes)
            tridiagonal.eigh(builder, work, w.address, work[:, : v.columns])
        else:
            _syev(builder, work, w, info, vectors)
        if vectors:
            multiply(builder, whole, work, v.T)
            builder.launch(check_eigenpairs(v.T, work, w.address, info.address))
            check_unitary(builder, work, v.T, info.address)
        else:
            builder.launch(check_trace(whole, w.address, info.address))
        builder.launch(redo_eigh(whole, w.address, work[:, : v.columns], info.address))
    if vectors:
        builder.launch(copy(work, v))


def _syev(builder: StepBuilder, a: Matrices, w: Matrices, info: Matrices, vectors: bool) -> None:
    """cuSOLVER's eigensolver, which overwrites `a` with the vectors."""
    n, solver = a.rows, builder.engine.cusolver

    def problem(a: Matrices, w: Matrices) -> tuple[int, ...]:
        return eigh_problem(builder, a.dtype, vectors, n, a.address, n, w.address)

    if n > _MAX_BATCHED:
        space = workspaces(builder, solver.routine("xsyevd_buffer_size"), *problem(a, w))
        for one, its_w, its_info in zip(a, w, info):
            args = *problem(one, its_w), *space, its_info
            builder.call("cusolver syevd", solver.routine("xsyevd"), *args, capturable=False)
        return
    query, syev = solver.routine("xsyev_batched_buffer_size"), solver.routine("xsyev_batched")
    space = workspaces(builder, query, *problem(a, w), min(a.count, _MAX_BATCH))
    for some, its_w, its_info in zip(*(x.batches(_MAX_BATCH) for x in (a, w, info))):
        builder.clear(space.device, space.device_bytes)  # cuSOLVER 11.7.1 is reported to rely on zeros there
        builder.call("cusolver syevBatched", syev, *problem(some, its_w), *space, its_info, some.count)
