"""Elementwise functions. An entry of `pullback.ops.scalar` that has none here gets the plain one."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np

from pullback.arrays.parts import abs_squared
from pullback.arrays.promotion import (
    ArrayLike,
    apply,
    beside,
    common_dtype,
    convert,
    inexact,
    is_number,
    operand,
    promote,
)
from pullback.arrays.searching import nonzero
from pullback.arrays.shortcuts import Binary, Unary, of_one, of_two
from pullback.core import dtypes as dt, pytrees
from pullback.core.devices import following
from pullback.core.failure import Failure
from pullback.core.tensor import Tensor, Tracer
from pullback.errors import ArgumentError, DTypeError, OutOfRangeError
from pullback.ops import expansions, pairs, roots, scalar, views  # noqa: F401  (two of them complete the ops)
from pullback.ops.elementwise import Elementwise
from pullback.ops.guard import guard

F = TypeVar("F", bound=Callable[..., Tensor])


def _named(function: F, op: Elementwise, what: str) -> F:
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"`{op.name}` of {what}, as in NumPy."
    return function


def _unary(op: Elementwise) -> Unary:
    return of_one(op, _named(lambda x, /: apply(op, x), op, "each element"))


def _binary(op: Elementwise) -> Binary:
    return of_two(op, _named(lambda x1, x2, /: apply(op, x1, x2), op, "each pair of elements"))


def _comparison(op: Elementwise) -> Binary:
    """Like `_binary`, but exact for integers that no one dtype holds."""

    def function(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
        x1, x2 = _compared(x1, x2), _compared(x2, x1)
        try:
            y = apply(op, x1, x2)
        except OutOfRangeError:  # a Python integer lies beyond every element
            return apply(
                op, *(x if type(x) is not int else math.inf if x > 0 else -math.inf for x in (x1, x2))
            )
        if any(getattr(x, "dtype", None) is dt.uint64 for x in (x1, x2)):
            a, b = operand(x1), operand(x2)
            for signed in (a, b):
                if dt.is_signed(signed.dtype):  # they promote to float64, which keeps only the signs
                    return where(signed < 0, y, op(convert(a, dt.uint64), convert(b, dt.uint64)))
        return y

    return of_two(op, _named(function, op, "each pair of elements"))


def _compared(x: ArrayLike, other: ArrayLike) -> ArrayLike:
    """`x`. A weak int beside an array of integers must not take their narrower dtype."""
    if isinstance(x, Tensor) and x.weak and dt.is_integer(x.dtype) and not is_number(other):
        return operand(x) if dt.is_integer(operand(other).dtype) else x
    return x


def _rounding(op: Elementwise) -> Unary:
    def function(x: ArrayLike, /) -> Tensor:
        x = operand(x)
        return apply(op, x) if dt.is_inexact(x.dtype) else x

    return _named(function, op, "each element")


floor, ceil, trunc = map(_rounding, (scalar.floor, scalar.ceil, scalar.trunc))
equal, not_equal = map(_comparison, (scalar.equal, scalar.not_equal))
less, less_equal = map(_comparison, (scalar.less, scalar.less_equal))
complex: Binary = _binary(scalar.complex)


def divide(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 / x2`. Integers give float64."""
    if isinstance(x1, Tensor) and dt.is_inexact(x1.spec.dtype):
        return apply(scalar.divide, x1, x2)
    parts = [x if is_number(x) else beside(x, x1, x2) for x in (x1, x2)]
    if not dt.is_inexact(common_dtype(parts)):
        parts = [convert(x, dt.float64) if isinstance(x, Tensor) else float(x) for x in parts]
    return apply(scalar.divide, *parts)


def _is_bool(x: ArrayLike) -> bool:
    return x.spec.dtype is dt.bool_ if isinstance(x, Tensor) else isinstance(x, bool | np.bool_)


def subtract(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 - x2`."""
    if _is_bool(x1) and _is_bool(x2):
        raise DTypeError("subtract: is not defined for bool; use x1 ^ x2, or convert one with astype")
    return apply(scalar.subtract, x1, x2)


def negative(x: ArrayLike, /) -> Tensor:
    """`-x`."""
    if _is_bool(x):
        raise DTypeError("negative: is not defined for bool; use ~x, or convert it with astype")
    return apply(scalar.negative, x)


def positive(x: ArrayLike, /) -> Tensor:
    """`+x`."""
    return operand(x)


def reciprocal(x: ArrayLike, /) -> Tensor:
    """`1 / x`. Integers give float64."""
    return divide(1, x)


_abs, _sqrt = _unary(scalar.abs), _unary(scalar.sqrt)


def abs(x: ArrayLike, /) -> Tensor:
    """The absolute value. Its derivative is 0 at 0, and its even powers have their exact ones."""
    if not isinstance(x, Tracer) or not dt.is_inexact(x.dtype):
        return _abs(x)
    return roots.kinked(scalar.abs(x), x, square=lambda: abs_squared(x), name="abs")


def sqrt(x: ArrayLike, /) -> Tensor:
    """The square root. Its even powers have their exact derivatives at 0."""
    y = _sqrt(x)
    return roots.square_root(x, y) if isinstance(x, Tracer) and x.dtype is y.dtype else y


def _steep_at_one(op: Elementwise) -> Unary:
    """The inverse of a function that is flat where it is 1 or -1, as `cos` is."""
    plain = _unary(op)

    def function(x: ArrayLike, /) -> Tensor:
        y = plain(x)
        return roots.steep(y, x, lambda: (x == 1) | (x == -1)) if isinstance(x, Tracer) else y

    return _named(function, op, "each element")


acos, acosh, asin = map(_steep_at_one, (scalar.acos, scalar.acosh, scalar.asin))


def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, with no overflow on the way. At the origin it behaves as `abs` does."""
    if not (isinstance(x1, Tracer) or isinstance(x2, Tracer)):
        return apply(scalar.hypot, x1, x2)
    a, b = promote("hypot", x1, x2, dtypes=dt.FLOAT)
    return roots.kinked(
        scalar.hypot(a, b), a, b, square=lambda: abs_squared(a) + abs_squared(b), name="hypot"
    )


_FRACTION = Failure(ArgumentError, "pow: an integer to the power {detail} is no integer; use floats")


def pow(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 ** x2`. Whole-number powers have exact derivatives of every order, at 0 too."""
    if type(x2) in (int, float) and isinstance(x1, Tensor):
        if x2 in (2, 3, 4) and x1.dtype in (dt.INEXACT if type(x2) is float else dt.NUMBER):
            y = scalar.square(x1)
            return y if x2 == 2 else y * x1 if x2 == 3 else scalar.square(y)
        if x2 < 0 and type(x2) is int and not dt.is_inexact(x1.dtype):
            raise ArgumentError(f"pow: an integer to the power {x2} is no integer; write {float(x2)}")
    if isinstance(x1, Tracer) and isinstance(x2, float | np.floating) and x2 == 0.5:
        y = apply(scalar.pow, x1, x2)
        return roots.square_root(x1.astype(y.dtype), y) if dt.is_float(x1.dtype) else y
    if isinstance(x2, Tensor) and x2.weak and dt.is_integer(x2.dtype):
        x1 = x1 if is_number(x1) else beside(x1, x2)
        if dt.is_integer(common_dtype([x1, x2])):
            x2 = guard(x2, operand(x2) < 0, _FRACTION, x2).weakened()
    y = apply(scalar.pow, x1, x2)
    if not isinstance(x1, Tracer) or y.derivative_order < 2 or (type(x2) in (int, float) and not 0 < x2 < 1):
        return y
    exponent = beside(x2, x1)
    if not dt.is_float(exponent.dtype):
        return y
    return roots.steep(y, x1, lambda: (x1 == 0) & (exponent > 0) & (exponent < 1))


def greater(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 > x2`."""
    return less(x2, x1)


def greater_equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 >= x2`."""
    return less_equal(x2, x1)


def _truth(x: ArrayLike, *others: ArrayLike) -> Tensor:
    return convert(beside(x, *others) if isinstance(x, list | tuple) else operand(x), dt.bool_)


def logical_and(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Whether neither element is zero."""
    return _truth(x1, x2) & _truth(x2, x1)


def logical_or(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Whether either element is not zero."""
    return _truth(x1, x2) | _truth(x2, x1)


def logical_xor(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Whether just one of the elements is zero."""
    return _truth(x1, x2) ^ _truth(x2, x1)


def logical_not(x: ArrayLike, /) -> Tensor:
    """Whether the element is zero."""
    return ~_truth(x)


def isclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    a, b = (inexact(x.detach()) for x in promote("isclose", a, b))
    close: Tensor = ((scalar.abs(a - b) <= atol + rtol * scalar.abs(b)) & scalar.isfinite(b)) | (a == b)
    return close | (scalar.isnan(a) & scalar.isnan(b)) if equal_nan else close


def real(x: ArrayLike, /) -> Tensor:
    """The real part."""
    x = operand(x)
    return scalar.real(x) if dt.is_complex(x.dtype) else x


def imag(x: ArrayLike, /) -> Tensor:
    """The imaginary part."""
    x = operand(x)
    if dt.is_complex(x.dtype):
        return scalar.imag(x)
    with following([x]):
        return beside(views.zeros(x.spec), x)


def conj(x: ArrayLike, /) -> Tensor:
    """The complex conjugate."""
    x = operand(x)
    return scalar.conj(x) if dt.is_complex(x.dtype) else x


@overload
def where(
    condition: ArrayLike, /, *, size: int | None = ..., fill_value: int = ...
) -> tuple[Tensor, ...]: ...
@overload
def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Tensor: ...
def where(
    condition: ArrayLike,
    x1: ArrayLike = None,
    x2: ArrayLike = None,
    /,
    *,
    size: int | None = None,
    fill_value: int = 0,
) -> Tensor | tuple[Tensor, ...]:
    """`x1` where `condition` holds, else `x2`. The other side adds nothing to a derivative, not even NaN.

    With `condition` alone, this is `nonzero`.
    """
    if x1 is None and x2 is None:
        return nonzero(condition, size=size, fill_value=fill_value)
    if x1 is None or x2 is None:
        raise ArgumentError("where: pass both x1 and x2, or neither")
    if isinstance(x1, list | tuple) or isinstance(x2, list | tuple):
        x1, x2 = (x if is_number(x) else beside(x, condition, x1, x2) for x in (x1, x2))
    return scalar.where(_truth(condition, x1, x2), *promote("where", x1, x2))


def stop_gradient(x: Any) -> Any:
    """The same pytree of values, with no derivative."""
    return _detached(x) if isinstance(x, Tensor) else pytrees.map(_detached, x)


def _detached(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):  # which may be written to later
        return operand(leaf) if leaf.dtype in dt.ALL else leaf.copy()
    return scalar.stop_gradient(leaf).weakened(leaf.weak) if isinstance(leaf, Tensor) else leaf


if TYPE_CHECKING:  # type checkers and editors cannot follow the table, and take their hints from here
    asinh: Unary
    atan: Unary
    atanh: Unary
    bitwise_invert: Unary
    cos: Unary
    cosh: Unary
    exp: Unary
    exp2: Unary
    expm1: Unary
    isfinite: Unary
    isinf: Unary
    isnan: Unary
    log: Unary
    log10: Unary
    log1p: Unary
    log2: Unary
    rsqrt: Unary
    sign: Unary
    signbit: Unary
    sin: Unary
    sinh: Unary
    square: Unary
    tan: Unary
    tanh: Unary
    add: Binary
    atan2: Binary
    bitwise_and: Binary
    bitwise_left_shift: Binary
    bitwise_or: Binary
    bitwise_right_shift: Binary
    bitwise_xor: Binary
    copysign: Binary
    floor_divide: Binary
    fmod: Binary
    logaddexp: Binary
    maximum: Binary
    minimum: Binary
    multiply: Binary
    nextafter: Binary
    remainder: Binary
else:
    for _op, _arity in scalar.PUBLIC.items():
        globals().setdefault(_op.name, (_unary if _arity == 1 else _binary)(_op))
    _functions = {name: f for name, f in globals().items() if isinstance(f, FunctionType)}
    __all__ = [name for name, f in _functions.items() if name[0] != "_" and f.__module__ == __name__]
