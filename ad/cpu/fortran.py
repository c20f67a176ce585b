"""The addresses of SciPy's BLAS and LAPACK routines. They take pointers alone, and 32-bit integers."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from pullback.core.dtypes import DType


@functools.lru_cache(2)
def _exports(name: str) -> Any:
    full = f"scipy.linalg.{name}"
    module = None if "scipy.linalg" in sys.modules else _alone(full)
    return (module or importlib.import_module(full)).__pyx_capi__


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
    """The address of a routine. `name` lacks the letter for the dtype, as in "gemm" or "getrf"."""
    full = {"f": "s", "d": "d", "F": "c", "D": "z"}[dtype.char] + name
    capsule = _exports("cython_blas").get(full) or _exports("cython_lapack")[full]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule)))
