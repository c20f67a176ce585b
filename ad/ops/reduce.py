"""Reductions over a sorted tuple of axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes as dt
from pullback.core.engine import BackendKind
from pullback.core.primitive import Rule
from pullback.core.spec import Shape, Spec
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError, ShapeError
from pullback.ops import core, scalar, views
from pullback.ops.assemble import concatenate


class Reduction(views.Generated):
    """`op(x, axes=..., keepdims=...)` combines elements with a NumPy ufunc, in the dtype of `x`."""

    def __init__(self, name: str, dtypes: Sequence[dt.DType], ufunc: np.ufunc) -> None:
        super().__init__(name, dtypes=dtypes)
        self.ufunc = ufunc
        self.def_infer(self._infer)
        self.def_batch(
            lambda _, x, *, axes, keepdims: self(x, axes=tuple(a + 1 for a in axes), keepdims=keepdims)
        )
        core.implement(core.add(self), BackendKind.CPU, self._plan)

    def _infer(self, x: Spec, *, axes: Shape, keepdims: bool) -> Spec:
        if x.dtype not in self.dtypes:
            raise DTypeError(f"{self.name} is defined for {', '.join(map(str, self.dtypes))}; got {x.dtype}")
        if self.ufunc.identity is None and any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(f"{self.name}: axes {axes} of {x} hold no element; reduce over non-empty axes")
        return x.with_shape(kept(x.shape, axes) if keepdims else dropped(x.shape, axes))

    def _plan(self, x: Spec, *, axes: Shape, keepdims: bool) -> Rule:
        reduce: Rule = self.ufunc.reduce
        dtype = x.dtype
        short = math.prod(x.shape[axis] for axis in axes) <= 64
        if self.ufunc is not np.add or dt.real_of(dtype) is not dt.float32 or short:
            return lambda a: reduce(a, axes, dtype, None, keepdims)
        # NumPy sums pairwise only along contiguous memory. Elsewhere single precision drifts.
        trailing, wide = axes[0] == x.ndim - len(axes), np.promote_types(dtype, dt.float64)

        def run(a: Any) -> Any:
            if trailing and a.flags.c_contiguous:
                return reduce(a, axes, dtype, None, keepdims)
            return reduce(a, axes, wide, None, keepdims).astype(dtype)

        return run


def kept(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def dropped(shape: Shape, axes: Shape) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


reduce_sum = Reduction("sum", dt.NUMBER, np.add)
reduce_prod = Reduction("prod", dt.NUMBER, np.multiply)
reduce_max = Reduction("max", dt.ORDERED, np.maximum)
reduce_min = Reduction("min", dt.ORDERED, np.minimum)


def sum_to_shape(x: Tensor, shape: Shape) -> Tensor:
    """The adjoint of broadcasting from `shape`."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return views.reshaped(reduce_sum(x, axes=axes, keepdims=len(shape) == x.ndim) if axes else x, shape)


@reduce_sum.def_transpose(0)
def _sum_transpose(ct: Tensor, x: Spec, *, axes: Shape, keepdims: bool) -> Tensor:
    return views.broadcasted(views.reshaped(ct, kept(x.shape, axes)) if ct.ndim else ct, x.shape)


def _extremum_jvp(
    loses: Rule, t: tuple[Tensor], y: Tensor, x: Tensor, *, axes: Shape, keepdims: bool
) -> Tensor:
    # Where the result is NaN every element counts, so that a NaN cotangent does not become a clean zero.
    winners = ~loses(x, views.reshaped(y, kept(x.shape, axes)))
    count = reduce_sum(winners.astype(x.dtype), axes=axes, keepdims=keepdims)
    shares = scalar.where(winners, t[0], views.literal(0, x.dtype))
    return scalar.zdiv(reduce_sum(shares, axes=axes, keepdims=keepdims), count)


reduce_max.def_jvp(functools.partial(_extremum_jvp, operator.lt))
reduce_min.def_jvp(functools.partial(_extremum_jvp, operator.gt))


def _pairwise_product(x: Tensor, *, axes: Shape, keepdims: bool) -> Tensor:
    """A product as a tree of multiplications. Its derivatives never divide, so they hold at zeros."""
    rest, count = dropped(x.shape, axes), math.prod(x.shape[axis] for axis in axes)
    shape = kept(x.shape, axes) if keepdims else rest
    if not count:
        return views.broadcasted(views.literal(1, x.dtype), shape)
    x = views.reshaped(views.transposed(x, (*axes, *dropped(tuple(range(x.ndim)), axes))), (count, *rest))
    while (count := x.shape[0]) > 1:
        half = count // 2
        product = x[:half] * x[half : 2 * half]
        x = concatenate(product, x[-1:], axis=0) if count % 2 else product
    return views.reshaped(x, shape)


reduce_prod.def_decomposition(_pairwise_product)


@core.decompose(reduce_prod, BackendKind.CUDA)
def _complex_product(x: Tensor, **params: Any) -> Any:
    """Fused kernels reduce real and imaginary parts apart, which a product does not allow."""
    return _pairwise_product(x, **params) if x.dtype.kind == "c" else NotImplemented
