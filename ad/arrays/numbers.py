"""Python's arithmetic, for weak tensors: the numbers that `jit` and loops have made into operands.

Python's integers have no bound, and a negative power of one is a float. A weak int64 raises where it cannot
follow. Its `form` keeps the right value as a float, which `convert` takes where a float is wanted anyway.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pullback.arrays import elementwise as ew
from pullback.arrays.promotion import Whole, convert, operand
from pullback.core import dtypes as dt
from pullback.core.failure import Failure
from pullback.core.tensor import Tensor, Tracer
from pullback.errors import ArgumentError, OutOfRangeError
from pullback.ops.guard import guard

Function = Callable[..., Tensor]

_LIMIT = 2.0**63
_STEP = 1 << 32  # adding less to a counter would take years to overflow, so it goes unchecked
_ADVICE = "make it a float, or make the argument static with static_argnums"
_OVERFLOW = Failure(OutOfRangeError, f"arithmetic on a traced Python int left the range of int64; {_ADVICE}")
_FRACTION = Failure(
    ArgumentError, f"pow: a traced Python int to the power {{detail}} is no integer; {_ADVICE}"
)
_NO_RESULT = Failure(ArgumentError, "a traced Python int was divided by zero, or shifted by a negative count")

_KEEP_BOOLS = (ew.bitwise_and, ew.bitwise_or, ew.bitwise_xor)
# For which second operands Python raises.
_UNDEFINED: dict[Function, Callable[[Any], Tensor | bool]] = {
    ew.floor_divide: lambda divisor: divisor == 0,
    ew.remainder: lambda divisor: divisor == 0,
    ew.bitwise_left_shift: lambda count: count < 0,
    ew.bitwise_right_shift: lambda count: count < 0,
}
# The ops whose result may leave int64, each as it acts on floats.
_GROWING: dict[Function, Function] = {
    ew.add: ew.add,
    ew.subtract: ew.subtract,
    ew.multiply: ew.multiply,
    ew.pow: ew.pow,
    ew.bitwise_left_shift: lambda a, b: a * ew.exp2(ew.where(a == 0, 0.0, b)),  # not 0 * inf
}


def as_python(function: Function, *numbers: Any) -> Tensor:
    """What the operator of `function` gives for Python numbers, some of which are weak tensors."""
    if function not in _KEEP_BOOLS:
        numbers = tuple(map(_counting, numbers))
    if not all(map(_is_int, numbers)):
        return function(*numbers).weakened()
    if function is ew.divide or (function is ew.pow and _is_fraction(numbers[1])):
        return function(*map(_as_float, numbers)).weakened()
    exact = function(*(operand(x) if isinstance(x, Tensor) else x for x in numbers))
    if function is ew.floor_divide and type(numbers[0]) is int and numbers[0] == -_LIMIT:
        exact = guard(exact, operand(numbers[1]) == -1, _OVERFLOW)
    if function in _UNDEFINED and (undefined := _UNDEFINED[function](numbers[1])) is not False:
        exact = guard(exact, operand(undefined), _NO_RESULT)
    negated = function is ew.negative or any(map(_is_negated, numbers))
    is_step = function in (ew.add, ew.subtract) and any(type(x) is int and abs(x) < _STEP for x in numbers)
    large = any(map(may_be_large, numbers))
    if function not in _GROWING or (is_step and not large):
        return _whole(exact, convert(exact, dt.float64) if large else None, negated)
    rough = _GROWING[function](*map(_as_float, numbers))
    overflows = abs(convert(exact, dt.float64) - rough) > _LIMIT / 2  # far more than a float rounds off
    checked, wrong = guard(exact, overflows, _OVERFLOW), overflows
    if function is ew.pow and isinstance(numbers[1], Tensor):
        exponent = operand(numbers[1])
        checked, wrong = guard(checked, exponent < 0, _FRACTION, exponent), overflows | (exponent < 0)
    return _whole(checked, ew.where(wrong, rough, convert(exact, dt.float64)), negated)


def is_near_limit(x: object) -> bool:
    """Whether it is a Python int beyond int64, or within a step of that."""
    return type(x) is int and abs(x) + _STEP >= _LIMIT


def may_be_large(x: Tensor | int) -> bool:
    """Whether `x` may be within a step of the limit. A counter is not; one on a device is not read."""
    if isinstance(x, Tracer):
        return isinstance(x.form, Whole) and x.form.as_float is not None
    if isinstance(x, Tensor):
        is_number = x.weak and not x.ndim and dt.is_integer(x.dtype)
        return is_number and (x.engine is not None or is_near_limit(x.item()))
    return is_near_limit(x)


def checked_if(large: bool, x: Tensor) -> Tensor:
    """`x`, which has come into or out of a program. If it is a `large` Python int, even steps are checked."""
    is_number = x.weak and isinstance(x, Tracer) and dt.is_integer(x.dtype)
    return _whole(x, convert(x, dt.float64), False) if large and is_number else x


def _counting(x: Any) -> Any:
    """`x`, with a bool as 0 or 1."""
    if isinstance(x, Tensor):
        return convert(x, dt.int64).weakened() if dt.is_bool(x.dtype) else x
    return int(x) if type(x) is bool else x


def _is_int(x: object) -> bool:
    return dt.is_integer(x.dtype) if isinstance(x, Tensor) else type(x) is int


def _as_float(x: Tensor | int) -> Tensor | float:
    if isinstance(x, Tensor):
        return convert(x, dt.float64)
    return float(x) if x.bit_length() < 1024 else math.inf if x > 0 else -math.inf


def _is_negated(x: Tensor | int) -> bool:
    """Whether `x` was written with a minus sign, as in `10**-k`."""
    return isinstance(x.form, Whole) and x.form.negated if isinstance(x, Tensor) else x < 0


def _is_fraction(exponent: Tensor | int) -> bool:
    """Whether to take a power as a float: the exponent is negative or, if it is not known, looks so."""
    if isinstance(exponent, Tensor) and not isinstance(exponent, Tracer):
        return bool(exponent.item() < 0)
    return _is_negated(exponent)


def _whole(x: Tensor, as_float: Tensor | None, negated: bool) -> Tensor:
    x = x.weakened()
    return x.with_form(Whole(as_float, negated)) if isinstance(x, Tracer) else x
