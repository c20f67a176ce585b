"""What a family of ops is made from. The built-in families use nothing else."""

import importlib
from typing import TYPE_CHECKING

from pullback.arrays.axes import Axes, as_axes, as_axis, as_shape, as_size
from pullback.arrays.fusing import fusing
from pullback.arrays.parts import magnitude
from pullback.arrays.promotion import ArrayLike, beside, inexact, operand, promote, real_float
from pullback.arrays.tangents import divide_tangent, multiply_tangent
from pullback.core.devices import Device, following
from pullback.core.dtypes import (
    ALL,
    COMPLEX,
    FLOAT,
    INEXACT,
    INTEGER,
    NUMBER,
    REAL,
    DType,
    Traits,
    complex_of,
    is_bool,
    is_complex,
    is_differentiable,
    is_float,
    is_inexact,
    is_integer,
    is_signed,
    is_unsigned,
    real_of,
    traits,
)
from pullback.core.eager import is_eager
from pullback.core.engine import BackendKind
from pullback.core.failure import Failure
from pullback.core.primitive import MultiPrimitive, Primitive, Unbatched
from pullback.core.program import Equation, Literal
from pullback.core.progress import Progress
from pullback.core.registry import Family, lazy, register, registry
from pullback.core.spec import Spec, broadcast_shapes
from pullback.core.staging import is_staging
from pullback.ops import named as ops
from pullback.ops.contract import contract
from pullback.ops.elementwise import add_tangents, elementwise
from pullback.ops.guard import guard
from pullback.ops.higher_order import HigherOrderPrimitive, stage_function
from pullback.ops.roots import kinked
from pullback.ops.scalar import bitcast, logistic
from pullback.ops.views import batch_all
from pullback.transforms.cluster import Cluster
from pullback.transforms.implicit.krylov import gmres_cycle
from pullback.transforms.implicit.outcomes import guard_iteration
from pullback.transforms.implicit.vectors import ravel_real
from pullback.transforms.masks import merge, partition
from pullback.transforms.programs import batch_program, jvp_program, transpose_program, vjp_program
from pullback.transforms.reverse import vjp_flat
from pullback.transforms.slices import sum_slices
from pullback.transforms.slicing import Slicing
from pullback.transforms.wrappers import transformed

if TYPE_CHECKING:
    from pullback.cpu import native

__all__ = [
    "ALL",
    "COMPLEX",
    "FLOAT",
    "INEXACT",
    "INTEGER",
    "NUMBER",
    "REAL",
    "ArrayLike",
    "Axes",
    "BackendKind",
    "Cluster",
    "DType",
    "Device",
    "Failure",
    "Family",
    "HigherOrderPrimitive",
    "MultiPrimitive",
    "Primitive",
    "Progress",
    "Slicing",
    "Spec",
    "Traits",
    "Unbatched",
    "add_tangents",
    "as_axes",
    "as_axis",
    "as_shape",
    "as_size",
    "batch_all",
    "batch_program",
    "beside",
    "bitcast",
    "broadcast_shapes",
    "complex_of",
    "contract",
    "divide_tangent",
    "elementwise",
    "following",
    "fusing",
    "Equation",
    "Literal",
    "ops",
    "transformed",
    "vjp_flat",
    "gmres_cycle",
    "guard",
    "guard_iteration",
    "inexact",
    "is_bool",
    "is_complex",
    "is_differentiable",
    "is_eager",
    "is_float",
    "is_inexact",
    "is_integer",
    "is_signed",
    "is_staging",
    "is_unsigned",
    "jvp_program",
    "kinked",
    "lazy",
    "logistic",
    "magnitude",
    "merge",
    "multiply_tangent",
    "native",
    "operand",
    "partition",
    "promote",
    "ravel_real",
    "real_float",
    "real_of",
    "register",
    "registry",
    "stage_function",
    "sum_slices",
    "traits",
    "transpose_program",
    "vjp_program",
]


def __getattr__(name: str) -> object:
    if name != "native":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("pullback.cpu.native")  # most programs never load the code generator
