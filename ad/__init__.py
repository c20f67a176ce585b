"""Operator-level automatic differentiation on NumPy (CPU) and CuPy (CUDA)."""

__version__ = "0.1.0"

import builtins as _builtins
import importlib as _importlib
import types as _types
import typing as _typing

# The array namespace comes first: `Tensor`'s methods refer to it while it loads.
from pullback.arrays import *  # isort: skip

from pullback import debug as debug, extend as extend, gpu as gpu, tree as tree
from pullback.core.devices import default_device as default_device, synchronize as synchronize
from pullback.core.discovery import discover as _discover
from pullback.core.dtypes import (
    bool_ as _bool,
    complex64 as complex64,
    complex128 as complex128,
    float32 as float32,
    float64 as float64,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from pullback.core.eager import EAGER as _EAGER
from pullback.core.engine import BackendKind as BackendKind
from pullback.core.failure import on_error as on_error
from pullback.core.program import Program as Program
from pullback.core.registry import capabilities as capabilities
from pullback.core.state import setting as _setting
from pullback.core.tensor import Tensor as Tensor
from pullback.cpu.engine import CpuEngine as CpuEngine
from pullback.cpu.ops import implement_core as _implement_on_cpu
from pullback.debug import debug_nans as debug_nans
from pullback.einsum import einsum as einsum, einsum_path as einsum_path, family as _einsum, ncon as ncon
from pullback.errors import *
from pullback.gpu.ops import implement_core as _implement_on_cuda
from pullback.ops import core as _core
from pullback.transforms.api import *
from pullback.transforms.implicit import *

bool = _bool

# These modules load on first use, as do the functions of `routines`. Each registers its own family.
_ON_FIRST_USE = (
    "fft",
    "integrate",
    "interop",
    "linalg",
    "ndimage",
    "nn",
    "optimize",
    "random",
    "scipy",
    "signal",
    "sparse",
    "special",
    "stats",
)


def _load(name: str) -> _types.ModuleType:
    with _setting("trace", _EAGER), _setting("engine", None):  # the first use may be inside a transform
        return _importlib.import_module(f"pullback.{name}")


def _load_all() -> None:
    for name in (*_ON_FIRST_USE, "routines"):
        _load(name)


def _is_internal(family: str, op: str) -> _builtins.bool:
    """Whether a built-in family has no public function of that name. Other families' ops count as public."""
    homes = {"core": [""], "routines": [""], "einsum": [".einsum"], "sparse": [".sparse", ".sparse.linalg"]}
    modules = homes.get(family) or [f".{family}"] * (family in _ON_FIRST_USE)
    return {op in _importlib.import_module(f"pullback{module}").__all__ for module in modules} == {False}


if _typing.TYPE_CHECKING:  # type checkers read imports, and would take any name from a `__getattr__`
    from pullback import (
        fft as fft,
        integrate as integrate,
        interop as interop,
        linalg as linalg,
        ndimage as ndimage,
        nn as nn,
        optimize as optimize,
        random as random,
        scipy as scipy,
        signal as signal,
        sparse as sparse,
        special as special,
        stats as stats,
    )
    from pullback.routines import *
    from pullback.sparse import segment_sum as segment_sum
else:
    # The public names are those imported above, without the subpackages that only hold code.
    _parts = {"arrays", "compiler", "core", "cpu", "errors", "ops", "transforms"}
    _loaded = {_name for _name in globals() if _name[0] != "_"} - _parts

    def __getattr__(name):
        if name in _ON_FIRST_USE:
            value = _load(name)
        elif name == "segment_sum":
            value = _load("sparse").segment_sum
        elif name == "__all__":
            value = sorted({*_loaded, *_ON_FIRST_USE, "segment_sum", *_load("routines").__all__})
        elif name[0:1] != "_" and name in getattr(_load("routines"), "__all__", ()):
            value = getattr(_load("routines"), name)
        else:
            raise AttributeError(f"module 'pullback' has no attribute {name!r}")
        globals()[name] = value
        return value

    def __dir__():
        return sorted({*__getattr__("__all__"), *globals()})


_cpu = CpuEngine()
extend.registry.add_backend(BackendKind.CPU, lambda index: _cpu)
extend.registry.add_backend(BackendKind.CUDA, extend.lazy("pullback.gpu.engine:open_device"))
_implement_on_cpu(_core)
_implement_on_cuda(_core)
extend.register(_core)
extend.register(_einsum)
extend.registry.load_built_in, extend.registry.is_internal = _load_all, _is_internal
_discover()  # last, since the families that it loads import this module
