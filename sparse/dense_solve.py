"""The direct solve of a matrix so small that its dense LU is the fastest."""

from __future__ import annotations

import pullback as pb
from pullback import Tensor
from pullback.sparse.arrays import csc_array, csr_array, sparray
from pullback.sparse.ops import Layout


def square(data: Tensor, rows: Tensor, columns: Tensor, size: int, layout: Layout) -> sparray:
    return (csr_array if layout == "csr" else csc_array).tree_unflatten((size, size), (data, rows, columns))


def by_dense_lu(data: Tensor, rows: Tensor, columns: Tensor, b: Tensor, *, layout: Layout) -> list[Tensor]:
    """The solution, and whether the matrix is singular."""
    lu, pivots = pb.linalg.lu_factor(square(data, rows, columns, len(b), layout).todense())
    singular = pb.any(pb.diagonal(lu) == 0)
    regular = pb.where(singular, pb.eye(len(b), dtype=b.dtype), lu)
    return [pb.linalg.lu_solve((regular, pivots), b), singular]
