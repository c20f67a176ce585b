"""What eigenvalues and singular values share: the check of convergence, and the rules of values alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import Primitive, is_complex
from pullback.linalg.algebra import hermitian, offsets, row
from pullback.linalg.arguments import checked
from pullback.linalg.declarations import Tangents
from pullback.linalg.ties import settle, settled_cotangent
from pullback.linalg.turns import Scale


def converged(name: str, *results: Tensor) -> list[Tensor]:
    """The results of a spectral primitive, each checked against the last one, its `info`."""
    problem = "is not finite, or its decomposition did not converge; look for NaN or infinity in it"
    failed = results[-1] != 0
    return [checked(x, failed, name, problem) for x in results[:-1]]


class Pairs(NamedTuple):
    """Values, whose tangent is the diagonal of `left.mH @ da @ right`."""

    values: Tensor
    left: Tensor
    right: Tensor


def define_values(
    op: Primitive,
    alone: Callable[..., Tensor],
    with_vectors: Callable[[Tensor, str], Pairs],
    triangle: bool = False,
) -> None:
    """Define the values of a spectrum, whose vectors are computed only for a derivative.

    With `triangle`, the lower one of the operand stands for a Hermitian matrix.
    """
    op.def_decomposition(alone)

    @op.def_joint_jvp
    def jvp(tangents: Tangents, a: Tensor, *, name: str) -> tuple[Tensor, Tensor]:
        """In w = left^H a right, the terms of the vectors' tangents cancel."""
        values, left, right = with_vectors(a, name)
        moved = (hermitian(tangents[0]) if triangle else tangents[0]) @ right
        moves = _in_field_of(values, paired(left, moved))
        return values, settle(moves, moved, values, Scale.of(values).floor)

    @op.def_vjp
    def vjp(active: Sequence[bool], a: Tensor, *, name: str) -> tuple[Tensor, Callable[[Tensor], Tangents]]:
        values, left, right = with_vectors(a, name)

        def pull(ct: Tensor) -> tuple[Tensor]:
            ct = settled_cotangent(ct, values, Scale.of(values).floor)
            gradient = _in_field_of(a, (left * row(ct)) @ right.mH)
            if triangle:
                side = offsets(gradient)
                gradient = pb.where(side < 0, 2 * gradient, pb.where(side == 0, gradient.real, 0))
            return (gradient,)

        return values, pull


def _in_field_of(like: Tensor, x: Tensor) -> Tensor:
    return x if is_complex(like.dtype) else x.real


def paired(left: Tensor, right: Tensor) -> Tensor:
    """The diagonal of `left.mH @ right`."""
    return pb.sum(left.conj() * right, axis=-2)
