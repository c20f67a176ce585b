"""The two ways to declare a special function: as an elementwise op, or as a compiled formula."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import (
    FLOAT,
    ArrayLike,
    Family,
    Primitive,
    add_tangents,
    elementwise,
    fusing,
    lazy,
    multiply_tangent,
    promote,
    real_float,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
Formula: TypeAlias = Callable[..., Tensor]
Unary: TypeAlias = Callable[[ArrayLike], Tensor]

family = Family("special")
_LARGE = 1 << 9  # elements, on which SciPy takes longer than a call of a kernel


def real_floats(name: str, *values: ArrayLike) -> list[Tensor]:
    """`values` as tensors of one real floating dtype."""
    return [real_float(name, x) for x in promote(name, *values)]


def in_double(formula: Formula) -> Formula:
    """`formula`, which is written for float64, for operands of either precision."""

    @functools.wraps(formula)
    def widened(*operands: Tensor, **params: object) -> Tensor:
        return formula(*(x.astype(pb.float64) for x in operands), **params).astype(operands[0].dtype)

    return widened


def mended(
    plain: Callable[..., Array], wrong: Callable[[Array], Array], formula: Formula
) -> Callable[..., Array]:
    """A function of arrays: `plain`, but `formula` where that is `wrong` by more than a few roundings."""

    def function(x: Array, **params: object) -> Array:
        mask = wrong(x)
        if not mask.any():
            return plain(x, **params)
        y = np.array(plain(np.where(mask, 0.5, x), **params), x.dtype)
        y[mask] = np.asarray(formula(pb.asarray(x[mask], device="cpu"), **params))
        return y

    return function


@fusing()
def _applied(x: Tensor, op: Formula) -> Tensor:
    """SciPy takes one element at a time, so on the CPU a hot call gains from a kernel."""
    return op(x)


def declare(
    name: str,
    doc: str,
    *,
    expand: Formula | None = None,
    scipy_fails: Callable[[Array], Array] | None = None,
    scipy: Callable[[Array], Array] | None = None,
    **entry: Any,
) -> Unary:
    """Add the op of SciPy's function `name`, and return its public function.

    Eager calls on the CPU go to SciPy, but for the arguments that `scipy_fails` picks. Those, and fused
    kernels without a template, get `expand`.
    """
    scipy = scipy or lazy(f"scipy.special:{name}")
    numpy = mended(scipy, scipy_fails, expand) if scipy_fails and expand else scipy
    op = family.add(elementwise(f"special.{name}", dtypes=FLOAT, numpy=numpy, expand=expand, **entry))

    def function(x: ArrayLike, /) -> Tensor:
        x = real_float(name, x)
        return _applied(x, op) if x.size >= _LARGE else op(x)

    function.__name__ = function.__qualname__ = name
    function.__doc__, function.__module__ = doc, "pullback.special"
    return function


def compiled(name: str, formula: Formula, partials: Sequence[Formula | None]) -> Formula:
    """Add an op that is a long `formula` in float64, and return a function that calls it under `jit`.

    Such a formula may sum over a new axis, or loop. An eager call would store every intermediate.
    `partials` has `partial(*operands)` for each operand, or None to differentiate the formula itself.
    That is done in forward mode, so that reverse mode keeps one value for each operand.
    """
    op = family.add(Primitive(f"special.{name}", dtypes=FLOAT, core_ranks=(0,) * len(partials)))
    op.def_infer(lambda *operands: operands[0])
    op.def_decomposition(in_double(formula))

    def partial(position: int, *operands: Tensor) -> Tensor:
        if given := partials[position]:
            return given(*operands)
        before, x, after = operands[:position], operands[position], operands[position + 1 :]
        slope: Tensor = pb.jvp(lambda x: formula(*before, x, *after), (x,), (pb.ones_like(x),))[1]
        return slope

    @op.def_jvp
    def _jvp(tangents: Sequence[Tensor | None], y: Tensor, *operands: Tensor) -> Tensor | None:
        terms = (
            multiply_tangent(tangent, in_double(functools.partial(partial, position))(*operands))
            for position, tangent in enumerate(tangents)
            if tangent is not None
        )
        return add_tangents(*terms)

    run = pb.jit(lambda *operands: op(*pb.broadcast_arrays(*operands)))
    return lambda *values: run(*real_floats(name, *values))
