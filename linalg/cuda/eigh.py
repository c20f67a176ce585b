"""The eigendecomposition of Hermitian matrices."""

from typing import Any

import numpy as np

from pullback.extend import real_of
from pullback.gpu import Launch, catalogue, data_type
from pullback.linalg import primitives
from pullback.linalg.cuda.blas import LOWER
from pullback.linalg.cuda.checks import check_unitary
from pullback.linalg.cuda.copies import Part, copy
from pullback.linalg.cuda.launches import fits
from pullback.linalg.cuda.matrices import Matrices, sample
from pullback.linalg.cuda.recipe import Recipe, planner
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


def eigh_problem(
    recipe: Recipe, dtype: np.dtype[Any], vectors: bool, n: int, a: int, pitch: int, w: int
) -> tuple[Any, ...]:
    """The arguments with which cuSOLVER's 64-bit eigensolvers start."""
    params, kind = recipe.engine.cusolver.params, data_type(dtype)
    return params, int(vectors), LOWER, n, kind, a, pitch, data_type(real_of(dtype)), w, kind


@planner(primitives.eigh)
def plan_eigh(recipe: Recipe, a: Matrices, w: Matrices, *rest: Matrices, vectors: bool) -> None:
    n, v, info = a.rows, rest[0] if vectors else a[:, :0], rest[-1]
    if not n:
        return recipe.clear(info.address, info.nbytes)
    if n <= _MAX_JACOBI and fits(
        launch := jacobi_eigh(a, w.address, v, info.address), recipe.engine.shared_memory
    ):
        return recipe.launch(launch)

    solver = recipe.engine.cusolver

    def problem(a: Matrices, w: Matrices) -> tuple[Any, ...]:
        return eigh_problem(recipe, a.dtype, vectors, n, a.address, n, w.address)

    with normalized(recipe, a, Part.HERMITIAN, w, info) as work:
        if n <= _MAX_BATCHED:
            query, syev = solver.routine("xsyev_batched_buffer_size"), solver.routine("xsyev_batched")
            space = workspaces(recipe, query, *problem(work, w), min(a.count, _MAX_BATCH))
            for some, its_w, its_info in zip(*(x.batches(_MAX_BATCH) for x in (work, w, info))):
                recipe.call("cusolver syevBatched", syev, *problem(some, its_w), *space, its_info, some.count)
        else:
            space = workspaces(recipe, solver.routine("xsyevd_buffer_size"), *problem(work, w))
            for one, its_w, its_info in zip(work, w, info):
                args = *problem(one, its_w), *space, its_info
                recipe.call("cusolver syevd", solver.routine("xsyevd"), *args, capturable=False)
    if vectors:
        check_unitary(recipe, work, v.T, info.address)
        recipe.launch(copy(work, v))
