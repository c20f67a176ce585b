"""Reading and writing at computed positions along one axis.

`index` is int64, has the rank of `x`, and broadcasts against it on every axis but `axis`. Indices are
clamped into range; the public functions guard them. `unique` promises that no element is named twice.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes as dt
from pullback.core.primitive import Primitive
from pullback.core.spec import Shape, Spec, broadcast_shapes, dense_strides
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError, ShapeError
from pullback.ops import core, scalar, views
from pullback.ops.assemble import concatenate, coordinate, flat_position, resized, span
from pullback.ops.cumulative import widened
from pullback.ops.order import argsort

gather = core.add(Primitive("gather"))  # (x, index, axis, unique)


def selected(name: str, x: Shape, index: Shape, axis: int) -> Shape:
    """The shape of the elements that `index` names."""
    if len(index) != len(x):
        raise ShapeError(f"{name}: the index needs as many axes as the tensor; got shapes {index} and {x}")
    return broadcast_shapes(name, resized(x, axis, 1), index)


def _batch_axes(batched: Sequence[bool], operands: Sequence[Tensor]) -> list[Tensor]:
    return [x if b else views.reshape(x, shape=(1, *x.shape)) for x, b in zip(operands, batched)]


@gather.def_infer
def _gather_infer(x: Spec, index: Spec, *, axis: int, unique: bool) -> Spec:
    result = x.with_shape(selected("gather", x.shape, index.shape, axis))
    if result.size and not x.size:
        raise ShapeError(f"gather: axis {axis} of {x} has no element to take")
    return result


@gather.def_transpose(0)
def _gather_transpose(ct: Tensor, x: Spec, index: Tensor, **params: Any) -> Tensor:
    return scatter_add(index, views.zeros(x), ct, **params)


@gather.def_batch
def _gather_batch(batched: Sequence[bool], *operands: Tensor, axis: int, unique: bool) -> Tensor:
    return gather(*_batch_axes(batched, operands), axis=axis + 1, unique=unique and batched[0])


def _positions(shape: Shape, index: Tensor, axis: int) -> Tensor:
    """The flat position of each element that `index` names."""
    strides = dense_strides(shape)
    first, last = (views.literal(bound, dt.int64) for bound in (0, shape[axis] - 1))
    along = scalar.minimum(scalar.maximum(index, first), last) * strides[axis]
    return along + flat_position(resized(shape, axis, 1), strides)


def gather_by_lookup(x: Tensor, index: Tensor, *, axis: int, unique: bool) -> Tensor:
    """`gather` as index arithmetic, which fuses."""
    return views.lookup(x, _positions(x.shape, index, axis))


class Scatter(Primitive):
    """`op(index, x, updates, axis=..., unique=...)` is `x` with `updates` merged in where `gather` reads.

    Updates are merged with `ufunc`. Without one they replace, and the last along `axis` wins.
    """

    def __init__(self, name: str, dtypes: Sequence[dt.DType], ufunc: np.ufunc | None) -> None:
        super().__init__(name, dtypes=dtypes)
        self.ufunc = ufunc
        self.def_infer(self._infer)
        self.def_batch(self._batch)
        core.add(self)

    def _infer(self, index: Spec, x: Spec, updates: Spec, *, axis: int, unique: bool) -> Spec:
        if x.dtype not in self.dtypes:
            raise DTypeError(f"{self.name} is defined for {', '.join(map(str, self.dtypes))}; got {x.dtype}")
        if updates is not (wanted := _gather_infer(x, index, axis=axis, unique=unique)):
            raise ShapeError(f"{self.name}: index {index} into {x} needs updates {wanted}; got {updates}")
        return x

    def _batch(self, batched: Sequence[bool], *operands: Tensor, axis: int, unique: bool) -> Tensor:
        index, (_, x, updates) = _batch_axes(batched, operands)[0], views.batch_all(batched, operands)
        return self(index, x, updates, axis=axis + 1, unique=unique)


scatter_set = Scatter("scatter_set", dt.ALL, None)
scatter_add = Scatter("scatter_add", dt.ALL, np.add)
scatter_multiply = Scatter("scatter_multiply", dt.ALL, np.multiply)
scatter_min = Scatter("scatter_min", dt.ORDERED, np.minimum)
scatter_max = Scatter("scatter_max", dt.ORDERED, np.maximum)

scatter_add.def_transpose(range(1, 3))(
    lambda ct, index, x, updates, **params: (None, ct, gather(ct, index, **params))
)

SHORT_SUM = 128  # terms whose running sum keeps single precision


def widened_scatter(
    op: Scatter, dtype: dt.DType, index: Tensor, x: Tensor, updates: Tensor, axis: int
) -> Tensor:
    """`op`, merging in `dtype`."""
    return op(index, x.astype(dtype), updates.astype(dtype), axis=axis, unique=False).astype(x.dtype)


def flat_scatter(op: Scatter, index: Tensor, x: Tensor, updates: Tensor, axis: int) -> Tensor:
    """`op` on vectors, with a position for each update."""
    positions = views.broadcasted(_positions(x.shape, index, axis), updates.shape)
    vectors = (views.reshaped(v, (v.size,)) for v in (positions, x, updates))
    return views.reshaped(op(*vectors, axis=0, unique=False), x.shape)


def is_sparse(x: Spec, updates: Spec) -> bool:
    """Whether three passes over the updates cost less than converting all of `x`, and back."""
    return x.size > 4 * updates.size


def may_drift(op: Scatter, x: Spec, updates: Spec, axis: int, unique: bool) -> bool:
    """Whether so many terms may meet that they need double precision."""
    terms = math.prod(size for a, size in enumerate(updates.shape) if a == axis or x.shape[a] == 1)
    return op is scatter_add and not unique and widened(x.dtype) is not x.dtype and terms > SHORT_SUM


def last_writers(index: Tensor, size: int, axis: int) -> Tensor:
    """For each of `size` places along `axis`, the last position in `index` that names it, or -1."""
    dtype = dt.int32 if index.shape[axis] < 2**31 else dt.int64
    nobody = views.broadcast(views.literal(-1, dtype), shape=resized(index.shape, axis, size))
    writers = views.broadcasted(coordinate(index.shape, axis).astype(dtype), index.shape)
    return scatter_max(index, nobody, writers, axis=axis, unique=False)


@scatter_set.def_transpose(range(1, 3))
def _set_transpose(
    ct: Tensor, index: Tensor, x: object, updates: object, *, axis: int, unique: bool
) -> Sequence[Tensor | None]:
    taken = gather(ct, index, axis=axis, unique=unique)
    if not unique:
        winners = gather(last_writers(index, ct.shape[axis], axis), index, axis=axis, unique=False)
        taken = scalar.where(winners == coordinate(index.shape, axis), taken, views.literal(0, ct.dtype))
    return None, scatter_set(index, ct, views.zeros(taken.spec), axis=axis, unique=unique), taken


def _extremum_jvp(t: Any, y: Tensor, index: Tensor, x: Tensor, updates: Tensor, **params: Any) -> Tensor:
    winners, zero = (x == y, updates == gather(y, index, **params)), views.literal(0, y.dtype)
    shares = (
        views.zeros(won.spec.with_dtype(y.dtype)) if tangent is None else scalar.where(won, tangent, zero)
        for won, tangent in zip(winners, t[1:])
    )
    count = scatter_add(index, *(won.astype(y.dtype) for won in winners), **params)
    return scalar.zdiv(scatter_add(index, *shares, **params), count)


scatter_min.def_jvp(_extremum_jvp)
scatter_max.def_jvp(_extremum_jvp)


@scatter_multiply.def_decomposition
def _segmented_product(index: Tensor, x: Tensor, updates: Tensor, *, axis: int, unique: bool) -> Tensor:
    """Sorts equal indices together and multiplies each run by doubling. Its derivatives hold at zeros."""
    count, reach = 0 if unique else index.shape[axis], 1
    if count > 1:
        order = argsort(index, axis=axis)
        index, updates = (gather(v, order, axis=axis, unique=True) for v in (index, updates))
    while reach < count:
        same = span(index, axis, reach, count) == span(index, axis, 0, count - reach)
        earlier = scalar.where(same, span(updates, axis, 0, count - reach), views.literal(1, x.dtype))
        later = span(updates, axis, reach, count) * earlier
        updates, reach = concatenate(span(updates, axis, 0, reach), later, axis=axis), 2 * reach
    ones = views.broadcast(views.literal(1, x.dtype), shape=x.shape)
    return x * scatter_set(index, ones, updates, axis=axis, unique=unique)
