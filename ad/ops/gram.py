"""The op that multiplies by a matrix and then by its transpose, while it reads the matrix once.

Only the compiler makes it, from contractions that are differentiated and batched already.
"""

from __future__ import annotations

from pullback.core.dtypes import INEXACT
from pullback.core.primitive import Primitive
from pullback.core.tensor import Tensor
from pullback.ops import core
from pullback.ops.contract import contracted
from pullback.ops.gemm import Conj, Labels

# (matrix, vector, *weights, conj): `(weights * (matrix @ vector)) @ matrix`, with one `weights` or none.
# `conj` says in which of the two products the matrix is conjugated.
gram_product = core.add(Primitive("gram_product", dtypes=INEXACT))
gram_product.def_infer(lambda matrix, vector, *weights, conj: vector)

ALONG_ROWS: Labels = (0, 1), (1,), (0,)
ALONG_COLUMNS: Labels = (0, 1), (0,), (1,)


@gram_product.def_decomposition
def by_contractions(matrix: Tensor, vector: Tensor, *weights: Tensor, conj: Conj) -> Tensor:
    middle = contracted(matrix, vector, ALONG_ROWS, (conj[0], False))
    return contracted(matrix, weights[0] * middle if weights else middle, ALONG_COLUMNS, (conj[1], False))
