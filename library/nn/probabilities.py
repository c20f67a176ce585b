"""Softmax and its relatives. An element that is `-inf`, or masked by `where`, has no weight."""

from __future__ import annotations

import math

import numpy as np

import pullback as pb
from pullback import DTypeError, IndexingError, ShapeError, Tensor, special
from pullback.extend import (
    FLOAT,
    INEXACT,
    INTEGER,
    ArrayLike,
    Axes,
    DType,
    Failure,
    as_axis,
    as_size,
    beside,
    fusing,
    guard,
    inexact,
    is_float,
    is_inexact,
    is_integer,
    multiply_tangent as weighted,
    operand,
    real_float,
)
from pullback.nn.activations import softplus
from pullback.nn.family import family

__all__ = [
    "binary_cross_entropy",
    "cross_entropy",
    "log_softmax",
    "logmeanexp",
    "logsumexp",
    "one_hot",
    "softmax",
]


def _masked(name: str, x: ArrayLike, where: ArrayLike) -> Tensor:
    x = real_float(name, x)
    return x if where is None else pb.where(where, x, -math.inf)


@family.composite(FLOAT)
def softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 over `axis`. A fully masked row gives zeros."""
    return special.softmax(_masked("softmax", x, where), axis)


@family.composite(FLOAT)
def log_softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike = None) -> Tensor:
    """`log(softmax(x))`, which is `-inf` at masked elements."""
    return special.log_softmax(_masked("log_softmax", x, where), axis)


logsumexp = family.composite(INEXACT)(special.logsumexp)


@family.composite(INEXACT)
@fusing()
def logmeanexp(x: ArrayLike, axis: Axes = None, where: ArrayLike = None, keepdims: bool = False) -> Tensor:
    """`log(mean(exp(x)))` over `axis`."""
    x = inexact(beside(x, where))
    count = pb.sum(pb.ones_like(x.real), axis, keepdims=keepdims, where=where)
    total: Tensor = logsumexp(x, axis, keepdims=keepdims, where=where)
    return total - pb.log(pb.maximum(count, 1))


@family.composite(INTEGER)
@fusing()
def one_hot(
    x: ArrayLike, num_classes: int, *, dtype: DType | type | str = pb.float64, axis: int = -1
) -> Tensor:
    """A new `axis` that is 1 at index `x` and 0 elsewhere. An index out of range gives all zeros."""
    x = operand(x)
    if is_inexact(x.dtype):
        raise DTypeError(f"one_hot: classes must be integers; got {x.dtype}. Convert them with astype")
    axis = as_axis("one_hot", axis, x.ndim + 1)
    classes = pb.arange(as_size("one_hot", num_classes), device=x.engine)
    classes = pb.reshape(classes, (classes.size, *(1,) * (x.ndim - axis)))
    return (pb.expand_dims(x, axis) == classes).astype(dtype)


@family.composite(FLOAT)
@fusing(derivatives=True)
def cross_entropy(logits: ArrayLike, labels: ArrayLike, *, axis: int = -1, where: ArrayLike = None) -> Tensor:
    """The loss of each example: `-sum(labels * log_softmax(logits))` over the classes in `axis`.

    `labels` are probabilities, shaped as `logits`, or integer classes, which lack `axis`.
    """
    logits, labels = real_float("cross_entropy", beside(logits, labels)), beside(labels, logits)
    axis = as_axis("cross_entropy", axis, logits.ndim)
    count, examples = logits.shape[axis], logits.shape[:axis] + logits.shape[axis + 1 :]
    classes = is_integer(labels.dtype) and labels.shape == examples
    if not classes and labels.shape != logits.shape:
        raise ShapeError(
            f"cross_entropy: for logits {logits.spec}, labels must be integers of shape {examples} or "
            f"probabilities of shape {logits.shape}; got {labels.spec}"
        )
    logs = log_softmax(logits, axis, where)
    if not classes:
        return -pb.sum(weighted(logs, labels), axis)
    loss = -pb.sum(logs, axis, where=one_hot(labels, count, dtype=bool, axis=axis))
    failure = Failure(IndexingError, f"cross_entropy: label {{detail}} is not one of 0 to {count - 1}")
    return guard(loss, (labels < 0) | (labels >= count), failure, labels)


@family.composite(FLOAT)
@fusing(derivatives=True)
def binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Tensor:
    """For each element, `-labels * log(p) - (1 - labels) * log(1 - p)`, with `p = sigmoid(logits)`."""
    strong = not labels.weak if isinstance(labels, Tensor) else isinstance(labels, np.ndarray | np.generic)
    x, labels = real_float("binary_cross_entropy", beside(logits, labels)), beside(labels, logits)
    p = labels if is_float(labels.dtype) and strong else labels.astype(x.dtype)
    return weighted(softplus(-x), p) + weighted(softplus(x), 1 - p)
