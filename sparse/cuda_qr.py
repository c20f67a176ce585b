"""cuSOLVER's sparse QR. The routines that keep the factors have no bindings, so they are called by ctypes."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from pullback.extend import DType, is_complex, real_of
from pullback.gpu import CudaEngine
from pullback.sparse.recent import Array, Recent

_SINGULAR = 4  # roundings: the least diagonal entry of R, once rows and columns are scaled


class Factors(NamedTuple):
    """Of a matrix whose rows and columns are both permuted. Its parts are buffers on the device."""

    info: int
    work: Any
    matrix: list[Any]
    forth: list[Any]  # the permutation, as the data, starts and indices of a sparse matrix
    back: list[Any]
    singular: bool


def _real(number: float, dtype: DType) -> Any:
    return np.ctypeslib.as_ctypes_type(real_of(dtype))(number)


def _zero(dtype: DType) -> Any:
    """As a C argument."""
    real = _real(0, dtype)

    class Complex(ctypes.Structure):
        _fields_ = (("re", type(real)), ("im", type(real)))

    return Complex() if is_complex(dtype) else real


class SparseQr:
    """An engine's handle, with its recent factors."""

    def __init__(self, engine: CudaEngine) -> None:
        self._engine, self._names = engine, engine.cusolver  # which loads the library that the user chose
        from cuda.pathfinder import load_nvidia_dynamic_lib
        from nvmath.bindings import cusolverSp, cusparse

        self._api, self._sparse = cusolverSp, cusparse
        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cusolver").abs_path)
        self._handle, self._general = cusolverSp.create(), cusparse.create_mat_descr()
        cusolverSp.set_stream(self._handle, engine.stream)
        self.recent = Recent(self._factor, lambda factors: cusolverSp.destroy_csrqr_info(factors.info))

    def close(self) -> None:
        self.recent.clear()
        self._sparse.destroy_mat_descr(self._general)
        self._api.destroy(self._handle)

    def _call(self, name: str, dtype: DType | None, *arguments: Any) -> None:
        """A Python int among the arguments is an address."""
        letter = "X" if dtype is None else self._names.routine_name("", dtype).upper()
        typed = (ctypes.c_void_p(x) if isinstance(x, int) else x for x in (self._handle, *arguments))
        self._api.check_status(getattr(self._library, f"cusolverSp{letter}csrqr{name}")(*typed))

    def _reordered(self, data: Array, starts: Array, indices: Array) -> tuple[Any, Array]:
        """The matrix in an order of minimum degree, and that order."""
        import scipy.sparse

        size, order = len(starts) - 1, np.empty(len(starts) - 1, np.int32)
        pattern = (x.ctypes.data for x in (starts, indices, order))
        self._api.xcsrsymamd_host(self._handle, size, len(data), self._general, *pattern)
        matrix = scipy.sparse.csr_array((data, indices, starts), shape=(size, size))
        return matrix[order][:, order].sorted_indices(), order

    def _factor(self, data: Array, starts: Array, indices: Array) -> tuple[Factors, int]:
        def uploaded(values: Array, *pattern: Array) -> list[Any]:
            return [self._engine.upload(x) for x in (values, *(x.astype(np.int32) for x in pattern))]

        (permuted, order), dtype = self._reordered(data, starts, indices), data.dtype
        matrix = uploaded(permuted.data, permuted.indptr, permuted.indices)
        ones, lines = np.ones(len(order), dtype), np.arange(len(starts))
        forth, back = (uploaded(ones, lines, picks) for picks in (order, np.argsort(order)))
        sizes = [ctypes.c_int(n) for n in (*permuted.shape, permuted.nnz)]
        values, *pattern = (buffer.ptr for buffer in matrix)
        held, needed, rank = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_int()
        info = self._api.create_csrqr_info()
        try:
            self._call("Analysis", None, *sizes, self._general, *pattern, info)
            described = *sizes, self._general, values, *pattern
            self._call("BufferInfo", dtype, *described, info, ctypes.byref(held), ctypes.byref(needed))
            work = self._engine.pool.allocate(needed.value)
            self._call("Setup", dtype, *described, _zero(dtype), info)
            self._call("Factor", dtype, *sizes, 0, 0, info, work.ptr)
            tolerance = _real(_SINGULAR * float(np.finfo(dtype).eps), dtype)
            self._call("ZeroPivot", dtype, info, tolerance, ctypes.byref(rank))
        except BaseException:
            self._api.destroy_csrqr_info(info)
            raise
        return Factors(info, work, matrix, forth, back, rank.value >= 0), held.value + needed.value

    def solve(self, factors: Factors, dtype: DType, size: int, b: int, x: int) -> None:
        """For one vector of the permuted system. It overwrites `b`."""
        self._call("Solve", dtype, *[ctypes.c_int(size)] * 2, b, x, factors.info, factors.work.ptr)
