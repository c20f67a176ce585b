"""Logarithms of probabilities."""

from __future__ import annotations

import math
from collections.abc import Callable

import pullback as pb
from pullback import Tensor
from pullback.extend import FLOAT, INEXACT, ArrayLike, fusing, inexact, logistic, multiply_tangent, real_float
from pullback.special.arithmetic import log_ratio
from pullback.special.exponentials import log_softmax as log_softmax, softmax as softmax  # pickles name these
from pullback.special.family import family, real_floats

__all__ = ["entr", "expit", "log_expit", "logit", "rel_entr", "xlog1py", "xlogy"]


@family.composite(INEXACT)
def expit(x: ArrayLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return logistic(inexact(x))


@family.composite(FLOAT)
@fusing()
def log_expit(x: ArrayLike) -> Tensor:
    """`log(expit(x))`."""
    return -pb.logaddexp(-real_float("log_expit", x), 0)


@family.composite(FLOAT)
@fusing()
def logit(x: ArrayLike, /) -> Tensor:
    """`log(x / (1 - x))`: the inverse of `expit`."""
    p = real_float("logit", x)
    return pb.where(p < 0.25, pb.log(p) - pb.log1p(-p), 2 * pb.atanh(2 * p - 1))


def _times(name: str, x: ArrayLike, logarithm: Callable[[Tensor], Tensor], y: ArrayLike) -> Tensor:
    x, y = real_floats(name, x, y)
    return pb.where((x != x) | (y != y), math.nan, multiply_tangent(x, logarithm(y)))


@family.composite(FLOAT)
@fusing()
def xlogy(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """`x * log(y)`, which is 0 where `x` is 0."""
    return _times("xlogy", x, pb.log, y)


@family.composite(FLOAT)
@fusing()
def xlog1py(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """`x * log1p(y)`, which is 0 where `x` is 0."""
    return _times("xlog1py", x, pb.log1p, y)


@family.composite(FLOAT)
@fusing()
def entr(x: ArrayLike, /) -> Tensor:
    """`-x * log(x)`: 0 at 0, and `-inf` below."""
    x = real_float("entr", x)
    return pb.where(x < 0, -math.inf, 0 - xlogy(x, x))


@family.composite(FLOAT)
@fusing()
def rel_entr(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """`x * log(x / y)`: 0 where `x` is 0, and `inf` where either is negative."""
    x, y = real_floats("rel_entr", x, y)
    term = pb.where((x < 0) | (y < 0), math.inf, multiply_tangent(x, log_ratio(x, y)))
    return pb.where((x != x) | (y != y), math.nan, term)
