"""The matrix exponential, by scaling and squaring. Each matrix gets as many squarings as its norm needs."""

from __future__ import annotations

import math

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import Primitive, add_tangents
from pullback.linalg.algebra import diagonal_of, eps, identity, largest, row, times_power_of_two
from pullback.linalg.arguments import ArrayLike, matrices
from pullback.linalg.declarations import Tangents, public, rule_op

_expm = rule_op("expm", 2)


def _log_size(a: Tensor) -> Tensor:
    """log2 of the largest entry of each matrix, or 0 if that is zero or not finite."""
    size = pb.log2(largest(a, (-2, -1)))
    return pb.where(pb.isfinite(size), size, 0)


def _scaled_powers(a: Tensor) -> tuple[list[Tensor], Tensor]:
    """The first four powers of `a / 2**count`, and a `count` after which its Taylor series falls as 1 / k!.

    The series is bounded by the roots of the norms of high powers, as Al-Mohy and Higham showed. These can
    be far below the norm of `a`, and each needless squaring would cost accuracy.
    """
    safe = np.finfo(a.dtype).maxexp // 4 - a.shape[-1].bit_length() - 1  # a fourth power cannot overflow
    first = pb.maximum(pb.ceil(_log_size(a)) - safe, 0)
    x = times_power_of_two(a, -first)
    square = x @ x
    powers = [x, square, square @ x, square @ square]
    roots = [pb.log2(largest(pb.sum(abs(powers[k - 1]), axis=-2, keepdims=True))) / k for k in (3, 4)]
    more = pb.ceil(pb.maximum(*roots))
    more = pb.where(pb.isfinite(more) & (more > 0), more, 0)
    return [times_power_of_two(power, -k * more) for k, power in enumerate(powers, 1)], first + more


def _taylor_minus_one(powers: list[Tensor]) -> Tensor:
    """exp(x) - 1 to rounding, by Horner's rule in the fourth power."""
    total = None
    for start in reversed(range(0, 20 if eps(powers[0]) < 1e-10 else 12, 4)):
        terms = [power * (1 / math.factorial(start + k)) for k, power in enumerate(powers, 1)]
        total = add_tangents(None if total is None else powers[-1] @ total, *reversed(terms))
    assert total is not None
    return total


@_expm.def_decomposition
def _expm_value(a: Tensor) -> Tensor:
    """The iterate is diag(ones) + rest, so that entries near 1 and entries near 0 both keep their digits."""
    if not a.size:
        return a
    powers, count = _scaled_powers(a)
    eye = identity(a)

    def square(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        ones, rest, left = state
        decayed = ones * (abs(1 + row(diagonal_of(rest))) < 0.5)
        ones, rest = ones - decayed, rest + decayed * eye
        return ones, pb.where(left > 0, rest @ rest + (ones + ones.mT) * rest, rest), left - 1

    start = pb.ones_like(row(diagonal_of(a)).real), _taylor_minus_one(powers), count
    ones, rest, _ = pb.while_loop(lambda state: pb.any(state[2] > 0), square, start)
    return pb.add(rest, ones * eye)


def define_frechet(function: Primitive, frechet: Primitive) -> None:
    """Give an analytic matrix function its derivatives, through the op `frechet(a, e)`: its slope along e."""

    @frechet.def_decomposition
    def value(a: Tensor, e: Tensor) -> Tensor:
        """The upper right block of the function of [[a, e], [0, a]], with `e` scaled to cause no work."""
        n, exponent = a.shape[-1], pb.ceil(_log_size(e)) + a.shape[-1].bit_length()
        top = pb.concat([a, times_power_of_two(e, -exponent)], axis=-1)
        block = pb.concat([top, pb.concat([pb.zeros_like(a), a], axis=-1)], axis=-2)
        return times_power_of_two(function(block)[..., :n, n:], exponent)

    @frechet.def_jvp
    def jvp(tangents: Tangents, y: Tensor, a: Tensor, e: Tensor) -> Tensor | None:
        """The slope is linear in e, and in a it is a block of the function itself."""
        da, de = tangents
        bend = None if da is None else pb.jvp(lambda x: value(x, e), (a,), (da,))[1]
        return add_tangents(bend, None if de is None else frechet(a, de))

    # The slope is a sum of terms p e q that is unchanged when p and q trade places, which gives its adjoint.
    frechet.def_transpose(1)(lambda ct, a, e: frechet(a, ct.mH).mH)
    frechet.def_infer(lambda a, e: a)
    function.def_jvp(lambda tangents, y, a: frechet(a, tangents[0]))
    function.def_infer(lambda a: a)


define_frechet(_expm, rule_op("expm_frechet", 2, 2))


@public
def expm(A: ArrayLike) -> Tensor:
    """The exponential of each matrix."""
    return _expm(matrices("expm", A, square=True))
