"""Windows that are a whole buffer with its axes in another order. A product reads them where they lie."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pullback.core.eager import plan_for
from pullback.core.engine import Apply, Signature
from pullback.core.program import Program
from pullback.core.spec import Shape, Spec, spec_of
from pullback.core.tensor import Tensor
from pullback.gpu.device import CudaDevice
from pullback.gpu.eager.products import multiplier
from pullback.gpu.eager.windows import Pending, is_dense
from pullback.gpu.pool import Buffer
from pullback.ops import views
from pullback.ops.contract import contract_op

_ALIGNMENT = 16  # bytes, which steps ask of their operands


class Transposition(NamedTuple):
    """`order` has the axes of a window as they lie in memory, and `source` is its spec in that order."""

    source: Spec
    order: Shape


@functools.lru_cache(1024)
def transposition(spec: Spec, strides: Shape) -> Transposition | None:
    order = tuple(sorted(range(spec.ndim), key=lambda axis: -strides[axis]))
    source = spec_of(tuple([spec.shape[axis] for axis in order]), spec.dtype)
    return (
        Transposition(source, order) if is_dense(source, tuple([strides[axis] for axis in order])) else None
    )


def untransposed(x: Tensor) -> tuple[Tensor, Shape] | None:
    """The dense tensor that `x` is a transpose of, and the axes of `x` in its order."""
    if type(x) is not Pending or not (window := x.window):
        return None
    buffer, offset, strides = window
    if strides is None or offset % _ALIGNMENT or not (found := transposition(x.spec, strides)):
        return None
    return Tensor(buffer + offset if offset else buffer, found.source, x.engine), found.order


def transposer(engine: CudaDevice) -> Callable[[Tensor, Shape], Buffer]:
    """What copies a result of `untransposed` into the order of its window, by the kernel that moves tiles."""

    @functools.lru_cache(1024)
    def plan(source: Spec, order: Shape) -> Callable[..., Sequence[Buffer]]:
        params = {"axes": tuple(map(order.index, range(len(order))))}
        program = Program.of_op(views.transpose, [source], views.transpose.infer([source], params), params)
        return engine.plan(program, frozenset())

    return lambda x, order: plan(x.spec, order)(x.data)[0]


def product(engine: CudaDevice, signature: Signature) -> Apply:
    """The plan of a contraction, which gives the labels of a transposed operand to its source."""
    (result,), params = signature.results, signature.params
    run, others = None, dict[tuple[Shape | None, ...], Apply]()

    def apply(a: Tensor, b: Tensor) -> Tensor:
        nonlocal run
        if (type(a) is Pending or type(b) is Pending) and any(found := (untransposed(a), untransposed(b))):
            operands = [made[0] if made else x for x, made in zip((a, b), found)]
            orders = tuple([made and made[1] for made in found])
            if orders not in others:
                *terms, out = params["labels"]
                terms = [
                    tuple([term[axis] for axis in order]) if order else term
                    for term, order in zip(terms, orders)
                ]
                others[orders] = plan_for(contract_op, operands, params | {"labels": (*terms, out)}).apply
            return others[orders](*operands)  # type: ignore[no-any-return]
        run = run or multiplier(engine, signature)
        return Tensor(run(a.data, b.data), result, engine)

    return apply
