"""SciPy's BLAS and LAPACK, at addresses and as Python functions."""

from __future__ import annotations

import ctypes
import enum
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

import numpy as np

from pullback.core.dtypes import DType, complex64, complex128, float32, float64, is_complex
from pullback.errors import BackendUnavailableError

_PREFIXES = {float32: "s", float64: "d", complex64: "c", complex128: "z"}
# What gets and sets a BLAS's number of threads, for the whole process, since our workers call it too.
# threadpoolctl cannot serve, since compiled code needs addresses, and for MKL it sets the caller's alone.
_THREAD_CONTROLS = (
    ("flexiblas_get_num_threads", "flexiblas_set_num_threads"),
    ("scipy_openblas_get_num_threads", "scipy_openblas_set_num_threads"),
    ("openblas_get_num_threads", "openblas_set_num_threads"),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
    ("bli_thread_get_num_threads", "bli_thread_set_num_threads"),
)


class Fortran(enum.Enum):
    """The routines that pullback calls, eagerly or from compiled code: the library, and the routine's names.

    A second name is that of the complex version.
    """

    COPY = "blas", "copy"
    GEMM = "blas", "gemm"
    GEMV = "blas", "gemv"
    SCAL = "blas", "scal"
    TRSM = "blas", "trsm"
    TRSV = "blas", "trsv"
    BDSDC = "lapack", "bdsdc"
    GBSV = "lapack", "gbsv"
    GEBRD = "lapack", "gebrd"
    GEES = "lapack", "gees"
    GEEV = "lapack", "geev"
    GEQP3 = "lapack", "geqp3"
    GEQRT = "lapack", "geqrt"
    GESDD = "lapack", "gesdd"
    GESVD = "lapack", "gesvd"
    GETRF = "lapack", "getrf"
    GTSV = "lapack", "gtsv"
    LACPY = "lapack", "lacpy"
    LARFB = "lapack", "larfb"
    LASET = "lapack", "laset"
    ORGBR = "lapack", "orgbr", "ungbr"
    ORGQR = "lapack", "orgqr", "ungqr"
    ORGTR = "lapack", "orgtr", "ungtr"
    POTRF = "lapack", "potrf"
    STEDC = "lapack", "stedc"
    SYEVD = "lapack", "syevd", "heevd"
    SYTRD = "lapack", "sytrd", "hetrd"

    def __init__(self, library: Literal["blas", "lapack"], real: str, complex_: str | None = None) -> None:
        self._library, self._real, self._complex = library, real, complex_ or real

    def _stem(self, dtype: DType) -> str:
        return self._complex if is_complex(dtype) else self._real

    def address(self, dtype: DType) -> int:
        """For compiled code. It takes pointers alone, and its integers have 32 bits."""
        return fortran_routine(self._stem(dtype), dtype)

    def foreign(self, dtype: DType, arity: int) -> Callable[..., None]:
        """For Python: the same routine, as a function of addresses. Its integers are of `integer()`."""
        return _foreign(_PREFIXES[dtype] + self._stem(dtype), arity)

    def function(self, dtype: DType) -> Callable[..., Any]:
        """For Python: SciPy's wrapper, which takes arrays."""
        wrapper: Callable[..., Any] = vars(wrappers(self._library))[_PREFIXES[dtype] + self._stem(dtype)]
        return wrapper

    @staticmethod
    @functools.lru_cache(1)
    def integer() -> DType:
        """The dtype of this SciPy's sizes and indices."""
        return np.dtype(f"i{_integer_bytes()}")


@functools.lru_cache(256)
def _foreign(full: str, arity: int) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arity)(_address(full))


@functools.lru_cache(4)
def _extension(name: str, public: str) -> ModuleType:
    # `_alone` takes none of the import system's locks, so another thread would find its module half loaded.
    only_thread = threading.enumerate() == [threading.current_thread()]
    if only_thread and "scipy.linalg" not in sys.modules and (module := _alone(f"scipy.linalg.{name}")):
        return module
    importlib.import_module("scipy.linalg")  # first, or two threads take its lock and the module's crosswise
    return importlib.import_module(f"scipy.linalg.{public}")


def _exports(name: str) -> dict[str, object]:
    return vars(_extension(name, name))["__pyx_capi__"]  # type: ignore[no-any-return]


def wrappers(name: Literal["blas", "lapack"]) -> ModuleType:
    """A module with the routines of `scipy.linalg.blas` or `scipy.linalg.lapack`, such as `dgemm`."""
    return _extension(f"_f{name}", name)


@functools.lru_cache(1)
def thread_controls() -> tuple[int, int] | None:
    """The addresses of the functions that get and set the number of BLAS's threads. Accelerate has none."""
    library = ctypes.CDLL(_extension("cython_blas", "cython_blas").__file__)
    for names in _THREAD_CONTROLS:
        get, put = (getattr(library, name, None) for name in names)
        if get and put:
            return ctypes.cast(get, ctypes.c_void_p).value or 0, ctypes.cast(put, ctypes.c_void_p).value or 0
    return None


def _alone(name: str) -> ModuleType | None:
    """An extension module of `scipy.linalg` without the package, which takes ten times as long to import."""
    import scipy

    spec = importlib.machinery.PathFinder.find_spec(name, [os.path.join(p, "linalg") for p in scipy.__path__])
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if "scipy.linalg" not in sys.modules:  # so that the package, once imported, still gains the attribute
        sys.modules.pop(name, None)
    return module


@functools.lru_cache(256)
def fortran_routine(name: str, dtype: DType) -> int:
    """The address of a routine. `name` lacks the letter for the dtype, as in "gemm" or "getrf".

    It takes pointers alone, and its integers have 32 bits.
    """
    if _integer_bytes() != 4:
        raise BackendUnavailableError(
            "this SciPy's BLAS has 64-bit integers, and compiled programs pass it 32-bit ones; install "
            "SciPy's own wheel, or set PULLBACK_CPU_COMPILE=never"
        )
    return _address(_PREFIXES[dtype] + name)


@functools.lru_cache(1)
def _integer_bytes() -> int:
    """How much LAPACK writes for each part of its version number. There is room for either size."""
    parts = np.full((3, 2), -1, np.int32)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(_address("ilaver"))(*(part.ctypes.data for part in parts))
    return 4 if parts[0, 1] == -1 else 8


def _address(full: str) -> int:
    capsule = _exports("cython_blas").get(full) or _exports("cython_lapack")[full]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule)))
