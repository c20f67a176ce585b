"""The direct solve on CUDA: cuSOLVER's sparse QR, or for a small matrix the dense LU, which is far faster."""

from __future__ import annotations

from typing import Any

import pullback as pb
from pullback import Tensor
from pullback.extend import Spec, real_of
from pullback.gpu import CudaEngine, Step, scratch_layout
from pullback.sparse import patterns
from pullback.sparse.cuda import plan_product
from pullback.sparse.cuda_qr import SparseQr
from pullback.sparse.dense_solve import by_dense_lu, square
from pullback.sparse.ops import Layout, direct_solve

_DENSE_SIZE = 2048  # for each column of the right side, since the sparse QR solves them in turn
_LARGEST_DENSE = 8192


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


def plan_solve(engine: CudaEngine, data: Spec, rows: Spec, columns: Spec, b: Spec, **_: Any) -> Step:
    (size, k), dtype = b.shape, b.dtype
    qr, copy = (
        engine.resource(SparseQr, lambda: SparseQr(engine), SparseQr.close),
        engine.cublas.routine("copy", dtype),
    )
    ones, order = Spec((size,), dtype), Spec((size,), pb.int32)
    permute = plan_product(engine, ones, rows, order, b, layout="csr", height=size).run
    offsets, nbytes = scratch_layout(b.nbytes, ones.nbytes, ones.nbytes)

    def run(values: int, starts: int, indices: int, right: int, result: int, flag: int, scratch: int) -> None:
        lines = engine.read(starts, pb.int32, size + 1)
        entries, places = (
            engine.read(at, kind, int(lines[-1])) for at, kind in ((values, dtype), (indices, pb.int32))
        )
        factors = qr.recent.factors(entries, lines, places) if len(entries) else None
        engine.fill(flag, int(not factors or factors.singular), 1)
        if not factors or factors.singular:
            engine.fill(result, 0, b.nbytes)
            return
        block, column, solution = (scratch + offset for offset in offsets)
        permute(*(buffer.ptr for buffer in factors.forth), right, block, 0)
        for at in range(block, block + k * dtype.itemsize, dtype.itemsize):
            copy(size, at, k, column, 1)
            qr.solve(factors, dtype, size, column, solution)
            copy(size, solution, 1, at, k)
        permute(*(buffer.ptr for buffer in factors.back), block, result, 0)

    return Step(run, "cusolver sparse QR", nbytes, capturable=False, launches=3 * k + 3)
