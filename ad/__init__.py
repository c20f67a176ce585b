"""Operator-level automatic differentiation on NumPy (CPU) and CuPy (CUDA)."""

__version__ = "0.1.0"

import types as _types

# The array namespace comes first: `Tensor`'s methods refer to it while it loads.
from pullback import arrays as _arrays  # isort: skip
from pullback import errors as _errors
from pullback import extend, gpu, interop, nn, optimize, special, tree
from pullback.arrays import *
from pullback.core.devices import default_device, synchronize
from pullback.core.discovery import discover as _discover
from pullback.core.dtypes import bool_ as bool
from pullback.core.dtypes import (
    complex64,
    complex128,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from pullback.core.engine import BackendKind
from pullback.core.failure import on_error
from pullback.core.program import Program
from pullback.core.registry import capabilities
from pullback.core.tensor import Tensor
from pullback.cpu.engine import CpuEngine
from pullback.debug import debug_nans
from pullback.einsum import einsum
from pullback.einsum import family as _einsum
from pullback.errors import *
from pullback.gpu.ops import implement_core as _implement_core
from pullback.nn.family import family as _nn
from pullback.ops import core as _core
from pullback.special.family import family as _special
from pullback.transforms.batching import vmap
from pullback.transforms.branching import cond, fori_loop, while_loop
from pullback.transforms.checkpoint import checkpoint
from pullback.transforms.custom import custom_jvp, custom_vjp
from pullback.transforms.fixed_point import fixed_point
from pullback.transforms.forward import jvp
from pullback.transforms.jacobians import hessian, hvp, jacfwd, jacrev
from pullback.transforms.jit import jit, make_program, prepare
from pullback.transforms.linearize import linearize
from pullback.transforms.reverse import grad, no_grad, value_and_grad, vjp
from pullback.transforms.scan import scan

from pullback import fft, linalg  # isort: skip  # written with the names above

__all__ = [
    "BackendKind",
    "CpuEngine",
    "Program",
    "Tensor",
    "bool",
    "capabilities",
    "checkpoint",
    "complex64",
    "complex128",
    "cond",
    "custom_jvp",
    "custom_vjp",
    "debug_nans",
    "default_device",
    "einsum",
    "extend",
    "fixed_point",
    "fft",
    "float32",
    "float64",
    "fori_loop",
    "gpu",
    "grad",
    "hessian",
    "hvp",
    "int8",
    "int16",
    "int32",
    "int64",
    "interop",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "linearize",
    "linalg",
    "make_program",
    "nn",
    "no_grad",
    "on_error",
    "optimize",
    "prepare",
    "scan",
    "special",
    "synchronize",
    "tree",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
__all__ += _arrays.__all__
__all__ += _errors.__all__

scipy = _types.SimpleNamespace(linalg=linalg, special=special)  # where autoray looks for SciPy's names

_cpu = CpuEngine()
extend.registry.add_backend(BackendKind.CPU, lambda index: _cpu)
extend.registry.add_backend(BackendKind.CUDA, extend.lazy("pullback.gpu.engine:open_device"))
_implement_core(_core)
for _family in (_core, _nn, _special, _einsum, linalg.family, fft.family):
    extend.register(_family)
_discover()  # last, since the families that it loads import this module
