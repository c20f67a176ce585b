"""The direct solve on the CPU."""

from __future__ import annotations

import ctypes
from functools import partial
from typing import Any

import numpy as np

from pullback.extend import Spec, native
from pullback.sparse.cpu import as_scipy
from pullback.sparse.dense_solve import by_dense_lu
from pullback.sparse.ops import Layout
from pullback.sparse.recent import Array, Recent

_DENSE_SIZE = 100  # rows, up to which the dense LU takes less time than calling SuperLU does


def _factor(data: Array, starts: Array, indices: Array) -> tuple[Any, int]:
    """Of compressed columns. A singular matrix has None."""
    import scipy.sparse.linalg

    size = len(starts) - 1
    try:
        lu = scipy.sparse.linalg.splu(as_scipy(data, indices, starts, "csc", (size, size)))
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None, 0
    return lu, lu.nnz * (data.itemsize + 4)


_factored = Recent(_factor).factors


def plan_solve(*_: Spec, layout: Layout, **__: Any) -> Any:
    def run(data: Array, rows: Array, columns: Array, b: Array) -> tuple[Array, Array]:
        if not np.isfinite(data).all():
            return np.full_like(b, np.nan), np.array(False)
        # An array and its transpose have the same three vectors, and so share their factors.
        lu = _factored(data, columns, rows) if layout == "csc" else _factored(data, rows, columns)
        if lu is None:
            return np.full_like(b, np.nan), np.array(True)
        return lu.solve(b, "N" if layout == "csc" else "T"), np.array(False)

    return run


def solve_routine(*operands: Spec, layout: Layout, **_: Any) -> native.Routine | None:
    """SciPy gives SuperLU no C interface, so compiled code calls it through Python, and then goes on."""
    b = operands[-1]
    if b.shape[0] <= _DENSE_SIZE:
        return native.traced(partial(by_dense_lu, layout=layout), *operands)
    specs, run = (*operands, b, Spec((), np.dtype(bool))), plan_solve(layout=layout)

    def in_place(*addresses: int) -> None:
        *given, x, singular = (
            np.frombuffer(memoryview((ctypes.c_char * spec.nbytes).from_address(at)), spec.dtype).reshape(
                spec.shape
            )
            for spec, at in zip(specs, addresses)
        )
        x[...], singular[...] = run(*given)

    return native.Routine(
        "SuperLU, through Python", lambda code, *addresses: code.call_python(in_place, *addresses)
    )
