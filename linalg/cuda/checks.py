"""Checks of results that run on the device. Each sets an int32 for each matrix that fails it."""

import numpy as np

from pullback.gpu import Launch, catalogue
from pullback.linalg.cuda.blas import multiply
from pullback.linalg.cuda.launches import kernel
from pullback.linalg.cuda.matrices import Matrices, sample
from pullback.linalg.cuda.recipe import Recipe


@catalogue.entry("linalg.check_gram", samples=[(sample("complex64", 99), 0.5, 0)])
def check_gram(gram: Matrices, tolerance: float, rejected: int) -> Launch:
    """Rejects the matrices whose Gram matrix is far from the identity."""
    return kernel(
        f"checks:check_gram<{gram.ctype}>", gram.count * gram.columns, 128, gram, tolerance, rejected
    )


@catalogue.entry("linalg.check_signs", samples=[(sample("complex64", 99), 0)])
def check_signs(lu: Matrices, rejected: int) -> Launch:
    """Rejects the matrices whose signs are in doubt."""
    return kernel(f"checks:check_signs<{lu.ctype}>", lu.count, 256, lu, rejected)


def check_unitary(recipe: Recipe, v: Matrices, spare: Matrices, rejected: int) -> None:
    """Rejects the matrices, stored by columns, that are further from unitary than rounding explains."""
    multiply(recipe, v.H, v, spare)
    recipe.launch(check_gram(spare, 32 * (v.rows + 8) * float(np.finfo(v.dtype).eps), rejected))
