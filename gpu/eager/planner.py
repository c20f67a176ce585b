"""An engine's plans for the eager ops that have a kernel for any size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from pullback.core import dtypes as dt
from pullback.core.eager import is_eager
from pullback.core.engine import Apply, Resize, Signature
from pullback.core.primitive import AnyOp
from pullback.core.spec import Shape, Spec, dense_strides, spec_of
from pullback.core.tensor import Tensor
from pullback.gpu.device import CudaDevice
from pullback.gpu.eager.generic import Flattened
from pullback.gpu.eager.kernels import (
    CAPACITIES,
    capacity_for,
    move_launch,
)
from pullback.gpu.eager.masks import Masks
from pullback.gpu.eager.reductions import FUNCTORS, along_axes
from pullback.gpu.eager.transposes import conjugation, product, transposer, under_conjugation, untransposed
from pullback.gpu.eager.windows import (
    RANK,
    Pending,
    address,
    basic_index,
    can_copy,
    is_dense,
    merged,
    window_of,
)
from pullback.gpu.pool import Buffer
from pullback.ops import scalar, views
from pullback.ops.contract import contract_op
from pullback.ops.elementwise import Elementwise
from pullback.ops.gather import gather
from pullback.ops.guard import guard_op
from pullback.ops.sort import true_positions

_MAX_TRANSPOSED = 1 << 14  # elements; above it, a kernel that moves tiles gains more than it costs


class EagerPlanner:
    def __init__(self, engine: CudaDevice) -> None:
        self._engine, self._masks = engine, Masks(engine)
        self._movers: dict[tuple[str, int, int], Callable[..., None]] = {}
        self._copier, self._moved = engine.guarded(self._copy), engine.guarded(self._move_tensors)
        self._transposed, conjugate = transposer(engine), conjugation(engine)
        self._planners: dict[AnyOp, Callable[[Signature], Apply | None]] = {
            views.reshape: self._reshape,
            views.transpose: self._transpose,
            views.slice_: self._slice,
            contract_op: lambda signature: product(engine, signature),
            scalar.conj: lambda _: conjugate,  # a small one has a kernel for any size
            gather: self._gather,
            true_positions: self._positions,
        }

    def plan(self, signature: Signature) -> Apply | None:
        planner = self._planners.get(signature.op)
        if planner is None or len(signature.scalars) == len(signature.operands):
            return None
        return None if 0 in [x.size for x in signature.operands + signature.results] else planner(signature)

    def select(self, x: Tensor, index: Any) -> Tensor | None:
        if isinstance(index, Tensor):
            return self._masked(x, index) if index.spec.dtype is dt.bool_ else None
        try:
            return basic_index(x, index, self._copier)
        except (IndexError, TypeError, ValueError):  # the ops put these into words
            return None

    # Windows

    def reshape(self, x: Tensor, spec: Spec) -> Tensor:
        if type(x) is Pending and (window := x.window) and window[-1] is None:
            return Pending(window, spec, x, self._copier)
        return Tensor(x.data, spec, self._engine)

    def _reshape(self, signature: Signature) -> Apply:
        (spec,), reshape = signature.results, self.reshape
        return lambda x: reshape(x, spec)

    def _transpose(self, signature: Signature) -> Apply | None:
        dense = dense_strides(signature.operands[0].shape)
        strides = tuple([dense[axis] for axis in signature.params["axes"]])
        if is_dense(signature.results[0], strides):
            return self._reshape(signature)
        window = self._window(signature, 0, strides)
        return window and under_conjugation(window)

    def _slice(self, signature: Signature) -> Apply | None:
        (x,), params = signature.operands, signature.params
        dense = dense_strides(x.shape)
        start = sum([start * stride for start, stride in zip(params["starts"], dense)])
        strides = tuple([step * stride for step, stride in zip(params["steps"], dense)])
        return self._window(signature, start * x.dtype.itemsize, strides)

    def _window(self, signature: Signature, start: int, strides: tuple[int, ...]) -> Apply | None:
        (spec,), copier = signature.results, self._copier
        layout = None if is_dense(spec, strides) else strides
        if layout and not can_copy(spec, strides) and signature.op is not views.transpose:
            return None
        needs_alignment = signature.op is views.transpose and _is_tiled(spec, strides)

        def apply(x: Tensor) -> Tensor:
            buffer, offset, given = window_of(x)
            if given is not None or (offset and needs_alignment):
                buffer, offset = x.data, 0
            return Pending((buffer, offset + start, layout), spec, x, copier)

        return apply

    def _copy(self, x: Pending) -> None:
        if not x.window:  # another thread came first
            return
        (buffer, offset, strides), spec = x.window, x.spec
        if strides and _is_tiled(spec, strides) and (source := untransposed(x)):
            x.dense = self._transposed(*source)
        elif spec.size > CAPACITIES[-1]:
            x.dense = self._engine.pool.allocate(spec.nbytes)
            self._engine.copy(x.dense.ptr, buffer.ptr + offset, spec.nbytes)
        else:
            layout = _window_layout(spec.shape, strides) if strides else _window_layout((spec.size,), (1,))
            x.dense = self._move("copy_window", spec, spec.size, [buffer.ptr + offset], layout)
        x.window = None

    # Indices and masks

    def _move(
        self, name: str, result: Spec, size: int, sources: Sequence[int], more: Sequence[int]
    ) -> Buffer:
        """Launches a kernel of `moves.cu`, which takes the sources, the result, the size and then more."""
        key = name, result.dtype.itemsize, capacity_for(size)
        launch = self._movers.get(key) or self._movers.setdefault(key, self._engine.bind(move_launch(*key)))
        buffer = self._engine.pool.allocate(result.nbytes)
        launch(*sources, buffer.ptr, size, *more)
        return buffer

    def _move_tensors(
        self, name: str, result: Spec, size: int, sources: Sequence[Tensor], *more: int
    ) -> Tensor:
        return Tensor(
            self._move(name, result, size, [address(x) for x in sources], more), result, self._engine
        )

    def _gather(self, signature: Signature) -> Apply | None:
        (x, index), (spec,), axis = signature.operands, signature.results, signature.params["axis"]
        if index.size != index.shape[axis] or spec.size > CAPACITIES[-1]:
            return None
        sizes = index.size, x.shape[axis], math.prod(x.shape[axis + 1 :])
        return lambda *operands: self._moved("take", spec, spec.size, operands, *sizes)

    def _positions(self, signature: Signature) -> Apply | None:
        (spec,) = signature.results
        return lambda mask: self._masks.positions(mask, spec.size)

    def _masked(self, x: Tensor, mask: Tensor) -> Tensor | None:
        fits_leading_axes = mask.ndim and mask.shape == x.shape[: mask.ndim] and x.size
        if not (fits_leading_axes and mask.engine is self._engine and is_eager([mask])):
            return None
        rest, width = x.shape[mask.ndim :], x.size // mask.size
        if width == 1:
            taken = self._masks.elements(x, mask)
        else:
            rows = self._masks.positions(mask)
            table, index = views.reshaped(x, (mask.size, width)), views.reshaped(rows, (rows.size, 1))
            taken = gather(table, index, axis=0, unique=True)
        return views.reshaped(taken, (len(taken), *rest))

    # Ops for any size

    def any_size(self, signature: Signature) -> Resize | None:
        op = signature.op
        if op in FUNCTORS and len(signature.params["axes"]) < signature.operands[0].ndim:
            return along_axes(self._engine, signature)
        if op in FUNCTORS or (isinstance(op, Elementwise) and op is not guard_op):
            return Flattened(self._engine, signature, self._stretched).resize
        return None

    def _stretched(self, x: Spec, shape: Shape) -> Callable[[Tensor], Tensor] | None:
        """What copies a tensor of spec `x`, broadcast to `shape`."""
        spec, spare = spec_of(shape, x.dtype), len(shape) - x.ndim
        strides = [0] * spare + [step * (size > 1) for size, step in zip(x.shape, dense_strides(x.shape))]
        if not (layout := _window_layout(shape, strides)):
            return None
        return lambda x: self._moved("copy_window", spec, spec.size, [x], *layout)


def _window_layout(shape: Shape, strides: Sequence[int]) -> Sequence[int]:
    """The arguments of `copy_window`, or none if it has too few axes."""
    sizes, steps = merged(shape, strides)
    spare = RANK - len(sizes)
    return [] if spare < 0 else [*([1] * spare + sizes)[1:], *[0] * spare, *steps]


def _is_tiled(spec: Spec, strides: tuple[int, ...]) -> bool:
    """Whether a transpose is left to the kernel that moves tiles."""
    return spec.size > _MAX_TRANSPOSED or not can_copy(spec, strides)
