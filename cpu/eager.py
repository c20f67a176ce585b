"""Eager ops on the CPU. An op with a NumPy implementation needs no compiler pass, so a new shape is cheap."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from numpy import asarray

from pullback.core.dtypes import bool_, int64
from pullback.core.eager import returning_tensors
from pullback.core.engine import Apply, BackendKind, Engine, Resize, Signature
from pullback.core.primitive import AnyOp, Rule
from pullback.core.registry import registry
from pullback.core.spec import Shape, Spec, broadcast_shapes, picker, spec_of
from pullback.core.tensor import Tensor
from pullback.cpu import strided
from pullback.cpu.blas import sizes_of
from pullback.cpu.hot import LARGE, compiled_when_hot
from pullback.cpu.interpreter import QUIET, checked, out_of_memory
from pullback.cpu.strided import MANY
from pullback.ops import core, views
from pullback.ops.contract import contract_op
from pullback.ops.elementwise import Elementwise
from pullback.ops.reduce import Reduction

_VIEWS = (views.reshape, views.transpose)  # they neither compute nor, as a rule, allocate
_BASIC = frozenset([int, slice, type(None), type(...)])


@functools.lru_cache(1024)
def _is_core(op: AnyOp) -> bool:
    return op in core.ops


def eager_plan(engine: Engine, signature: Signature) -> Apply | None:
    op, operands, results, params, _ = signature
    if op.compiled:
        return None
    cell = registry.cell(op, BackendKind.CPU)
    if cell.decomposition or not cell.plan or 0 in [spec.size for spec in operands + results]:
        return None
    if op.multiple or not _is_core(op):  # a family's results are checked against its inference rule
        return returning_tensors(checked(op, cell.plan(*operands, **params), results), op, results, engine)
    applying = _view if op in _VIEWS else _BY_ARITY.get(len(operands), _general)
    apply = applying(cell.plan(*operands, **params), op, results[0], engine)
    return (
        apply
        if max([x.size for x in operands + results]) < LARGE
        else compiled_when_hot(apply, engine, op, operands, results[0], params)
    )


def any_size(engine: Engine, signature: Signature) -> Resize | None:
    op, operands, (result,), params, _ = signature
    cell = registry.cell(op, BackendKind.CPU)
    if not (_is_core(op) and (plan := cell.plan)) or cell.decomposition:
        return None
    applying = _view if op in _VIEWS else _BY_ARITY.get(len(operands), _general)
    sizeless = isinstance(op, Elementwise | Reduction) or op is views.transpose
    run, shape_of = plan(*operands, **params) if sizeless else None, _shape_rule(signature)

    def resize(specs: Sequence[Spec]) -> Apply | None:
        spec = spec_of(shape_of(specs), result.dtype)
        if not (spec.size and specs[0].size):
            return None
        apply = applying(run or plan(*specs, **params), op, spec, engine)
        small = spec.size < LARGE and specs[0].size < LARGE
        return apply if small else compiled_when_hot(apply, engine, op, specs, spec, params)

    if run and not result.ndim:
        whole = applying(run, op, result, engine)
        return lambda specs: whole if 0 < specs[0].size < LARGE else resize(specs)
    return resize


def _shape_rule(signature: Signature) -> Callable[[Sequence[Spec]], Shape]:
    """The result's shape, without the op's checks of what no size changes."""
    op, params = signature.op, signature.params

    def inferred(specs: Sequence[Spec]) -> Shape:
        return op.infer(specs, params)[0].shape

    if isinstance(op, Elementwise):
        return lambda specs: broadcast_shapes(op.name, *[x.shape for x in specs])
    if op is views.transpose:
        permuted = picker(params["axes"])
        return lambda specs: permuted(specs[0].shape)
    if op is not contract_op:
        return inferred
    left, right, out = labels = params["labels"]
    firsts, results = sizes_of(labels, left + right), sizes_of(labels, out)

    def contracted(specs: Sequence[Spec]) -> Shape:
        sizes = specs[0].shape + specs[1].shape
        return results(sizes) if firsts(sizes) == sizes else inferred(specs)

    return contracted


def reshape(engine: Engine, x: Tensor, spec: Spec) -> Tensor | None:
    try:
        if spec.size < MANY:
            return Tensor(x.data.reshape(spec.shape), spec, engine)
        return Tensor(strided.reshape(x.data, spec.shape), spec, engine)
    except MemoryError:
        return None  # the op words the error


# These are written out for each arity, since packing the operands would take a third of a small op's time.
# NumPy gives a scalar for a 0-d result, which `asarray` mends.


def _view(run: Rule, op: AnyOp, spec: Spec, engine: Engine) -> Apply:
    def apply(a: Tensor) -> Tensor:
        try:
            return Tensor(run(a.data), spec, engine)
        except MemoryError as error:
            raise out_of_memory(op, error) from None

    return apply


def _unary(run: Rule, op: AnyOp, spec: Spec, engine: Engine) -> Apply:
    def apply(a: Tensor) -> Tensor:
        try:
            return Tensor(asarray(QUIET.copy().run(run, a.data)), spec, engine)
        except MemoryError as error:
            raise out_of_memory(op, error) from None

    return apply


def _binary(run: Rule, op: AnyOp, spec: Spec, engine: Engine) -> Apply:
    def apply(a: Tensor, b: Tensor) -> Tensor:
        try:
            return Tensor(asarray(QUIET.copy().run(run, a.data, b.data)), spec, engine)
        except MemoryError as error:
            raise out_of_memory(op, error) from None

    return apply


def _general(run: Rule, op: AnyOp, spec: Spec, engine: Engine) -> Apply:
    def apply(*operands: Tensor) -> Tensor:
        try:
            return Tensor(asarray(QUIET.copy().run(run, *[x.data for x in operands])), spec, engine)
        except MemoryError as error:
            raise out_of_memory(op, error) from None

    return apply


_BY_ARITY = {1: _unary, 2: _binary}


def _suits_numpy(x: Spec, index: Spec) -> bool:
    """Whether it is a mask, or picks too few elements for a kernel. NumPy checks the bounds itself."""
    if index.dtype is int64 and x.ndim:
        return 0 < index.size * x.size < LARGE * x.shape[0]
    return index.dtype is bool_


def select(engine: Engine, x: Tensor, index: Any) -> Tensor | None:
    kind = type(index)
    if kind is int:
        index = index, ...  # or NumPy would give a scalar
    elif kind is Tensor and index.spec.ndim and index.engine is engine and _suits_numpy(x.spec, index.spec):
        index = index.data
    elif kind is tuple and _BASIC.issuperset(map(type, index)):
        index = index if ... in index else (*index, ...)
    elif kind is not slice:
        return None
    try:
        view = x.data[index]
    except (IndexError, TypeError, ValueError, OverflowError, MemoryError):
        return None  # the general path words the error
    return Tensor(view, spec_of(view.shape, x.spec.dtype), engine)
