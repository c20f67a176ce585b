"""Transposes and conjugates that are not computed yet. A product reads their source where it lies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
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
from pullback.ops import scalar, views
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


class Conjugated(Tensor):
    """The conjugate of `source`. Reading `data` has `compute` make it."""

    __slots__ = ("compute", "dense", "source")
    dense: Buffer

    def __init__(self, source: Tensor, compute: Callable[[Tensor], Buffer]) -> None:
        self.source: Tensor | None = source
        self.spec, self.engine, self.compute = source.spec, source.engine, compute

    @property
    def data(self) -> Buffer:
        if (source := self.source) is not None:
            self.dense = self.compute(source)
            self.source = None
        return self.dense


def _unconjugated(x: Tensor) -> Tensor | None:
    return x.source if type(x) is Conjugated else None


def conjugation(engine: CudaDevice) -> Apply:
    """The plan of `conj` for large tensors."""

    @functools.lru_cache(1024)
    def plan(spec: Spec) -> Callable[..., Sequence[Buffer]]:
        return engine.plan(Program.of_op(scalar.conj, [spec], [spec], {}), frozenset())

    def compute(x: Tensor) -> Buffer:
        return plan(x.spec)(x.data)[0]

    return lambda x: Conjugated(x, compute) if (source := _unconjugated(x)) is None else source


def under_conjugation(transpose: Apply) -> Apply:
    """The plan of a transpose, made to leave a conjugate for later."""

    def apply(x: Tensor) -> Tensor:
        if type(x) is Conjugated and (source := x.source) is not None:
            return Conjugated(transpose(source), x.compute)
        return transpose(x)  # type: ignore[no-any-return]

    return apply


def product(engine: CudaDevice, signature: Signature) -> Apply:
    """The plan of a contraction. The source of a transpose or a conjugate gets a plan of its own."""
    (result,), params = signature.results, signature.params
    run, others = None, dict[Hashable, Apply]()

    def from_sources(*operands: Tensor) -> Tensor | None:
        sources, terms, conj = list(operands), list(params["labels"]), list(params["conj"])
        for i in range(2):
            if (source := _unconjugated(sources[i])) is not None:
                sources[i], conj[i] = source, not conj[i]
            if made := untransposed(sources[i]):
                sources[i], terms[i] = made[0], tuple([terms[i][axis] for axis in made[1]])
        if sources[0] is operands[0] and sources[1] is operands[1]:
            return None
        if (key := (*terms, *conj)) not in others:
            others[key] = plan_for(contract_op, sources, {"labels": tuple(terms), "conj": tuple(conj)}).apply
        return others[key](*sources)  # type: ignore[no-any-return]

    def apply(a: Tensor, b: Tensor) -> Tensor:
        nonlocal run
        if not (type(a) is type(b) is Tensor) and (found := from_sources(a, b)) is not None:
            return found
        run = run or multiplier(engine, signature)
        return Tensor(run(a.data, b.data), result, engine)

    return apply
