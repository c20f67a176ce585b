"""Cholesky's factorization."""

from pullback.gpu import Launch, catalogue
from pullback.linalg import primitives
from pullback.linalg.cuda.blas import LOWER
from pullback.linalg.cuda.copies import Part, by_columns, copy
from pullback.linalg.cuda.launches import MAX_TILE, fits, kernel, team_kernel, tile_of
from pullback.linalg.cuda.matrices import Matrices, sample
from pullback.linalg.cuda.recipe import Recipe, planner


@catalogue.entry(
    "linalg.cholesky",
    samples=[(sample(t, n), sample(t, n), 0) for t, n in (("complex128", 5), ("float32", 32))],
)
def small_cholesky(a: Matrices, factor: Matrices, info: int) -> Launch:
    """Cholesky's factorization with a thread to a row."""
    side, nbytes = tile_of(a)
    return team_kernel(
        f"elimination:small_cholesky<{a.ctype}, {side}>", a.count, side, nbytes, a, factor, info
    )


@catalogue.entry("linalg.check_cholesky", samples=[(sample("complex64", 100), 0)])
def check_cholesky(factor: Matrices, info: int) -> Launch:
    """Reports a NaN on the diagonal of a factor."""
    return kernel(f"elimination:check_cholesky<{factor.ctype}>", factor.count, 256, factor, info)


def factor(recipe: Recipe, a: Matrices, lower: Matrices, info: Matrices) -> None:
    """Writes the factor of each matrix, and whether it has one."""
    if a.rows <= MAX_TILE and fits(
        launch := small_cholesky(a, lower, info.address), recipe.engine.shared_memory
    ):
        return recipe.launch(launch)
    work = by_columns(recipe, a, Part.HERMITIAN)
    _potrf(recipe, work, info)
    recipe.launch(copy(work, lower, Part.LOWER), check_cholesky(lower, info.address))


plan_cholesky = planner(primitives.cholesky)(factor)


def _potrf(recipe: Recipe, a: Matrices, info: Matrices) -> None:
    n, solver = a.rows, recipe.engine.cusolver
    if a.count > max(1, n / 256):
        batched = solver.routine("potrf_batched", a.dtype)
        return recipe.call("cusolver potrfBatched", batched, LOWER, n, recipe.pointers(a), n, info, a.count)
    length = solver.routine("potrf_buffer_size", a.dtype)(LOWER, n, 0, n)
    work = recipe.reserve(length * a.dtype.itemsize)
    for one, its_info in zip(a, info):
        recipe.call(
            "cusolver potrf", solver.routine("potrf", a.dtype), LOWER, n, one, n, work, length, its_info
        )
