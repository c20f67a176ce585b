"""The two ops that the passes of this package make."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from pullback.core.caching import exact_key
from pullback.core.dtypes import INEXACT
from pullback.core.primitive import MultiPrimitive, Primitive
from pullback.core.program import Atom, Equation, Var
from pullback.core.spec import Shape, Spec
from pullback.ops import core

T = TypeVar("T")


class Piece(NamedTuple):
    """A box of elements that is copied from operand number `source`. Starts and strides count elements.

    The first axis is the outermost in the result, no size is 0 or 1, and axes that can be are merged.
    """

    source: int
    shape: Shape
    source_start: int
    source_strides: Shape
    target_start: int
    target_strides: Shape
    flips: tuple[bool, bool] = (False, False)  # the sign of the real part, and of the imaginary one
    adds_zero: bool = False  # afterwards, which turns -0.0 into 0.0


# copies(*operands, pieces, result). The pieces write each element of the result once.
copies = core.add(Primitive("copies", dtypes=INEXACT))
copies.def_infer(lambda *operands, pieces, result: result)


class Members:
    """Equations of which none needs another. Those that compute alike are equal.

    The group's operands are `operands`, and its results are those of each equation in turn. Literals stay
    in the equations.
    """

    def __init__(self, equations: Sequence[Equation]) -> None:
        self.equations = tuple(equations)
        self.operands = tuple({x: None for e in equations for x in e.inputs if isinstance(x, Var)})
        self.results = tuple(var for e in equations for var in e.outputs)
        number = {var: i for i, var in enumerate(self.operands)}
        self._key = tuple(
            (e.op, exact_key(e.params), *[number[x] if isinstance(x, Var) else x.key for x in e.inputs])
            for e in equations
        )

    def places(self, given: Sequence[T]) -> dict[Atom, T]:
        """The place of each variable, given those of the group's operands and then its results."""
        return dict(zip(self.operands + self.results, given))

    def __iter__(self) -> Iterator[Equation]:
        return iter(self.equations)

    def __len__(self) -> int:
        return len(self.equations)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Members) and self._key == other._key

    def __repr__(self) -> str:
        return f"{len(self)} of {self.equations[0].op.name}"


grouped = core.add(MultiPrimitive("grouped"))  # (*operands, members)


@grouped.def_infer
def _infer(*operands: Spec, members: Members) -> tuple[Spec, ...]:
    return tuple(var.spec for var in members.results)
