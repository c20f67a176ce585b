"""Elementwise functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pullback.tree as tree
from pullback.arrays.promotion import ArrayLike, apply, common_dtype, convert, operand, promote
from pullback.core import dtypes as dt
from pullback.core.tensor import Tensor
from pullback.ops import scalar, views
from pullback.ops.elementwise import Elementwise

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "complex",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "divide",
    "equal",
    "exp",
    "exp2",
    "expm1",
    "floor_divide",
    "fmod",
    "greater",
    "greater_equal",
    "hypot",
    "imag",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "log",
    "log10",
    "log1p",
    "log2",
    "logaddexp",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "nextafter",
    "not_equal",
    "pow",
    "real",
    "remainder",
    "round",
    "rsqrt",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "stop_gradient",
    "subtract",
    "tan",
    "tanh",
    "where",
]


def _unary(op: Elementwise) -> Callable[[ArrayLike], Tensor]:
    def function(x: ArrayLike, /) -> Tensor:
        return apply(op, x)

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"`{op.name}` of each element, as in NumPy."
    return function


def _binary(op: Elementwise) -> Callable[[ArrayLike, ArrayLike], Tensor]:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
        return apply(op, x1, x2)

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"`{op.name}` of each pair of elements, as in NumPy."
    return function


sqrt = _unary(scalar.sqrt)
rsqrt = _unary(scalar.rsqrt)
exp = _unary(scalar.exp)
exp2 = _unary(scalar.exp2)
expm1 = _unary(scalar.expm1)
log = _unary(scalar.log)
log2 = _unary(scalar.log2)
log10 = _unary(scalar.log10)
log1p = _unary(scalar.log1p)
sin = _unary(scalar.sin)
cos = _unary(scalar.cos)
tan = _unary(scalar.tan)
sinh = _unary(scalar.sinh)
cosh = _unary(scalar.cosh)
tanh = _unary(scalar.tanh)
asin = _unary(scalar.asin)
acos = _unary(scalar.acos)
atan = _unary(scalar.atan)
asinh = _unary(scalar.asinh)
acosh = _unary(scalar.acosh)
atanh = _unary(scalar.atanh)
abs = _unary(scalar.abs)
sign = _unary(scalar.sign)
square = _unary(scalar.square)
negative = _unary(scalar.negative)
isnan = _unary(scalar.isnan)
isinf = _unary(scalar.isinf)
isfinite = _unary(scalar.isfinite)
signbit = _unary(scalar.signbit)
bitwise_invert = _unary(scalar.bitwise_invert)
add = _binary(scalar.add)
subtract = _binary(scalar.subtract)
multiply = _binary(scalar.multiply)
remainder = _binary(scalar.remainder)
fmod = _binary(scalar.fmod)
floor_divide = _binary(scalar.floor_divide)
maximum = _binary(scalar.maximum)
minimum = _binary(scalar.minimum)
hypot = _binary(scalar.hypot)
copysign = _binary(scalar.copysign)
nextafter = _binary(scalar.nextafter)
logaddexp = _binary(scalar.logaddexp)
atan2 = _binary(scalar.atan2)
equal = _binary(scalar.equal)
not_equal = _binary(scalar.not_equal)
less = _binary(scalar.less)
less_equal = _binary(scalar.less_equal)
bitwise_and = _binary(scalar.bitwise_and)
bitwise_or = _binary(scalar.bitwise_or)
bitwise_xor = _binary(scalar.bitwise_xor)
bitwise_left_shift = _binary(scalar.bitwise_left_shift)
bitwise_right_shift = _binary(scalar.bitwise_right_shift)
complex = _binary(scalar.complex)


def divide(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 / x2`. Integers give float64."""
    if isinstance(x1, Tensor) and x1.spec.dtype.kind in "fc":
        return apply(scalar.divide, x1, x2)
    parts = [x if type(x) in dt.OF_PYTHON else operand(x) for x in (x1, x2)]
    if common_dtype(parts).kind not in "fc":
        parts = [convert(x, dt.float64) if isinstance(x, Tensor) else float(x) for x in parts]
    return apply(scalar.divide, *parts)


def pow(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 ** x2`."""
    return square(x1) if type(x2) is int and x2 == 2 else apply(scalar.pow, x1, x2)


def greater(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 > x2`."""
    return less(x2, x1)


def greater_equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 >= x2`."""
    return less_equal(x2, x1)


def round(x: ArrayLike, /) -> Tensor:
    """The nearest whole number; halves go to the even one."""
    return apply(scalar.rint, x)


def real(x: ArrayLike, /) -> Tensor:
    """The real part."""
    x = operand(x)
    return scalar.real(x) if x.dtype.kind == "c" else x


def imag(x: ArrayLike, /) -> Tensor:
    """The imaginary part."""
    x = operand(x)
    return scalar.imag(x) if x.dtype.kind == "c" else views.zeros(x.spec)


def conj(x: ArrayLike, /) -> Tensor:
    """The complex conjugate."""
    x = operand(x)
    return scalar.conj(x) if x.dtype.kind == "c" else x


def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1` where `condition` holds, else `x2`. The side not taken adds nothing to a derivative, not even NaN."""
    return scalar.where(convert(operand(condition), dt.bool_), *promote("where", x1, x2))


def astype(x: ArrayLike, dtype: dt.DTypeLike, /) -> Tensor:
    """`x` in another dtype. A real dtype takes the real part."""
    return convert(operand(x), dt.as_dtype(dtype))


def stop_gradient(x: Any) -> Any:
    """The same pytree of values, with no derivative."""
    return tree.map(lambda leaf: scalar.stop_gradient(leaf) if isinstance(leaf, Tensor) else leaf, x)


def multiply_tangent(tangent: Tensor, partial: ArrayLike) -> Tensor:
    """A product for derivative rules: zero times anything, even infinity or NaN, is zero."""
    return tangent if type(partial) is int and partial == 1 else apply(scalar.zmul, tangent, partial)


def divide_tangent(tangent: Tensor, divisor: ArrayLike) -> Tensor:
    """A quotient for derivative rules: zero over anything is zero, and so is anything over infinity."""
    return apply(scalar.zdiv, tangent, divisor)
