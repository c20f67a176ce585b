"""Failures that depend on values, as an elementwise op: it fuses, batches and never waits for a device."""

from __future__ import annotations

import math

import numpy as np

from pullback.core.devices import following
from pullback.core.dtypes import ALL, Array, DType, bool_, int64, is_complex, is_float
from pullback.core.eager import is_eager
from pullback.core.failure import Failure
from pullback.core.spec import broadcast_shapes
from pullback.core.state import state
from pullback.core.tensor import Tensor
from pullback.ops import core, scalar, views
from pullback.ops.elementwise import elementwise


def poison(dtype: DType) -> complex:
    """What stands in for a value that failed."""
    return complex(math.nan, math.nan) if is_complex(dtype) else math.nan if is_float(dtype) else 0


def _numpy(x: Array, bad: Array, detail: Array, *, failure: Failure) -> Array:
    shape = x.shape if bad.size == detail.size == 1 and x.ndim >= max(bad.ndim, detail.ndim) else None
    if shape is not None and not bad:
        return x
    shape = broadcast_shapes("guard", x.shape, bad.shape, detail.shape)  # NumPy's stops at 32 axes
    x = x if x.shape == shape else np.broadcast_to(x, shape)
    if not (x.size and bad.any()):
        return x
    bad, detail = np.broadcast_to(bad, shape), np.broadcast_to(detail, shape)
    if failure.is_warning or state.on_error != "nan":
        failure.report(int(detail[bad][0]))
    return x if failure.is_warning else np.where(bad, poison(x.dtype), x).astype(x.dtype)


def _parts(z: Tensor, bad: Tensor, detail: Tensor, *, failure: Failure) -> Tensor:
    return scalar.complex(*(guard_op(part, bad, detail, failure=failure) for part in (z.real, z.imag)))


# The compiler turns this op into a node of its own, so the templates are only marks that it fuses.
guard_op = core.add(
    elementwise(
        "guard",
        dtypes=ALL,
        numpy=_numpy,
        cuda="-",
        cpu="-",
        complex=_parts,
        operand_dtypes={1: bool_, 2: int64},
    )
)
guard_op.def_transpose(0)(lambda ct, x, bad, detail, *, failure: guard_op(ct, bad, detail, failure=failure))


def guard(x: Tensor, bad: Tensor, failure: Failure, detail: Tensor | None = None) -> Tensor:
    """`x`, after reporting `failure` if any element of `bad` is true. The two broadcast.

    `detail` is the integer that the message shows; by default, the flat index into `bad`. Where an
    error is deferred or turned off, failed elements are NaN, or 0 if they are not floats. Derivatives
    of the result are guarded too. A guard whose result nothing uses is dropped from a program.
    """
    on_host = is_eager([x, bad]) and x.engine is bad.engine and isinstance(bad.data, np.ndarray)
    if on_host and bad.size == 1 and bad.ndim <= x.ndim and not bad.data.item() and detail is None:
        return x.weakened(False)
    if detail is None:
        with following([x, bad]):
            index = views.reshaped(views.iota(size=bad.size), bad.shape) if bad.size > 1 else None
        detail = views.literal(0, int64) if index is None else index
    return guard_op(x, bad, detail.astype(int64), failure=failure)
