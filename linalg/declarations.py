"""How the family's modules declare their functions and ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from pullback.extend import INEXACT, MultiPrimitive, Primitive
from pullback.linalg.primitives import family

Tangents: TypeAlias = Sequence[Any]  # a tensor, or None, per operand


public = family.composite(INEXACT)


def rule_op(name: str, *core_ranks: int) -> Primitive:
    """An op that exists for its rules. Backends run its decomposition."""
    return family.add(Primitive(f"linalg.{name}_rule", dtypes=INEXACT, core_ranks=core_ranks or None))


def multi_rule_op(name: str, *core_ranks: int) -> MultiPrimitive:
    """A `rule_op` with several results."""
    return family.add(MultiPrimitive(f"linalg.{name}_rule", dtypes=INEXACT, core_ranks=core_ranks))
