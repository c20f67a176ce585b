"""The op behind `solve_ivp`, and the ways in which it is differentiated.

Reverse mode through the loop keeps a few checkpoints and computes the rest again. But if only a few numbers
are being differentiated, it is cheaper to carry the whole Jacobian forwards: that is one plain loop, and
stores nothing. The op remembers the `vmap`s around it, so that it counts the numbers of one example.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pullback as pb
from pullback import Tensor
from pullback.extend import (
    INEXACT,
    Family,
    HigherOrderPrimitive,
    Spec,
    is_complex,
    merge,
    partition,
    ravel_real,
)
from pullback.integrate.stepping import OWN, Changes, Problem, Settings, Tensors, integrate

Tangents = Sequence[Tensor | None]

_FEW = 12  # real numbers, up to which their Jacobian costs no more than a backward pass
_REGISTERS = 16  # entries of the Jacobian in one pass, up to which an example of a batch fits a thread
_GOLDEN_ANGLE = math.pi * (3 - 5**0.5)  # its multiples have no period


class Mapping(NamedTuple):
    size: int
    batched: tuple[bool, ...]


family = Family("integrate")
# (*problem, *consts, field, settings, mappings) -> (ys, steps). The first mapping is the innermost. `steps`
# is negative after a failure.
flow = family.add(
    HigherOrderPrimitive("integrate.flow", holds=["field"], runs=lambda **_: None, dtypes=INEXACT)
)


def _mapped(f: Callable[..., Any], mappings: Sequence[Mapping]) -> Callable[..., Any]:
    for size, batched in mappings:
        f = pb.vmap(f, tuple(0 if b else None for b in batched), axis_size=size)
    return f


def _example(operands: Sequence[Spec | Tensor], mappings: Sequence[Mapping]) -> list[Spec]:
    return [Spec(x.shape[sum(m.batched[i] for m in mappings) :], x.dtype) for i, x in enumerate(operands)]


def _disturbance(number: int, x: Tensor) -> Tensor:
    """A change of `x` that favours no direction, and is not small because `x` is."""
    angle = (_GOLDEN_ANGLE * (pb.arange(x.size) + 7 * number + 1.0) ** 2).reshape(x.shape)
    wave = pb.exp(1j * angle) if is_complex(x.dtype) else 0.5 + pb.cos(angle)
    return (wave * (1 + pb.where(pb.isfinite(x), abs(x), 0))).astype(x.dtype)


@pb.custom_jvp
def _differentiated(*_: Tensor) -> Tensor:
    """0, but 1 under a transform that differentiates any operand, even in a staged program."""
    return pb.zeros(())


_differentiated.defjvp(lambda *_: (pb.ones(()), pb.zeros(())))


def _changes(operands: Tensors, active: Sequence[bool]) -> Callable[[Sequence[bool], list[Tensor]], Changes]:
    return functools.partial(Changes, timed=any(active[1:OWN]), again=_differentiated(*operands) > 0)


def _probed(
    field: pb.Program,
    settings: Settings,
    mappings: Sequence[Mapping],
    operands: Tensors,
    active: Sequence[bool],
) -> Callable[[Tensors], Tensor]:
    """The states as a function of the `active` operands, on steps that suit its derivatives.

    They are chosen for one change of all those operands but the times, which stands for every other change.
    """
    probed = [a and not 0 < i < OWN for i, a in enumerate(active)]
    probed[0] |= not any(probed)
    changes = _changes(operands, active)

    def solve(*example: Tensor) -> Tensor:
        xs = pb.stop_gradient(partition(example, probed).marked)
        tangents = [_disturbance(number, x)[None] for number, x in enumerate(xs)]
        return integrate(field, settings, example, changes(probed, tangents)).ys

    return lambda xs: _mapped(solve, mappings)(*merge(xs, active, partition(operands, active).rest))


def _by_jacobian(
    field: pb.Program,
    settings: Settings,
    mappings: Sequence[Mapping],
    operands: Tensors,
    active: Sequence[bool],
) -> Callable[[Tensors], Tensor]:
    """The derivative of the states, as a linear function of the `active` operands' tangents."""
    changes = _changes(operands, active)

    def jacobian(*example: Tensor) -> Tensor:
        vector, unravel = ravel_real(partition(example, active).marked)
        identity, fitting = pb.eye(vector.size, dtype=vector.dtype), _REGISTERS // max(example[0].size, 1)
        passes = -(-vector.size // fitting) if mappings and fitting > 1 else 1
        groups = (changes(active, pb.vmap(unravel)(rows)) for rows in pb.array_split(identity, passes))
        parts: list[Any] = [integrate(field, settings, example, group).responses for group in groups]
        return pb.concat(parts, axis=1)

    def product(responses: Tensor, *tangents: Tensor) -> Tensor:
        return pb.sum(pb.moveaxis(responses, 1, -1) * ravel_real(tangents)[0], axis=-1).astype(
            responses.dtype
        )

    of_product = [Mapping(size, (True, *partition(batched, active).marked)) for size, batched in mappings]
    matrix = _mapped(jacobian, mappings)(*operands)
    return lambda tangents: _mapped(product, of_product)(matrix, *tangents)


@flow.def_infer
def _infer(*operands: Spec, mappings: tuple[Mapping, ...], **_: Any) -> tuple[Spec, Spec]:
    p, batch = Problem(*_example(operands, mappings)[:OWN]), [m.size for m in mappings[::-1]]  # type: ignore[arg-type]
    return Spec((*batch, max(p.t_eval.size, 1), *p.y0.shape), p.y0.dtype), Spec(batch, pb.int64)


@flow.def_decomposition
def _run(*operands: Tensor, field: pb.Program, settings: Settings, mappings: tuple[Mapping, ...]) -> Any:
    return _mapped(lambda *example: integrate(field, settings, example)[:2], mappings)(*operands)


@flow.def_batch
def _batch(batched: Sequence[bool], *operands: Tensor, mappings: tuple[Mapping, ...], **params: Any) -> Any:
    size = len(partition(operands, batched).marked[0])
    return flow(*operands, mappings=(*mappings, Mapping(size, tuple(batched))), **params)


@flow.def_jvp
def _jvp(tangents: Tangents, _: Any, *operands: Tensor, **params: Any) -> Tangents:
    active = [t is not None for t in tangents]
    xs, ts = partition(operands, active).marked, partition(tangents, active).marked
    return pb.jvp(_probed(operands=operands, active=active, **params), (xs,), (ts,))[1], None


@flow.def_vjp
def _vjp(
    active: Sequence[bool], *operands: Tensor, **params: Any
) -> tuple[Any, Callable[[Tangents], Tangents]]:
    def pull(cotangents: Tangents) -> Tangents:
        if cotangents[0] is None:
            return [None] * len(operands)
        specs = partition(_example(operands, params["mappings"]), active).marked
        few = 0 < sum(x.size * (1 + is_complex(x.dtype)) for x in specs) <= _FEW
        f = (_by_jacobian if few else _probed)(operands=operands, active=active, **params)
        xs = [pb.zeros_like(x) if few else x for x in partition(operands, active).marked]
        return merge(pb.vjp(f, xs)[1](cotangents[0])[0], active)

    return flow(*operands, **params), pull
