"""An engine's cuBLAS and cuSOLVER handles. CuPy's own wrappers refuse to run during a graph capture."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pullback.core.dtypes import Array, DTypeLike, as_dtype, is_complex
from pullback.errors import DTypeError
from pullback.gpu.driver import cupy
from pullback.gpu.libraries import bindings

# By dtype: the prefix of a routine's name, and the cudaDataType.
_TYPES = {"float32": ("s", 0), "float64": ("d", 1), "complex64": ("c", 4), "complex128": ("z", 5)}
_COMPLEX_NAMES = {"org": "ung", "orm": "unm", "syev": "heev", "sygv": "hegv", "sytrd": "hetrd"}
_BLAS_WORKSPACE = 32 << 20  # what NVIDIA recommends for Hopper
LEAST_BLAS_WORKSPACE = 16 << 10  # with which, by its manual, no routine fails

_scalars: dict[tuple[Any, bytes], Array] = {}


def data_type(dtype: DTypeLike) -> int:
    """The `cudaDataType` of a floating-point dtype."""
    return _describe(dtype)[1]


def host_scalar(value: complex, dtype: DTypeLike) -> int:
    """The host address of a constant, such as cuBLAS's alpha or beta. It is never freed."""
    scalar = np.array(value, dtype)
    return _scalars.setdefault((scalar.dtype, scalar.tobytes()), scalar).ctypes.data


def _describe(dtype: DTypeLike) -> tuple[str, int]:
    name = as_dtype(dtype).name
    if name not in _TYPES:
        raise DTypeError(f"the vendor libraries take {', '.join(_TYPES)}; got {name}")
    return _TYPES[name]


class Library:
    """A handle that works on one stream. `api` is the library's module in `nvmath.bindings`."""

    def __init__(self, api: Any, stream: int) -> None:
        self.api = api
        self.handle: int = api.create()
        api.set_stream(self.handle, stream)

    @staticmethod
    def routine_name(name: str, dtype: DTypeLike = None) -> str:
        """What the bindings call a routine's version for `dtype`."""
        return name if dtype is None else _describe(dtype)[0] + name

    def routine(self, name: str, dtype: DTypeLike = None) -> Callable[..., Any]:
        """A routine such as `"gemm"`, for `dtype` if it has a version for each, with the handle applied."""
        return partial(getattr(self.api, self.routine_name(name, dtype)), self.handle)

    def close(self) -> None:
        self.api.destroy(self.handle)


class Blas(Library):
    """cuBLAS, with a workspace of its own so that it allocates nothing inside a graph."""

    def __init__(self, stream: int, workspace_bytes: int = _BLAS_WORKSPACE) -> None:
        api = bindings("cublas", "cublas")
        self._workspace, self.workspace_bytes = cupy().cuda.Memory(workspace_bytes), workspace_bytes
        super().__init__(api, stream)
        api.set_workspace(self.handle, self._workspace.ptr, workspace_bytes)

    def apart(self, workspace: int, call: Callable[..., object], *args: int) -> None:
        """Makes a call with `LEAST_BLAS_WORKSPACE` bytes of its own, so that its work may overlap others'."""
        self.api.set_workspace(self.handle, workspace, LEAST_BLAS_WORKSPACE)
        try:
            call(*args)
        finally:
            self.api.set_workspace(self.handle, self._workspace.ptr, self.workspace_bytes)


class Solver(Library):
    """cuSOLVER's dense routines. `params` is for the 64-bit ones, whose names start with x."""

    def __init__(self, stream: int) -> None:
        super().__init__(bindings("cusolver", "cusolverDn"), stream)
        self.params: int = self.api.create_params()

    @staticmethod
    def routine_name(name: str, dtype: DTypeLike = None) -> str:
        """As LAPACK does, calls the complex `orgqr` `ungqr`, the complex `syevd` `heevd`, and so on."""
        if dtype is not None and is_complex(dtype):
            for real, complex_ in _COMPLEX_NAMES.items():
                if name.startswith(real):
                    name = complex_ + name.removeprefix(real)
        return Library.routine_name(name, dtype)

    def close(self) -> None:
        self.api.destroy_params(self.params)
        super().close()
