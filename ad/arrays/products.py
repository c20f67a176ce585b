"""Products of matrices and tensors."""

from __future__ import annotations

from pullback.arrays.promotion import ArrayLike, promote
from pullback.core.spec import broadcast_shapes
from pullback.core.tensor import Tensor
from pullback.errors import ShapeError
from pullback.ops import views
from pullback.ops.contract import contract

__all__ = ["matmul"]


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The matrix product, batched over leading axes."""
    a, b = promote("matmul", x1, x2)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(f"matmul: the columns of {a.spec} must match the rows of {b.spec}")
    batch = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])

    def labelled(x: Tensor, core: str) -> tuple[Tensor, list[object]]:
        axes = [i for i in range(2 - x.ndim, 0) if x.shape[i - 2] == batch[i]]
        return views.reshaped(x, [*(batch[i] for i in axes), *x.shape[-2:]]), [*axes, *core]

    rows, columns = "i" * (a.ndim > 1), "k" * (b.ndim > 1)
    (a, left), (b, right) = labelled(a, rows + "j"), labelled(b, "j" + columns)
    return contract(a, b, (left, right, [*range(-len(batch), 0), *rows, *columns]))
