"""`vmap`: each tensor carries a batch of examples along a hidden first axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import pullback.arrays as xp
import pullback.tree as tree
from pullback.core.devices import following
from pullback.core.failure import user_line
from pullback.core.primitive import AnyOp, Params, Unbatched
from pullback.core.pytrees import PyTree
from pullback.core.tensor import Tensor, Trace, Tracer
from pullback.errors import ArgumentError, ShapeError, TracerError
from pullback.ops import views
from pullback.ops.control import scan_op
from pullback.ops.higher_order import (
    stage_function,
)
from pullback.transforms import boundary
from pullback.transforms.masks import merge, partition
from pullback.transforms.wrappers import transformed

R = TypeVar("R")


class Batched(Tracer):
    __slots__ = ("value",)

    def __init__(self, trace: Trace, value: Tensor) -> None:
        self._trace, self.engine, self.weak = trace, value.engine, False
        self.spec, self.value = value.spec.with_shape(value.shape[1:]), value

    @property
    def derivative_order(self) -> int:
        return self.value.derivative_order

    def concrete(self, use: str) -> Tensor:
        raise TracerError(
            f"{user_line()}: {use} needs one value, but under vmap this {self.spec} has one per example. "
            "Use pb.where, pb.cond or pb.while_loop for branches, masks and loops"
        )


class BatchTrace(boundary.Transform):
    def owns(self, x: Tensor) -> bool:
        return x._trace is self

    def value(self, x: Tensor) -> Tensor:
        return x.value if isinstance(x, Batched) and x._trace is self else x

    def process(self, op: AnyOp, operands: Sequence[Tensor], params: Params) -> Any:
        self.check_open()
        batched, values = tuple(map(self.owns, operands)), [self.value(x) for x in operands]
        if op.batch_rule is None and op.core_ranks is None:
            if op.can_infer and not op.decomposition:
                return op.pack([Batched(self, y) for y in one_by_one(op, batched, values, params)])
            return op.require(op.decomposition, "batching")(*operands, **params)
        if op.can_infer and not op.compiled:
            op.infer([x.spec for x in operands], params)  # so that errors speak of one example
        if op.batch_rule:
            result = op.batch_rule(batched, *values, **params)
        else:
            result = op(*views.batch_all(batched, values), **params)
        return op.pack([y.value if isinstance(y, Unbatched) else Batched(self, y) for y in op.unpack(result)])


def one_by_one(
    op: AnyOp, batched: Sequence[bool], values: Sequence[Tensor], params: Params
) -> Sequence[Tensor]:
    """The results of an op for a batch, from a loop over the examples."""
    stacks, shared = partition(values, batched)
    body, captured = stage_function(
        lambda *rows: op.unpack(op(*merge(rows, batched, shared), **params)),
        [x.spec.with_shape(x.shape[1:]) for x in stacks],
    )
    if not (size := stacks[0].shape[0]):
        return [views.zeros(y.with_shape((0, *y.shape))) for y in body.output_specs]
    return scan_op(*captured, *stacks, body=body, consts=len(captured), carries=0, length=size, reverse=False)


def vmap_flat(
    f: Callable[..., Sequence[Tensor]], values: Sequence[Tensor], batched: Sequence[bool]
) -> tuple[list[Tensor], list[bool]]:
    """Map `f` over the first axis of the `batched` values. Returns the results, and which have that axis."""
    with BatchTrace() as trace:
        results = f(*(Batched(trace, x) if b else x for x, b in zip(values, batched, strict=True)))
    return [trace.value(y) for y in results], [trace.owns(y) for y in results]


def _axis_per_leaf(name: str, axes: PyTree, values: PyTree) -> list[int | None]:
    """`axes`, a prefix of the pytree `values` with ints and Nones as leaves, repeated for its leaves."""
    prefix, structure = tree.flatten(axes, is_leaf=lambda axis: axis is None)
    parts = tree.flatten_like(f"vmap: the values that {name} describes", structure, values)
    if any(axis is not None and type(axis) is not int for axis in prefix):
        raise ArgumentError(f"vmap: {name} must hold ints and None; got {axes}")
    return [axis for axis, part in zip(prefix, parts) for _ in tree.leaves(part)]


def vmap(
    fun: Callable[..., R], in_axes: PyTree = 0, out_axes: PyTree = 0, *, axis_size: int | None = None
) -> Callable[..., R]:
    """`fun`, mapped over an axis of its arguments.

    `in_axes` and `out_axes` give the axis, or None for none, for all leaves or as a prefix of the
    arguments' and results' pytrees. Keyword arguments are mapped over their first axis.
    """

    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, inputs = tree.flatten((args, kwargs))
        given = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes = _axis_per_leaf("in_axes", given, args) + [0] * len(tree.leaves(kwargs))
        with following(leaves), BatchTrace() as trace:
            moved = {
                i: xp.moveaxis(boundary.as_tensor("vmap", leaves[i]), axis, 0)
                for i, axis in enumerate(axes)
                if axis is not None
            }
            sizes = {x.shape[0] for x in moved.values()} | ({axis_size} if axis_size is not None else set())
            if len(sizes) != 1:
                raise ShapeError(
                    f"vmap: the mapped axes must have one size; got {sorted(sizes) or 'none'}. Check in_axes"
                )
            (size,) = sizes
            args, kwargs = inputs.unflatten(
                Batched(trace, moved[i]) if i in moved else x for i, x in enumerate(leaves)
            )
            result = fun(*args, **kwargs)
            ys, outputs = boundary.flatten("vmap", result)

            def stacked(y: Tensor, axis: int | None) -> Tensor:
                if axis is None and trace.owns(y):
                    raise ArgumentError("vmap: out_axes is None for a result that differs between examples")
                if axis is None:
                    return y
                return xp.moveaxis(
                    trace.value(y) if trace.owns(y) else views.broadcast(y, shape=(size, *y.shape)), 0, axis
                )

            return boundary.unflatten(
                outputs, list(map(stacked, ys, _axis_per_leaf("out_axes", out_axes, result)))
            )

    return transformed(mapped, vmap, fun, in_axes=in_axes, out_axes=out_axes, axis_size=axis_size)
