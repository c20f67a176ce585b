"""The direct solve on CUDA: cuSOLVER's sparse QR, or for a small matrix the dense LU, which is far faster."""

from __future__ import annotations

from typing import Any

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import Spec, real_of
from pullback.gpu import CudaEngine, Step
from pullback.sparse import patterns
from pullback.sparse.dense_solve import by_dense_lu, square
from pullback.sparse.ops import Layout, direct_solve

_DENSE_SIZE = 2048  # for each column of the right side, since the sparse QR is repeated for each
_LARGEST_DENSE = 8192
_MINIMUM_DEGREE = 2  # the reordering symamd
_SINGULAR = 4  # roundings: the least diagonal entry of R, once rows and columns are scaled


def prepare_solve(
    data: Tensor, rows: Tensor, columns: Tensor, b: Tensor, *, layout: Layout, prepared: bool
) -> Any:
    if prepared:
        return NotImplemented
    size, k = b.shape
    if size <= min(_DENSE_SIZE * k, _LARGEST_DENSE):
        return by_dense_lu(data, rows, columns, b, layout=layout)
    if max(size, data.size) >= 2**31:
        raise pb.ShapeError("spsolve: on CUDA a matrix has fewer than 2**31 entries; use an iterative solver")
    entries = square(data, rows, columns, size, layout).tocoo()
    i, j = (pb.clip(index, 0, size - 1) for index in entries.coords)

    def units(values: Tensor, lines: Tensor) -> Tensor:
        largest = pb.zeros(size, dtype=real_of(b.dtype)).at[lines].max(abs(values))
        return pb.where(largest > 0, largest, 1)

    row_units = units(entries.data, i)
    column_units = units(entries.data / row_units[i], j)
    values, starts, indices = patterns.compressed(
        entries.data / row_units[i] / column_units[j], i, j, size, size
    )
    x, singular = direct_solve(values, starts, indices, b / row_units[:, None], layout="csr", prepared=True)
    return x / column_units[:, None], singular


class _Library:
    """cuSOLVER's sparse routines, and the description of a general matrix that counts from zero."""

    def __init__(self, engine: CudaEngine) -> None:
        assert engine.cusolver  # loads the library that the user chose
        from nvmath.bindings import cusolverSp, cusparse

        self.api, self._sparse = cusolverSp, cusparse
        self.handle, self.description = cusolverSp.create(), cusparse.create_mat_descr()
        cusolverSp.set_stream(self.handle, engine.stream)

    def close(self) -> None:
        self._sparse.destroy_mat_descr(self.description)
        self.api.destroy(self.handle)


def plan_solve(engine: CudaEngine, data: Spec, rows: Spec, columns: Spec, b: Spec, **_: Any) -> Step:
    (size, k), itemsize = b.shape, b.dtype.itemsize
    library = engine.resource(_Library, lambda: _Library(engine), _Library.close)
    routine = getattr(library.api, engine.cusolver.routine_name("csrlsvqr", b.dtype))
    copy, tolerance = engine.cublas.routine("copy", b.dtype), _SINGULAR * float(np.finfo(b.dtype).eps)

    def run(values: int, starts: int, indices: int, right: int, result: int, flag: int, scratch: int) -> None:
        count, rank = (
            int(engine.read(starts + 4 * size, pb.int32)[0]),
            np.array(-1 if data.size else 0, np.int32),
        )
        column, solution = scratch, scratch + size * itemsize
        for j in range(k if count else 0):
            copy(size, right + j * itemsize, k, column, 1)
            matrix = library.handle, size, count, library.description, values, starts, indices
            routine(*matrix, column, tolerance, _MINIMUM_DEGREE, solution, rank.ctypes.data)
            copy(size, solution, 1, result + j * itemsize, k)
        engine.fill(flag, int(rank >= 0), 1)

    return Step(run, "cusolver csrlsvqr", 2 * size * itemsize, capturable=False, launches=3 * k)
