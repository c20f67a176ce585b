"""Power series, shortened for an interval and summed in native code."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from pullback.cpu.ir import Operand, Value

_CHAIN = 4  # multiply-adds that may each wait for the one before


def economized(coefficients: Iterable[float], low: float, high: float, count: int) -> list[float]:
    """`count` coefficients that do nearly the best possible between `low` and `high` (Lanczos).

    The highest term is cancelled by a multiple of Chebyshev's polynomial of its degree, again and again.
    """
    terms = list(coefficients)
    while (degree := len(terms) - 1) >= count:
        monic = [1.0]
        for k in range(degree):
            root = (low + high) / 2 + (high - low) / 2 * math.cos(math.pi * (k + 0.5) / degree)
            monic = [below - root * same for below, same in zip([0.0, *monic], [*monic, 0.0])]
        terms = [term - terms[-1] * part for term, part in zip(terms[:-1], monic)]
    return terms


def polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    """The lowest power comes first. Estrin's pairs shorten the chain, and Horner's rule sums them."""
    terms = [x.builder.value(coefficient, x.dtype) for coefficient in coefficients]
    if len(terms) <= _CHAIN:
        total = terms.pop()
        for term in reversed(terms):
            total = total.intrinsic("fmuladd", x, term)
        return total
    return polynomial(x * x, [polynomial(x, terms[i : i + 2]) for i in range(0, len(terms), 2)])
