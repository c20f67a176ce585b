"""What the routines share: their family, the device that they work on, and checks of arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

import pullback as pb
from pullback import Tensor
from pullback.extend import (
    ArrayLike,
    Failure,
    Family,
    as_axis,
    following,
    fusing,
    guard,
    is_bool,
    is_integer,
    is_staging,
    operand,
)

family = Family("routines")

P = ParamSpec("P")
R = TypeVar("R")


def _arrays(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        if isinstance(value, Tensor | np.ndarray):
            yield value
        elif isinstance(value, list | tuple):
            yield from _arrays(value)
        elif isinstance(value, slice):
            yield from _arrays((value.start, value.stop))


def routine(function: Callable[P, R]) -> Callable[P, R]:
    """Make the tensors that `function` creates go to the device of its arguments, and fuse hot calls."""

    @functools.wraps(function)
    def placed(*args: P.args, **kwargs: P.kwargs) -> R:
        arrays = list(_arrays((*args, *kwargs.values())))
        only_numpy = arrays and not is_staging() and not any(isinstance(x, Tensor) for x in arrays)
        with pb.default_device("cpu") if only_numpy else following(arrays):
            return function(*args, **kwargs)

    return fusing()(placed)


def tensor(x: ArrayLike) -> Tensor:
    """`x` as a tensor that has a device and a dtype of its own. A NumPy array stays on the CPU."""
    return pb.asarray(operand(x))


def vector(name: str, what: str, x: ArrayLike) -> Tensor:
    """`x` as a tensor with one axis."""
    y = tensor(x)
    if y.ndim != 1:
        raise pb.ShapeError(f"{name}: {what} must be a vector; got {y.spec}. Use ravel, or vmap for many")
    return y


def integers(name: str, what: str, x: ArrayLike) -> Tensor:
    """`x` as int64. A NumPy array goes to the device of the routine's other arguments."""
    y = pb.asarray(x)
    if y.size and not (is_integer(y.dtype) or is_bool(y.dtype)):
        raise pb.DTypeError(f"{name}: {what} must be integers; got {y.dtype}. Convert them with astype")
    return y.astype(pb.int64)


def flat_or_along(name: str, x: ArrayLike, axis: int | None) -> tuple[Tensor, int]:
    """`x` and `axis` counted from the front; if `axis` is None, the flattened `x` and 0."""
    y = tensor(x)
    return (y.ravel(), 0) if axis is None else (y, as_axis(name, axis, y.ndim))


def on_host(name: str, x: ArrayLike) -> NDArray[np.generic]:
    """The values of `x`, which the function `name` needs now. It raises under `jit` and `vmap`."""
    return np.asarray(x.concrete(name).to_device("cpu") if isinstance(x, Tensor) else x)


def checked(x: Tensor, bad: Tensor, message: str, error: type[Exception] = pb.ArgumentError) -> Tensor:
    """`x`, after raising if any of `bad` is true. It never waits for a device."""
    return guard(x, pb.any(bad), Failure(error, message))


def one_of(name: str, what: str, value: object, choices: Iterable[object]) -> None:
    """Raise unless `value` is among `choices`."""
    if value not in (choices := list(choices)):
        raise pb.ArgumentError(
            f"{name}: {what} must be one of {', '.join(map(repr, choices))}; got {value!r}"
        )
