"""What every transform does with the values that enter and leave it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import numpy as np

import pullback.arrays as xp
import pullback.tree as tree
from pullback.arrays.promotion import fitted, operand
from pullback.core.devices import following, resolve
from pullback.core.dtypes import OF_PYTHON, is_differentiable
from pullback.core.failure import Failure
from pullback.core.pytrees import PyTree, Structure
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor, Trace
from pullback.errors import ArgumentError, DerivativeWarning, DTypeError, ShapeError
from pullback.ops import views
from pullback.ops.transfer import place

_is_dict = dict.__instancecheck__  # `jit` asks this of every node at every call
running: set[int] = set()  # the levels of the `Transform`s that are open, in any thread
newest_leaf = 0  # a level from when the last `requires_grad` tensor was made


class Transform(Trace):
    """A trace that hands its tracers to the user's function."""

    def __enter__(self) -> Self:
        running.add(self.level)
        return self

    def __exit__(self, *_: object) -> None:
        running.discard(self.level)
        self.closed = True


class MismatchError(ShapeError, DTypeError):
    """JAX raises TypeError here, and NumPy users expect ValueError."""


def as_tensor(name: str, leaf: object) -> Tensor:
    """A leaf of an argument or a result. A Python number stays weak, and goes to any device."""
    if isinstance(leaf, Tensor):
        return leaf
    if type(leaf) in OF_PYTHON:
        return operand(leaf).weakened()
    if isinstance(leaf, np.ndarray):
        return xp.asarray(leaf)
    if isinstance(leaf, np.generic | int | float | complex):
        return operand(leaf)
    raise DTypeError(
        f"{name}: arguments and results must be tensors, arrays, numbers or containers of them; got a "
        f"{type(leaf).__name__}. Close over it, or make it static"
    )


def is_huge(leaf: object) -> bool:
    """Whether it is a Python int that no weak tensor can stand for."""
    return type(leaf) is int and leaf.bit_length() > 63


def as_arguments(name: str, values: PyTree) -> PyTree:
    """A pytree with its leaves as tensors, for a function that is called at once."""
    return tree.map(lambda leaf: leaf if is_huge(leaf) else as_tensor(name, leaf), values)


def warn_if_constant(name: str, primals: Sequence[Tensor]) -> None:
    if primals and not any(is_differentiable(x.dtype) for x in primals):
        message = (
            f"{name}: integers have no derivative, so it is zero; write 1.0 for 1, or convert with astype"
        )
        Failure(DerivativeWarning, message).report(0)


def flatten(name: str, values: PyTree) -> tuple[list[Tensor], Structure]:
    """The leaves of a pytree as tensors, and its structure."""
    leaves, structure = tree.flatten(values)
    return [as_tensor(name, leaf) for leaf in leaves], structure


def flatten_with_key_orders(values: PyTree) -> tuple[list[Any], Structure, list[tuple[Hashable, ...]]]:
    """The leaves of a pytree, its structure, and the keys of each dict in the order that this ignores."""
    nodes: list[object] = []
    leaves, structure = tree.flatten(values, is_leaf=nodes.append)  # type: ignore[arg-type]
    return leaves, structure, [*map(tuple, filter(_is_dict, nodes))]  # type: ignore[arg-type]


def unflatten(structure: Structure, tensors: Sequence[Tensor]) -> PyTree:
    """A pytree of results, with those that have no device yet put on the default one."""
    return structure.unflatten([x if x.engine else place(x, resolve()) for x in tensors])


def matching(name: str, structure: Structure, values: PyTree, specs: Sequence[Spec]) -> list[Tensor]:
    """The leaves of `values`, which must have the given structure and specs."""
    tensors = []
    for leaf, spec in zip(tree.flatten_like(name, structure, values), specs, strict=True):
        x = as_tensor(name, leaf)
        if x.weak and np.can_cast(x.dtype, spec.dtype, "same_kind"):
            x = fitted(name, x, spec.dtype)
        if x.spec is not spec:
            error = ShapeError if x.shape != spec.shape else DTypeError
            raise error(f"{name} must be {spec}; got {x.spec}. Reshape it, or convert it with astype")
        tensors.append(x)
    return tensors


def or_zeros(value: Tensor | None, spec: Spec) -> Tensor:
    return views.zeros(spec) if value is None else value


def pattern_positions(structure: Structure) -> set[int]:
    """Of the leaves that only say where others belong. A container lists such children as `tree_pattern`."""
    numbered = structure.unflatten(range(structure.num_leaves))
    nodes = tree.leaves(numbered, lambda node: hasattr(node, "tree_pattern"))
    return {node.tree_flatten()[0][i] for node in nodes for i in getattr(node, "tree_pattern", ())}


def derivative(structure: Structure, values: Sequence[Tensor], changes: Sequence[Tensor | None]) -> PyTree:
    """The pytree of the `changes` of `values`. None is zero, but a pattern stays what it is."""
    found: list[Any] = list(changes)
    if absent := [i for i, change in enumerate(found) if change is None]:
        patterns = (
            () if all(is_differentiable(values[i].dtype) for i in absent) else pattern_positions(structure)
        )
        for i in absent:
            with following([values[i]]):
                found[i] = values[i] if i in patterns else views.zeros(values[i].spec)
    return unflatten(structure, found)


def split_aux(name: str, result: PyTree, has_aux: bool) -> tuple[PyTree, PyTree]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise DTypeError(f"{name}: with has_aux=True the function must return a pair (result, aux)")
    return result[0], result[1]


def select(
    name: str,
    f: Callable[..., Any],
    argnums: int | Sequence[int],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`f` as a function of the arguments at `argnums` alone, and those arguments."""
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    positions = [i % len(args) for i in numbers if -len(args) <= i < len(args)]
    if len(set(positions)) != len(numbers):
        raise ArgumentError(
            f"{name}: argnums={argnums} must name distinct ones of {len(args)} positional arguments"
        )

    def partial(*values: PyTree) -> PyTree:
        full = list(args)
        for i, value in zip(positions, values):
            full[i] = value
        return f(*full, **kwargs)

    return partial, tuple(args[i] for i in positions)
