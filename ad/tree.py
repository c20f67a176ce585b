"""Pytrees: tuples, lists, dicts and other containers known to optree, with tensors as leaves."""

from __future__ import annotations

import builtins
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import pullback.arrays as xp
from pullback.core.tensor import Tensor
from pullback.errors import ShapeError

__all__ = ["flatten", "leaves", "map", "ravel", "unflatten"]


@functools.cache
def _optree() -> Any:
    import optree

    return optree


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of `tree`, and its hashable structure. None is an empty container."""
    return _optree().tree_flatten(tree)  # type: ignore[no-any-return]


def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    return structure.unflatten(leaves)


def flatten_like(name: str, structure: Any, tree: Any) -> list[Any]:
    """The parts of `tree` at the leaves of `structure`. `name` says, for an error, what `tree` is."""
    try:
        return structure.flatten_up_to(tree)  # type: ignore[no-any-return]
    except ValueError:
        raise ShapeError(f"{name} must have the structure {structure}; got {flatten(tree)[1]}") from None


def leaves(tree: Any) -> list[Any]:
    """The leaves of `tree`, with dict entries in order of key."""
    return flatten(tree)[0]


def map(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """`tree` with `f` applied to each leaf, and to the matching leaves of `rest`."""
    first, structure = flatten(tree)
    others = [flatten_like("tree.map: each tree", structure, other) for other in rest]
    return structure.unflatten(builtins.map(f, first, *others))


def ravel(tree: Any) -> tuple[Tensor, Callable[[Any], Any]]:
    """All leaves as one vector, and the function that turns such a vector back into the tree."""
    found, structure = flatten(tree)
    parts = [xp.asarray(leaf) for leaf in found]
    specs = [part.spec for part in parts]
    starts = [0, *itertools.accumulate(spec.size for spec in specs)]

    def unravel(vector: Any) -> Any:
        vector = xp.asarray(vector)
        if vector.shape != (starts[-1],):
            raise ShapeError(f"unravel: the vector must have shape ({starts[-1]},); got {vector.shape}")
        pieces = (vector[i : i + spec.size].reshape(spec.shape) for i, spec in zip(starts, specs))
        return structure.unflatten(
            (piece if spec.dtype.kind == "c" else piece.real).astype(spec.dtype)
            for piece, spec in zip(pieces, specs)
        )

    return xp.concat([part.reshape(-1) for part in parts]) if parts else xp.zeros(0), unravel
