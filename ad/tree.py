"""Pytrees: tuples, lists, dicts, named tuples and registered classes, with tensors as leaves."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import pullback.arrays as xp
from pullback.core.devices import following
from pullback.core.dtypes import is_complex
from pullback.core.pytrees import (
    NAMESPACE,
    IsLeaf,
    flatten,
    flatten_like as flatten_like,
    leaves,
    map,
    optree,
    structure,
    unflatten,
)
from pullback.core.tensor import Tensor
from pullback.errors import ArgumentError, DTypeError, ShapeError

__all__ = [
    "flatten",
    "keystr",
    "leaves",
    "map",
    "map_with_path",
    "ravel",
    "reduce",
    "register",
    "register_dataclass",
    "structure",
    "unflatten",
]

T = TypeVar("T")
_NO_INITIALIZER: Any = object()


def reduce(
    function: Callable[[T, Any], T], tree: Any, initializer: T = _NO_INITIALIZER, is_leaf: IsLeaf = None
) -> T:
    """`functools.reduce` over the leaves of `tree`."""
    found = leaves(tree, is_leaf)
    if initializer is not _NO_INITIALIZER:
        return functools.reduce(function, found, initializer)
    if not found:
        raise DTypeError("tree.reduce: the tree has no leaves; pass an initializer")
    first: T = found[0]
    return functools.reduce(function, found[1:], first)


def ravel(tree: Any) -> tuple[Tensor, Callable[[Any], Any]]:
    """All leaves as one vector, and the function that turns such a vector back into the tree."""
    found, containers = flatten(tree)
    with following(found):
        parts = [xp.asarray(leaf) for leaf in found]
    specs = [part.spec for part in parts]
    starts = [0, *itertools.accumulate(spec.size for spec in specs)]

    def unravel(vector: Any) -> Any:
        vector = xp.asarray(vector)
        if vector.shape != (starts[-1],):
            raise ShapeError(f"unravel: the vector must have shape ({starts[-1]},); got {vector.shape}")
        pieces = (vector[i : i + spec.size].reshape(spec.shape) for i, spec in zip(starts, specs))
        return containers.unflatten(
            (piece if is_complex(spec.dtype) else piece.real).astype(spec.dtype)
            for piece, spec in zip(pieces, specs)
        )

    return xp.concat([part.reshape(-1) for part in parts]) if parts else xp.zeros(0), unravel


# Paths, whose steps have JAX's field names


class DictKey(NamedTuple):
    key: Hashable

    def __str__(self) -> str:
        return f"[{self.key!r}]"


class SequenceKey(NamedTuple):
    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"


class GetAttrKey(NamedTuple):
    name: str

    def __str__(self) -> str:
        return f".{self.name}"


Step = DictKey | SequenceKey | GetAttrKey


def _step(entry: Any) -> Step:
    if isinstance(entry, optree().NamedTupleEntry):
        return GetAttrKey(entry.field)
    if isinstance(entry, optree().GetAttrEntry):
        return GetAttrKey(entry.name)
    return DictKey(entry.key) if isinstance(entry, optree().MappingEntry) else SequenceKey(entry.entry)


def map_with_path(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """`map`, with the way to each leaf as the first argument of `f`.

    A path is a tuple of steps. A step has `.key` for a dict, `.name` for a field, and otherwise `.idx`.
    """
    paths = (tuple(_step(entry) for entry in way) for way in structure(tree, is_leaf).accessors())
    return map(lambda *values: f(next(paths), *values), tree, *rest, is_leaf=is_leaf)


def keystr(path: Iterable[Step]) -> str:
    """A path of `map_with_path` as Python would write it, such as `['layers'][0].bias`."""
    return "".join(str(step) for step in path)


# Classes as containers


def _register(cls: type, split: Callable[..., Any], join: Callable[..., Any], entry: type) -> None:
    try:
        optree().register_pytree_node(cls, split, join, path_entry_type=entry, namespace=NAMESPACE)
    except ValueError:
        raise ArgumentError(f"tree.register: {cls.__name__} is a container already") from None


def register(
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[Any], Any]] | None = None,
    unflatten: Callable[[Any, Any], T] | None = None,
) -> type[T]:
    """Make instances of `cls` containers, for every transform. Also a class decorator.

    `flatten(x)` gives `(children, static)`, and `unflatten(static, children)` gives `x` again. `static`
    must be hashable and hold no tensor. They default to the class's `tree_flatten` and `tree_unflatten`.
    A class with those may list, as `tree_pattern`, the positions of integer children that a derivative keeps.
    """
    flatten = flatten or getattr(cls, "tree_flatten", None)
    unflatten = unflatten or getattr(cls, "tree_unflatten", None)
    if not (isinstance(cls, type) and flatten and unflatten):
        raise DTypeError(
            "tree.register: needs a class with flatten and unflatten functions, or with tree_flatten and "
            f"tree_unflatten methods; got {cls!r}. For a dataclass, use tree.register_dataclass"
        )
    _register(cls, flatten, unflatten, optree().FlattenedEntry)
    return cls


def register_dataclass(
    cls: type[T], data_fields: Sequence[str] | None = None, meta_fields: Sequence[str] | None = None
) -> type[T]:
    """Make a dataclass a container of its `data_fields`. Also a class decorator.

    `meta_fields` are static: `jit` compiles again when they change. By default they are the fields
    with `metadata={"static": True}`, and all the others are data.
    """
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        raise DTypeError(f"tree.register_dataclass: {cls!r} is not a dataclass; use tree.register")
    marked = {f.name: f.metadata.get("static", False) for f in dataclasses.fields(cls) if f.init}
    if meta_fields is None:
        meta_fields = [n for n in marked if (marked[n] if data_fields is None else n not in data_fields)]
    meta = tuple(meta_fields)
    data = tuple(name for name in marked if name not in meta) if data_fields is None else tuple(data_fields)
    if sorted(data + meta) != sorted(marked):
        raise ArgumentError(
            f"tree.register_dataclass: data_fields and meta_fields must name each of {list(marked)} once; "
            f"got {list(data)} and {list(meta)}"
        )

    def split(x: T) -> tuple[list[Any], object, tuple[str, ...]]:
        static = tuple(getattr(x, name) for name in meta)
        kinds = tuple(type(value) for value in static)  # so that 1, 1.0 and True compile apart
        return [getattr(x, name) for name in data], (static, kinds), data

    def join(metadata: tuple[Sequence[Any], Hashable], children: Iterable[Any]) -> T:
        return cls(**dict(zip(data, children)), **dict(zip(meta, metadata[0])))

    _register(cls, split, join, optree().GetAttrEntry)
    return cls
