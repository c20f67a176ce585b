"""An elementwise op's `cpu=` template: a Python expression in the names of `functions.py`."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

from pullback.core.dtypes import DType
from pullback.cpu import functions as f
from pullback.cpu.ir import Builder, Operand, Value
from pullback.errors import ArgumentError
from pullback.ops.elementwise import Elementwise

_SERIES = {f.exp, f.exp2, f.expm1, f.log, f.log2, f.log10, f.log1p, f.pow, f.erf, f.erfc}
_SERIES |= {f.sin, f.cos, f.tan, f.asin, f.acos, f.atan, f.atan2}
_SERIES |= {f.sinh, f.cosh, f.tanh, f.asinh, f.acosh, f.atanh}


@functools.lru_cache(1024)
def _function(code: str, arity: int) -> Callable[..., Operand]:
    names = [f"_{i}" for i in range(arity)]
    return eval(f"lambda R, {', '.join(names)}: {code.format(*names, R='R')}", vars(f))  # type: ignore[no-any-return]


def mapped(b: Builder, op: Elementwise, code: str, dtype: DType, operands: Sequence[Value]) -> Value:
    """An op's template, applied."""
    try:
        return b.value(_function(code, len(operands))(dtype, *operands), dtype).astype(dtype)
    except (SyntaxError, NameError, LookupError, TypeError, AttributeError) as error:
        raise ArgumentError(
            f"{op.name}: its cpu template {code!r} failed ({error}); write a Python expression of "
            "{0}, {1}, ... with operators, where() and functions of NumPy's names"
        ) from None


@functools.lru_cache(1024)
def calls_a_series(code: str) -> bool:
    """Whether a template takes some tens of instructions."""
    return any(vars(f).get(name) in _SERIES for name in re.findall(r"(\w+)\(", code))
