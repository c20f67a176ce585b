"""Taking containers apart and putting them together. `pullback.tree` adds what needs tensors."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, Protocol, TypeAlias

from pullback.errors import ShapeError

NAMESPACE = "pullback"  # optree looks here for a registered class, and then in its global namespace
PyTree: TypeAlias = Any  # a leaf, or containers of leaves, nested to any depth
IsLeaf = Callable[[Any], bool] | None


class Structure(Protocol):
    """The containers of a pytree without its leaves. It is optree's `PyTreeSpec`, which is loaded late."""

    num_leaves: int

    def unflatten(self, leaves: Iterable[object], /) -> PyTree: ...
    def children(self) -> list[Structure]: ...
    def one_level(self) -> Structure: ...
    def flatten_up_to(self, tree: object, /) -> list[Any]: ...
    def __hash__(self) -> int: ...
    def is_leaf(self) -> bool: ...
    def accessors(self) -> list[Sequence[object]]: ...
    def walk(self, leaves: Iterable[object], visit: Callable[..., object], /) -> object: ...


@functools.cache
def optree() -> ModuleType:
    import optree

    return optree


def flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, and its hashable structure. None is an empty container.

    A container for which `is_leaf` is true counts as a leaf.
    """
    return optree().tree_flatten(tree, is_leaf, namespace=NAMESPACE)  # type: ignore[no-any-return]


def unflatten(structure: Structure, leaves: Iterable[Any]) -> PyTree:
    """The inverse of `flatten`."""
    return structure.unflatten(leaves)


def flatten_like(name: str, structure: Structure, tree: PyTree) -> list[Any]:
    """The parts of `tree` at the leaves of `structure`. `name` says, for an error, what `tree` is."""
    try:
        return structure.flatten_up_to(tree)
    except ValueError:
        raise ShapeError(f"{name} must have the structure {structure}; got {flatten(tree)[1]}") from None


def leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves of `tree`, with dict entries in order of key."""
    return flatten(tree, is_leaf)[0]


def structure(tree: PyTree, is_leaf: IsLeaf = None) -> Structure:
    """The containers of `tree` without its leaves: hashable, and what `unflatten` takes."""
    return flatten(tree, is_leaf)[1]


def map(f: Callable[..., Any], tree: PyTree, *rest: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """`tree` with `f` applied to each leaf, and to the matching leaves of `rest`."""
    first, structure = flatten(tree, is_leaf)
    others = [flatten_like("tree.map: each tree", structure, other) for other in rest]
    return structure.unflatten(builtins.map(f, first, *others))
