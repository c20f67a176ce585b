"""The plans of QR."""

from pullback.linalg import primitives
from pullback.linalg.cuda import cholesky_qr, householder
from pullback.linalg.cuda.copies import set_identity
from pullback.linalg.cuda.lu import follow_swaps
from pullback.linalg.cuda.matrices import Matrices
from pullback.linalg.cuda.recipe import Recipe, planner
from pullback.linalg.primitives import Vectors


@planner(primitives.qr)
def plan_qr(recipe: Recipe, a: Matrices, *results: Matrices, vectors: Vectors) -> None:
    q, r = a[:, :0] if vectors == "none" else results[0], results[-1]
    if not a.size:
        set_identity(recipe, q)
    elif cholesky_qr.suits(recipe, a, q):
        cholesky_qr.factor(recipe, a, q, r)
    else:
        householder.factor(recipe, a, q, r)


@planner(primitives.pivoted_qr)
def plan_pivoted_qr(recipe: Recipe, a: Matrices, *results: Matrices, vectors: Vectors) -> None:
    q, r, permutation = a[:, :0] if vectors == "none" else results[0], *results[-2:]
    if a.size:
        return householder.factor(recipe, a, q, r, permutation)
    set_identity(recipe, q)
    if permutation.size:
        recipe.launch(follow_swaps(permutation))
