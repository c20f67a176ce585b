"""The general batched contraction of two tensors."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from pullback.core.dtypes import NUMBER, float32
from pullback.core.engine import BackendKind
from pullback.core.primitive import Primitive, Rule
from pullback.core.spec import Shape, Spec
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError, ShapeError
from pullback.ops import core, views
from pullback.ops.reduce import reduce_sum

Labels = tuple[Shape, Shape, Shape]
Conj = tuple[bool, bool]

contract_op = core.add(Primitive("contract", dtypes=NUMBER))  # (a, b, labels, conj)


def contract(
    a: Tensor, b: Tensor, labels: Sequence[Sequence[Hashable]], conj: Conj = (False, False)
) -> Tensor:
    """Multiply `a` and `b`, and sum over the labels that the result lacks.

    `labels` names the axes of `a`, of `b` and of the result. Each label stands in two or three of
    them, once in each. `conj` says which operands are conjugated first.
    """
    return contracted(a, b, numbered(labels), conj)


def numbered(terms: Sequence[Sequence[Hashable]]) -> Labels:
    """The labels as 0, 1, 2, ... in order of appearance, so that equal contractions share a plan."""
    numbers: dict[Hashable, int] = {}
    left, right, out = (tuple([numbers.setdefault(label, len(numbers)) for label in term]) for term in terms)
    return left, right, out


def contracted(a: Tensor, b: Tensor, labels: Labels, conj: Conj = (False, False)) -> Tensor:
    """`contract`, for labels that are numbered already."""
    kind = a.spec.dtype.kind
    if kind == "b":  # a sum of ones may round, but never to zero
        return contracted(a.astype(float32), b.astype(float32), labels) != 0
    return contract_op(a, b, labels=labels, conj=conj if kind == "c" else (False, False))


@contract_op.def_infer
def _infer(a: Spec, b: Spec, *, labels: Labels, conj: Conj) -> Spec:
    if a.dtype is not b.dtype or a.dtype not in NUMBER:
        raise DTypeError(f"contract: operands must share a numeric dtype; got {a} and {b}")
    left, right, out = map(set, labels)
    ranks = [a.ndim, b.ndim, len(labels[2])]
    if [len(left), len(right), len(out)] != ranks or not left ^ right <= out <= left | right:
        raise ShapeError(f"contract: labels {labels} must name each axis of {a} and {b}, each in two terms")
    sizes = dict(zip(labels[0], a.shape))
    if any(sizes.setdefault(label, size) != size for label, size in zip(labels[1], b.shape)):
        raise ShapeError(f"contract: axes of {a} and {b} that share a label must be equal; labels {labels}")
    return a.with_shape(sizes[label] for label in labels[2])


@contract_op.def_transpose(0)
def _transpose_left(ct: Tensor, a: Spec, b: Tensor, *, labels: Labels, conj: Conj) -> Tensor:
    return contract(ct, b, (labels[2], labels[1], labels[0]), (conj[0], conj[0] == conj[1]))


@contract_op.def_transpose(1)
def _transpose_right(ct: Tensor, a: Tensor, b: Spec, *, labels: Labels, conj: Conj) -> Tensor:
    return contract(a, ct, (labels[0], labels[2], labels[1]), (conj[0] == conj[1], conj[1]))


@contract_op.def_batch
def _batch(batched: Sequence[bool], a: Tensor, b: Tensor, *, labels: Labels, conj: Conj) -> Tensor:
    return contract(a, b, [(-1, *term) if has else term for term, has in zip(labels, (*batched, True))], conj)


@core.implement(contract_op, BackendKind.CPU)
def _plan(a: Spec, b: Spec, *, labels: Labels, conj: Conj) -> Rule:
    left, right, out = labels
    sizes = dict(zip(left + right, a.shape + b.shape))
    batch = [i for i in left if i in right and i in out]
    inner = [i for i in left if i not in out]
    rows, columns = [i for i in left if i not in right], [i for i in right if i not in left]

    def matrices(term: Shape, flag: bool, *groups: list[int]) -> Rule:
        axes = [term.index(i) for group in groups for i in group]
        shape = [math.prod(sizes[i] for i in group) for group in groups]
        return lambda x: (x.conj() if flag else x).transpose(axes).reshape(shape)

    first, second = (
        matrices(left, conj[0], batch, rows, inner),
        matrices(right, conj[1], batch, inner, columns),
    )
    made = batch + rows + columns
    shape, axes = [sizes[i] for i in made], [made.index(i) for i in out]
    return lambda x, y: np.matmul(first(x), second(y)).reshape(shape).transpose(axes)


@core.decompose(contract_op, BackendKind.CUDA)
def _multiply_and_sum(a: Tensor, b: Tensor, *, labels: Labels, conj: Conj) -> Any:
    order = list(dict.fromkeys(labels[2] + labels[0]))

    def aligned(x: Tensor, term: Shape, flag: bool) -> Tensor:
        shape = [x.shape[term.index(i)] if i in term else 1 for i in order]
        x = views.reshaped(views.transposed(x, [term.index(i) for i in order if i in term]), shape)
        return x.conj() if flag else x

    product = aligned(a, labels[0], conj[0]) * aligned(b, labels[1], conj[1])
    return reduce_sum(product, axes=tuple(range(len(labels[2]), len(order))), keepdims=False)
