"""Activations. Each keeps its digits, and its limit at infinity, in both tails."""

from __future__ import annotations

import math

import pullback as pb
from pullback import ShapeError, Tensor, special
from pullback.extend import (
    FLOAT,
    INEXACT,
    REAL,
    ArrayLike,
    beside,
    divide_tangent,
    fusing,
    inexact,
    magnitude,
    multiply_tangent as gated,
    promote,
    real_float,
)
from pullback.nn.family import family

__all__ = [
    "celu",
    "elu",
    "gelu",
    "glu",
    "hard_sigmoid",
    "hard_silu",
    "hard_swish",
    "hard_tanh",
    "identity",
    "leaky_relu",
    "log1mexp",
    "log_sigmoid",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "soft_sign",
    "softplus",
    "sparse_plus",
    "sparse_sigmoid",
    "squareplus",
    "swish",
    "tanh",
]

identity, tanh = pb.positive, pb.tanh


@family.composite(REAL)
@fusing()
def relu(x: ArrayLike) -> Tensor:
    """`max(x, 0)`, with derivative 0 at 0."""
    (x,) = promote("relu", x, dtypes=REAL)
    return pb.where(x <= 0, 0, x)


@family.composite(REAL)
@fusing()
def relu6(x: ArrayLike) -> Tensor:
    """`min(max(x, 0), 6)`, with derivative 0 at both kinks."""
    x = relu(x)
    return pb.where(x >= 6, 6, x)


@family.composite(FLOAT)
@fusing()
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Tensor:
    """`x`, times `negative_slope` where it is negative."""
    x = real_float("leaky_relu", beside(x, negative_slope))
    return pb.where(x >= 0, x, gated(x, negative_slope))


@family.composite(INEXACT)
@fusing()
def sigmoid(x: ArrayLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return special.expit(x)


@family.composite(INEXACT)
@fusing()
def softplus(x: ArrayLike) -> Tensor:
    """`log(1 + exp(x))`."""
    return pb.logaddexp(inexact(x), 0)


@family.composite(FLOAT)
@fusing()
def log_sigmoid(x: ArrayLike) -> Tensor:
    """`log(sigmoid(x))`."""
    return special.log_expit(real_float("log_sigmoid", x))


@family.composite(FLOAT)
@fusing()
def log1mexp(x: ArrayLike) -> Tensor:
    """`log(1 - exp(-x))`, for `x >= 0`."""
    x = real_float("log1mexp", x)
    return pb.where(x < math.log(2), pb.log(-pb.expm1(-x)), pb.log1p(-pb.exp(-x)))


@family.composite(FLOAT)
@fusing()
def silu(x: ArrayLike) -> Tensor:
    """`x * sigmoid(x)`."""
    x = real_float("silu", x)
    return gated(x, sigmoid(x))


@family.composite(FLOAT)
@fusing()
def mish(x: ArrayLike) -> Tensor:
    """`x * tanh(softplus(x))`."""
    x = real_float("mish", x)
    return gated(x, pb.tanh(softplus(x)))


@family.composite(FLOAT)
@fusing()
def gelu(x: ArrayLike, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`, or with `approximate` its usual tanh form."""
    x = real_float("gelu", x)
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2 u), which keeps its digits for negative u
        return gated(x, sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * pb.square(x))))
    return gated(x, special.ndtr(x))


@family.composite(FLOAT)
@fusing()
def glu(x: ArrayLike, axis: int = -1) -> Tensor:
    """The first half of `x` along `axis`, times the sigmoid of the second."""
    x = real_float("glu", x)
    if pb.size(x, axis) % 2:
        raise ShapeError(f"glu: axis {axis} of {x.spec} is split in two, so its size must be even")
    value, gate = pb.split(x, 2, axis)
    return value * sigmoid(gate)


@family.composite(FLOAT)
@fusing()
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    x = real_float("elu", beside(x, alpha))
    return pb.where(x > 0, x, alpha * pb.expm1(x))


@family.composite(FLOAT)
@fusing()
def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`."""
    x = real_float("celu", beside(x, alpha))
    return pb.where(x > 0, x, alpha * pb.expm1(x / alpha))


@family.composite(FLOAT)
@fusing()
def selu(x: ArrayLike) -> Tensor:
    """`elu`, with the scales under which a standard normal keeps its mean and variance."""
    return 1.0507009873554805 * elu(real_float("selu", x), 1.6732632423543772)


@family.composite(FLOAT)
@fusing()
def soft_sign(x: ArrayLike) -> Tensor:
    """`x / (1 + abs(x))`."""
    x = real_float("soft_sign", x)
    size = 1 + magnitude(x)
    return pb.where(size < 2, x / size, pb.sign(x) * (1 - 1 / size))  # the quotient rule cancels far out


@family.composite(FLOAT)
@fusing()
def squareplus(x: ArrayLike, b: ArrayLike = 4.0) -> Tensor:
    """`(x + sqrt(x**2 + b)) / 2`."""
    half, quarter = promote("squareplus", 0.5 * real_float("squareplus", beside(x, b)), b / 4, dtypes=FLOAT)
    size = pb.where(half < 0, -half, half)  # unlike `abs`, this has a derivative at 0
    excess = divide_tangent(quarter, size + pb.hypot(half, pb.sqrt(quarter)))  # over `relu`: nothing cancels
    return pb.where(half < 0, excess, 2 * half + excess)


@family.composite(FLOAT)
@fusing()
def sparse_plus(x: ArrayLike) -> Tensor:
    """0 below -1, `x` above 1, and the parabola that joins them."""
    x = real_float("sparse_plus", x)
    return pb.where(x <= -1, 0, pb.where(x >= 1, x, 0.25 * pb.square(x + 1)))


@family.composite(FLOAT)
@fusing()
def hard_tanh(x: ArrayLike) -> Tensor:
    """`x`, held between -1 and 1."""
    x = real_float("hard_tanh", x)
    return pb.where(x > 1, 1, pb.where(x < -1, -1, x))


@family.composite(FLOAT)
@fusing()
def sparse_sigmoid(x: ArrayLike) -> Tensor:
    """The derivative of `sparse_plus`."""
    return 0.5 * (hard_tanh(real_float("sparse_sigmoid", x)) + 1)


@family.composite(FLOAT)
@fusing()
def hard_sigmoid(x: ArrayLike) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return relu6(real_float("hard_sigmoid", x) + 3) / 6


@family.composite(FLOAT)
@fusing()
def hard_silu(x: ArrayLike) -> Tensor:
    """`x * hard_sigmoid(x)`."""
    x = real_float("hard_silu", x)
    return gated(x, hard_sigmoid(x))


swish, hard_swish = silu, hard_silu
