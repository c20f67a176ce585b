"""Matrix products with a side of two or three, which elementwise kernels can do in passing."""

from __future__ import annotations

import functools
import operator

from pullback.core.dtypes import is_float
from pullback.core.program import Equation
from pullback.core.tensor import Tensor
from pullback.ops import assemble, views
from pullback.ops.contract import multiplied_and_summed
from pullback.ops.gemm import Conj, Labels

_MAX_SIDE = 3  # a kernel has nodes, or a reduction, for each index along it
_WIDTHS = range(32, 1025)  # of the large matrix: whole cache lines, and few enough sums for a kernel to hold


def thin_label(equation: Equation, least: float) -> tuple[int, int] | None:
    """The label of the thin side, and which of the three tensors lacks it, if that has `least` elements."""
    specs, labels = [x.spec for x in (*equation.inputs, *equation.outputs)], equation.params["labels"]
    large = max(range(3), key=lambda i: specs[i].size)
    spec, other = specs[large], (large + 1) % 3
    if spec.size < least or not is_float(spec.dtype) or spec.ndim < 2 or spec.shape[-1] not in _WIDTHS:
        return None
    lacking = {k for term in labels for k in term}.difference(labels[large])
    if len(lacking) != 1 or any(all(k in term for term in labels) for k in labels[large]):
        return None
    (label,) = lacking
    # Rows stay whole and in order, in whichever small tensor has them.
    sides = sorted(tuple([k for k in labels[i] if k != label]) for i in range(3) if i != large)
    by_rows = sides == sorted([labels[large][:-1], labels[large][-1:]])
    side = specs[other].shape[labels[other].index(label)]
    return (label, large) if by_rows and 0 < side <= _MAX_SIDE else None


def index_by_index(*operands: Tensor, label: int, labels: Labels, conj: Conj) -> Tensor:
    """The contraction as one for each index of `label`, in ops that fuse."""
    left, right, out = (tuple([k for k in term if k != label]) for term in labels)

    def part(x: Tensor, term: tuple[int, ...], index: int) -> Tensor:
        if label not in term:
            return x
        axis = term.index(label)
        return views.reshaped(assemble.span(x, axis, index, index + 1), assemble.resized(x.shape, axis))

    size = next(x.shape[term.index(label)] for x, term in zip(operands, labels) if label in term)
    parts = [
        multiplied_and_summed(*map(part, operands, labels, [i, i]), labels=(left, right, out), conj=conj)
        for i in range(size)
    ]
    if label not in labels[2]:
        return functools.reduce(operator.add, parts, views.literal(0, parts[0].dtype))
    axis = labels[2].index(label)
    columns = [views.reshaped(y, (*y.shape[:axis], 1, *y.shape[axis:])) for y in parts]
    return assemble.concatenate(*columns, axis=axis)
