"""The forms in which a sparse array may be given, checked and brought to one."""

from __future__ import annotations

import sys
import warnings
from typing import Any, NamedTuple

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import as_shape, is_eager
from pullback.sparse import patterns
from pullback.sparse.ops import TRANSPOSED, Layout

Shape = tuple[int, int]


class Parts(NamedTuple):
    """A sparse array, as the primitives take it."""

    layout: Layout
    data: Tensor
    rows: Tensor
    columns: Tensor
    shape: Shape

    def transposed(self) -> Parts:
        return Parts(TRANSPOSED[self.layout], self.data, self.columns, self.rows, self.shape[::-1])


def is_scipy(x: object) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(x))


def is_traced(x: object) -> bool:
    """Whether `x` is a tensor that a transform follows. A constant that `jit` closes over is not."""
    return isinstance(x, Tensor) and type(x) is not Tensor and not is_eager([x])


def as_matrix_shape(name: str, shape: Any) -> Shape:
    sizes = as_shape(f"{name}: shape", shape)
    if len(sizes) != 2 or min(sizes) < 0:
        raise pb.ShapeError(f"{name}: the shape must be two sizes; got {shape}")
    return sizes[0], sizes[1]


def _extent(name: str, indices: Any) -> int:
    """The size of an axis for which no shape is given."""
    if not isinstance(indices, Tensor):
        return int(np.max(indices, initial=-1)) + 1
    try:
        return int(pb.max(indices, initial=-1)) + 1
    except pb.TracerError:
        raise pb.TracerError(f"{name}: a traced pattern does not tell the shape; pass shape=") from None


def _of_entries(name: str, wanted: Layout, data: Tensor, rows: Any, columns: Any, shape: Shape) -> Parts:
    labels = f"{name}: the rows", f"{name}: the columns"
    i, j = map(patterns.as_indices, labels, (rows, columns))
    if not data.shape == i.shape == j.shape:
        raise pb.ShapeError(
            f"{name}: data, rows and columns must be equally long; got {data.size}, {i.size} and {j.size}"
        )
    if wanted != "coo" and all(isinstance(x, np.ndarray | list | range) for x in (rows, columns)):
        rows, columns = np.asarray(rows, np.int64), np.asarray(columns, np.int64)
        if all(((x >= 0) & (x < size)).all() for x, size in zip((rows, columns), shape)):
            if wanted == "csr":
                return Parts("csr", *patterns.compressed_on_host(data, rows, columns, *shape), shape)
            turned = shape[::-1]
            return Parts(
                "csr", *patterns.compressed_on_host(data, columns, rows, *turned), turned
            ).transposed()
    dtype = patterns.index_dtype(*shape, data.size)
    i, j = (x.astype(dtype) for x in map(patterns.within, labels, (i, j), shape))
    return Parts("coo", data, i, j, shape)


def _of_rows(name: str, data: Tensor, indices: Any, indptr: Any, shape: Shape | None) -> Parts:
    labels = f"{name}: indices", f"{name}: indptr"
    columns, starts = map(patterns.as_indices, labels, (indices, indptr))
    height, width = shape or (max(starts.size - 1, 0), _extent(name, indices))
    if starts.size != height + 1 or columns.size != data.size:
        raise pb.ShapeError(
            f"{name}: indptr needs {height + 1} entries, and indices {data.size} like data; got "
            f"{starts.size} and {columns.size}"
        )
    dtype = patterns.index_dtype(height, width, data.size)
    columns, starts = (
        patterns.within(labels[0], columns, width),
        patterns.ascending(labels[1], starts, data.size),
    )
    return Parts("csr", data, starts.astype(dtype), columns.astype(dtype), (height, width))


def _nonzeros(name: str, given: Any, dense: Tensor) -> tuple[Tensor, tuple[Any, Any]]:
    rows, columns = np.nonzero(given) if isinstance(given, np.ndarray | list) else pb.nonzero(dense)
    data = dense[pb.asarray(rows), pb.asarray(columns)]
    if is_traced(given) and data.size < dense.size:
        message = (
            f"{name} leaves out the zeros of a dense matrix, and with them their derivatives; to choose the "
            "pattern, pass (data, (rows, columns))"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return data, (rows, columns)


def parsed(name: str, wanted: Layout, given: Any, shape: Shape | None, dtype: Any) -> Parts:
    """The array that the class `name` is given, in the `wanted` layout or else as coordinates."""
    if is_scipy(given):
        shape, matrix = as_matrix_shape(name, given.shape), given.asformat(wanted)
        given = (
            (matrix.data, matrix.coords) if wanted == "coo" else (matrix.data, matrix.indices, matrix.indptr)
        )
    elif not isinstance(given, tuple):
        dense = pb.asarray(given)
        shape = as_matrix_shape(name, dense.shape)
        given = _nonzeros(name, given, dense)
    elif all(isinstance(size, int | np.integer) for size in given):
        shape, given = as_matrix_shape(name, given), (pb.zeros(0, dtype=dtype), np.zeros((2, 0), int))
    data = pb.asarray(given[0])
    if data.ndim != 1:
        raise pb.ShapeError(f"{name}: data must be a vector; got {data.spec}")
    if len(given) == 2 and len(given[1]) == 2:
        rows, columns = given[1]
        return _of_entries(
            name, wanted, data, rows, columns, shape or (_extent(name, rows), _extent(name, columns))
        )
    if len(given) == 3 and wanted == "csr":
        return _of_rows(name, data, given[1], given[2], shape)
    if len(given) == 3 and wanted == "csc":
        return _of_rows(name, data, given[1], given[2], shape and shape[::-1]).transposed()
    forms = "(data, (rows, columns))" + " or (data, indices, indptr)" * (wanted != "coo")
    raise pb.ArgumentError(f"{name}: a tuple must be a shape, or {forms}")
