"""The singular value decomposition."""

from typing import Any

import numpy as np

from pullback.gpu import Launch, catalogue, data_type, host_scalar
from pullback.linalg import primitives
from pullback.linalg.cuda.blas import ADJOINT, PLAIN
from pullback.linalg.cuda.copies import Part, copy, set_identity
from pullback.linalg.cuda.launches import fits, power_of_two
from pullback.linalg.cuda.matrices import Matrices, sample
from pullback.linalg.cuda.recipe import Recipe, planner
from pullback.linalg.cuda.spectral import jacobi_kernel, normalized, workspaces
from pullback.linalg.primitives import Vectors

_MAX_JACOBI = 128


@catalogue.entry(
    "linalg.svd", samples=[(a, a, 0, a, 0) for a in (sample("float32", 5), sample("complex128", 40))]
)
def jacobi_svd(a: Matrices, u: Matrices, s: int, vh: Matrices, info: int) -> Launch:
    """One-sided Jacobi in shared memory. `a` is not wide; `u` and `vh` are empty if they are not wanted."""
    slices = power_of_two(a.rows // 4, 2, 16 if a.columns <= 64 else 8)
    width = max(a.columns, u.columns) + 1
    return jacobi_kernel("jacobi_svd", a, slices, a.rows + vh.columns, width, u, s, vh, info)


@planner(primitives.svd)
def plan_svd(recipe: Recipe, a: Matrices, *results: Matrices, vectors: Vectors) -> None:
    u, s, vh, info = (a[:0, :0], results[0], a[:0, :0], results[1]) if vectors == "none" else results
    if a.rows < a.columns:
        a, u, vh = a.T, vh.T, u.T
    if not a.size:
        recipe.clear(info.address, info.nbytes)
        return set_identity(recipe, u, vh)
    launch = jacobi_svd(a, u, s.address, vh, info.address)
    if a.columns <= _MAX_JACOBI and fits(launch, recipe.engine.shared_memory):
        return recipe.launch(launch)

    left = recipe.temporary(a.dtype, a.count, a.rows, max(u.columns, a.columns))
    right = recipe.temporary(a.dtype, a.count, a.columns, a.columns)
    with normalized(recipe, a, Part.ALL, s, info) as work:
        _vendor_svd(recipe, work, left, s, right, info, vectors)
    if vectors != "none":
        recipe.launch(copy(left, u))
        recipe.launch(copy(right.H, vh))


def _vendor_svd(
    recipe: Recipe, a: Matrices, u: Matrices, s: Matrices, v: Matrices, info: Matrices, vectors: Vectors
) -> None:
    """gesvdp, which is the fastest. Where it had to perturb a nearly singular matrix, gesvd does it again."""
    engine, solver, (m, n), dtype = recipe.engine, recipe.engine.cusolver, a.shape, a.dtype
    kind, spare = data_type(dtype), recipe.temporary(dtype, 1, m, n)
    polar_job = solver.params, int(vectors != "none"), int(vectors != "complete")
    plain_job = solver.params, *map(ord, {"none": "NN", "reduced": "SS", "complete": "AS"}[vectors])

    def problem(a: Any, u: Any, s: Any, v: Any) -> tuple[Any, ...]:
        return m, n, kind, a, m, real_kind, s, kind, u, m, kind, v, n, kind

    real_kind, shapes = data_type(s.dtype), (0, 0, 0, 0)
    polar_space = workspaces(recipe, solver.routine("xgesvdp_buffer_size"), *polar_job, *problem(*shapes))
    plain_space = workspaces(recipe, solver.routine("xgesvd_buffer_size"), *plain_job, *problem(*shapes))
    polar, plain, geam = (
        solver.routine("xgesvdp"),
        solver.routine("xgesvd"),
        engine.cublas.routine("geam", dtype),
    )
    one, zero, nbytes = host_scalar(1, dtype), host_scalar(0, dtype), spare.nbytes

    def decompose(a: int, u: int, s: int, v: int, info: int, spare: int, *space: int) -> None:
        engine.copy(spare, a, nbytes)
        perturbation = polar(*polar_job, *problem(spare, u, s, v), *space[:4], info)
        if perturbation == 0 and not engine.read(info, np.int32)[0]:
            return
        plain(*plain_job, *problem(a, u, s, spare), *space[4:], info)
        geam(ADJOINT, PLAIN, n, n, one, spare, n, zero, v, n, v, n)

    for views in zip(a, u, s, v, info):
        recipe.call("cusolver gesvdp", decompose, *views, spare, *polar_space, *plain_space, capturable=False)
