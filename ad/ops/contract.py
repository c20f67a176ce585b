"""The general batched contraction of two tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from pullback.core.dtypes import NUMBER, float32, is_bool, is_complex
from pullback.core.primitive import Primitive
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError, ShapeError
from pullback.ops import core, views
from pullback.ops.gemm import Conj, Labels
from pullback.ops.reduce import reduce_sum

contract_op = core.add(Primitive("contract", dtypes=NUMBER))  # (a, b, labels, conj)
contract_op.takes_any_size = True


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
    if is_bool(a.spec.dtype):  # a sum of ones may round, but never to zero
        return contracted(a.astype(float32), b.astype(float32), labels) != 0
    return contract_op(a, b, labels=labels, conj=conj if is_complex(a.spec.dtype) else (False, False))


def multiplied_and_summed(*operands: Tensor, labels: Labels, conj: Conj) -> Tensor:
    """`contract` in ops that fuse. The axes of the larger operand keep their order if the result's can."""
    order = list(dict.fromkeys(labels[2] + labels[0]))
    larger = labels[operands[1].size > operands[0].size]
    if len(larger) == len(order) and tuple(label for label in larger if label in labels[2]) == labels[2]:
        order = list(larger)
    factors = []
    for x, term, flag in zip(operands, labels, conj):
        shape = [x.shape[term.index(label)] if label in term else 1 for label in order]
        x = views.transposed(x.conj() if flag else x, [term.index(label) for label in order if label in term])
        factors.append(views.reshaped(x, shape))
    product, axes = (
        factors[0] * factors[1],
        tuple(i for i, label in enumerate(order) if label not in labels[2]),
    )
    return reduce_sum(product, axes=axes, keepdims=False) if axes else product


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
