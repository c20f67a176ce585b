"""An op that runs a function on every slice of some tensors and adds up the results.

Its derivatives are the same op, with the function's own derivative in its place. So the backward pass
recomputes one slice at a time, and goes wherever the forward pass went.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pullback as pb
from pullback.einsum.family import family
from pullback.einsum.notation import Shape
from pullback.extend import ALL, BackendKind, MultiPrimitive, Spec, following, lazy

# A function is data, so that it can key a cache and travel to a worker.
Function = Callable[..., Sequence["pb.Tensor"]]
Cut = tuple[int | None, ...]  # for each axis of a tensor, the loop that it follows, or None if it stays whole
Mask = tuple[bool, ...]
Tangents = Sequence["pb.Tensor | None"]


def _chosen(values: Iterable[Any], mask: Mask) -> tuple[Any, ...]:
    return tuple(itertools.compress(values, mask))


def _partial(function: Function, values: Sequence[pb.Tensor], active: Mask) -> Function:
    """`function` of its `active` arguments alone."""

    def call(*changed: pb.Tensor) -> Sequence[pb.Tensor]:
        given = iter(changed)
        return tuple(function(*(next(given) if a else x for x, a in zip(values, active))))

    return call


@dataclass(frozen=True)
class _Pushed:
    """From a function's arguments and the `active` ones' tangents, to its results' tangents."""

    function: Function
    active: Mask

    def __call__(self, *values: pb.Tensor) -> Sequence[pb.Tensor]:
        xs, tangents = values[: len(self.active)], values[len(self.active) :]
        return tuple(pb.jvp(_partial(self.function, xs, self.active), _chosen(xs, self.active), tangents)[1])


@dataclass(frozen=True)
class _Pulled:
    """From a function's arguments and its results' cotangents, to the `active` arguments' cotangents."""

    function: Function
    active: Mask

    def __call__(self, *values: pb.Tensor) -> Sequence[pb.Tensor]:
        xs, cotangents = values[: len(self.active)], values[len(self.active) :]
        _, pull = pb.vjp(_partial(self.function, xs, self.active), *_chosen(xs, self.active))
        return tuple(pull(cotangents))


@dataclass(frozen=True)
class Slicing:
    """Loops of these `sizes`, and how they cut the function's arguments and results."""

    function: Function
    sizes: Shape
    inputs: tuple[Cut, ...]
    outputs: tuple[Cut, ...]

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    def results(self, operands: Sequence[Spec]) -> list[Spec]:
        """The specs of the whole results."""
        parts = [
            x.with_shape(n for n, i in zip(x.shape, cut) if i is None)
            for x, cut in zip(operands, self.inputs)
        ]
        specs = []
        for part, cut in zip(pb.make_program(self.function, *parts).output_specs, self.outputs):
            kept = iter(part.shape)
            specs.append(part.with_shape(next(kept) if i is None else self.sizes[i] for i in cut))
        return specs

    def total(self, operands: Sequence[pb.Tensor], first: pb.Tensor | int, count: int) -> Sequence[pb.Tensor]:
        """The sum over `count` slices from the `first` on, in order."""

        def step(number: pb.Tensor, sums: list[pb.Tensor]) -> list[pb.Tensor]:
            number = number + first
            at = [number // math.prod(self.sizes[i + 1 :]) % size for i, size in enumerate(self.sizes)]
            parts = self.function(*(_take(x, cut, at) for x, cut in zip(operands, self.inputs)))
            return [_add(*pair, at) for pair in zip(sums, parts, self.outputs)]

        with following(operands):
            zeros = [pb.zeros(y.shape, y.dtype) for y in self.results([x.spec for x in operands])]
            return pb.fori_loop(0, count, step, zeros)  # type: ignore[no-any-return]


def _take(x: pb.Tensor, cut: Cut, at: Sequence[pb.Tensor]) -> pb.Tensor:
    for axis, loop in reversed(list(enumerate(cut))):
        if loop is not None:
            x = pb.take(x, at[loop], axis=axis, mode="clip")
    return x


def _add(total: pb.Tensor, part: pb.Tensor, cut: Cut, at: Sequence[pb.Tensor]) -> pb.Tensor:
    """`total` with `part` added to one slice. As a selection, this is one pass that needs no indices."""
    shape = [n if loop is None else 1 for n, loop in zip(total.shape, cut)]
    added, inside = total + pb.reshape(part, shape), None
    for axis, loop in enumerate(cut):
        if loop is not None:
            here = pb.reshape(pb.arange(total.shape[axis]), (-1, *(1,) * (total.ndim - axis - 1))) == at[loop]
            inside = here if inside is None else inside & here
    return added if inside is None else pb.where(inside, added, total)


# (*operands, slicing, cluster). `cluster` is None, or what cluster.py runs the slices on.
sum_slices = family.add(MultiPrimitive("einsum.sum_slices", dtypes=ALL, compiled=True))
sum_slices.def_infer(lambda *operands, slicing, cluster: slicing.results(operands))


@sum_slices.def_jvp
def _jvp(tangents: Tangents, _: object, *operands: pb.Tensor, slicing: Slicing, cluster: Any) -> Tangents:
    active = tuple(t is not None for t in tangents)
    inputs = slicing.inputs + _chosen(slicing.inputs, active)
    pushed = replace(slicing, function=_Pushed(slicing.function, active), inputs=inputs)
    return sum_slices(*operands, *_chosen(tangents, active), slicing=pushed, cluster=cluster)


def _pull(
    active: Mask, operands: Sequence[pb.Tensor], cotangents: Tangents, *, slicing: Slicing, cluster: Any
) -> Tangents:
    with following([*operands, *cotangents]):
        specs = slicing.results([x.spec for x in operands]) if any(ct is None for ct in cotangents) else ()
        given = [
            pb.zeros(specs[i].shape, specs[i].dtype) if ct is None else ct for i, ct in enumerate(cotangents)
        ]
    inputs, outputs = slicing.inputs + slicing.outputs, _chosen(slicing.inputs, active)
    pulled = Slicing(_Pulled(slicing.function, active), slicing.sizes, inputs, outputs)
    found = iter(sum_slices(*operands, *given, slicing=pulled, cluster=cluster))
    return [next(found) if a else None for a in active]


@sum_slices.def_vjp
def _vjp(active: Mask, *operands: pb.Tensor, **params: Any) -> tuple[Sequence[pb.Tensor], Any]:
    return sum_slices(*operands, **params), functools.partial(_pull, active, operands, **params)


@sum_slices.def_transpose()
def _transpose(cotangents: Tangents, *operands: Any, **params: Any) -> Tangents:
    """Where it is applied to tangents it is linear in them, so its pullback is the same at any point."""
    with following([*operands, *cotangents]):
        at = [pb.zeros(x.shape, x.dtype) if isinstance(x, Spec) else x for x in operands]
    return _pull(tuple(isinstance(x, Spec) for x in operands), at, cotangents, **params)


@sum_slices.def_batch
def _batch(batched: Mask, *operands: pb.Tensor, slicing: Slicing, cluster: Any) -> Sequence[pb.Tensor]:
    """The batch is one more loop, so a slice takes no more memory than before."""
    loop, size = len(slicing.sizes), _chosen(operands, batched)[0].shape[0]
    inputs = tuple((loop, *cut) if b else cut for cut, b in zip(slicing.inputs, batched))
    outputs = tuple((loop, *cut) for cut in slicing.outputs)
    mapped = replace(slicing, sizes=(*slicing.sizes, size), inputs=inputs, outputs=outputs)
    return sum_slices(*operands, slicing=mapped, cluster=cluster)


def _locally(*operands: pb.Tensor, slicing: Slicing, cluster: Any) -> Any:
    return NotImplemented if cluster else slicing.total(operands, 0, slicing.count)


for _backend in BackendKind:
    family.decompose(sum_slices, _backend, _locally)
    family.implement(sum_slices, _backend, lazy(f"pullback.einsum.cluster:plan_{_backend.value}"))
