"""The eigendecomposition of general matrices."""

from typing import Any

from pullback.gpu import Launch, catalogue, data_type
from pullback.linalg import primitives
from pullback.linalg.cuda.copies import Part
from pullback.linalg.cuda.launches import WARP, kernel
from pullback.linalg.cuda.matrices import Matrices, sample
from pullback.linalg.cuda.recipe import Recipe, planner
from pullback.linalg.cuda.spectral import normalized, workspaces


@catalogue.entry(
    "linalg.unpack_eigenvectors",
    samples=[(sample(t, 9), 0, sample("complex64", 9)) for t in ("float32", "complex64")],
)
def unpack_eigenvectors(packed: Matrices, w: int, v: Matrices) -> Launch:
    """Complex unit eigenvectors from those of geev."""
    return kernel(f"spectral:unpack_eigenvectors<{packed.ctype}>", v.count * v.columns, WARP, packed, w, v)


@planner(primitives.eig)
def plan_eig(recipe: Recipe, a: Matrices, w: Matrices, *rest: Matrices, vectors: bool) -> None:
    n, info = a.rows, rest[-1]
    if not n:
        return recipe.clear(info.address, info.nbytes)
    solver, kind = recipe.engine.cusolver, data_type(a.dtype)
    packed = recipe.temporary(a.dtype, a.count, n, n * vectors)

    def problem(a: Matrices, w: Matrices, v: Matrices) -> tuple[Any, ...]:
        values, left, right = (data_type(w.dtype), w), (kind, 0, n), (kind, v, n)
        return solver.params, 0, int(vectors), n, kind, a, n, *values, *left, *right, kind

    with normalized(recipe, a, Part.ALL, w, info) as work:
        space = workspaces(recipe, solver.routine("xgeev_buffer_size"), *problem(work, w, packed))
        for *views, its_info in zip(work, w, packed, info):
            recipe.call(
                "cusolver geev", solver.routine("xgeev"), *problem(*views), *space, its_info, capturable=False
            )
        if vectors:
            recipe.launch(unpack_eigenvectors(packed, w.address, rest[0]))
