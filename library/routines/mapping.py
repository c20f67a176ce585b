"""Applying a function to each element or line. All of it is `vmap`, so the function is called once."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

import pullback as pb
from pullback import Tensor
from pullback.extend import ArrayLike, as_axis, as_shape, broadcast_shapes, transformed
from pullback.routines.arguments import routine, tensor

__all__ = ["apply_along_axis", "apply_over_axes", "vectorize"]

Function = Callable[..., Any]
_CORE = r"\((?:\w+(?:,\w+)*)?\)"


class _Signature(NamedTuple):
    """The names of the core axes of each argument and of each result."""

    inputs: list[list[str]]
    outputs: list[list[str]]


def _parsed(signature: str) -> _Signature:
    text = re.sub(r"\s", "", signature)
    if not re.fullmatch(f"{_CORE}(,{_CORE})*->{_CORE}(,{_CORE})*", text):
        raise pb.ArgumentError(f"vectorize: {signature!r} is not a signature such as '(m,n),(n)->(m)'")
    return _Signature(
        *([re.findall(r"\w+", c) for c in re.findall(_CORE, side)] for side in text.split("->"))
    )


def _match(what: str, tensors: Sequence[Tensor], cores: list[list[str]], sizes: dict[str, int]) -> None:
    """Check the last axes of `tensors` against their names, and note the size of each new name."""
    if len(tensors) != len(cores):
        raise pb.ShapeError(f"vectorize: the signature has {len(cores)} {what}s; got {len(tensors)}")
    for x, names in zip(tensors, cores):
        fits = x.ndim >= len(names) if what == "argument" else x.ndim == len(names)
        if not fits or any(sizes.setdefault(n, size) != size for n, size in zip(names[::-1], x.shape[::-1])):
            raise pb.ShapeError(
                f"vectorize: the {what} {x.spec} does not fit ({','.join(names)}) with {sizes}"
            )


def _mapped(f: Function, tensors: Sequence[Tensor], ranks: Sequence[int]) -> Any:
    """`f` over all but the last `ranks` axes. An axis that broadcasts is not mapped, and never copied."""
    batches = [x.shape[: x.ndim - rank] for x, rank in zip(tensors, ranks)]
    shape = broadcast_shapes("vectorize", *batches)
    varies = [[m == n for m, n in zip((1,) * (len(shape) - len(b)) + b, shape)] for b in batches]
    for axis in reversed(range(len(shape))):
        f = pb.vmap(f, tuple(0 if flags[axis] else None for flags in varies))
    kept = ([n for n, flag in zip(shape, flags) if flag] for flags in varies)
    return f(*(x.reshape((*front, *x.shape[len(b) :])) for x, front, b in zip(tensors, kept, batches)))


def vectorize(
    pyfunc: Function | None = None,
    otypes: Sequence[DTypeLike] | None = None,
    doc: str | None = None,
    excluded: Collection[int | str] | None = None,
    cache: bool = False,
    signature: str | None = None,
) -> Function:
    """`pyfunc` of scalars, made to broadcast over tensors. Without `pyfunc`, a decorator.

    A `signature` such as "(m,n),(n)->(m)" gives it core axes. `excluded` holds the positions and names of
    arguments that are passed as they are. As under `vmap`, use `where` or `cond` to branch on values.
    """
    options: dict[str, Any] = {"otypes": otypes, "doc": doc, "excluded": excluded, "signature": signature}
    if pyfunc is None:
        return functools.partial(vectorize, **options)
    cores = None if signature is None else _parsed(signature)

    @routine
    @functools.wraps(pyfunc)
    def vectorized(*args: object, **kwargs: object) -> Any:
        given: dict[int | str, object] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        keys = [key for key, value in given.items() if key not in (excluded or ()) and value is not None]
        tensors, sizes = [tensor(given[key]) for key in keys], dict[str, int]()
        inputs = cores.inputs if cores else [[] for _ in keys]
        _match("argument", tensors, inputs, sizes)

        def call(*values: Tensor) -> Tensor | tuple[Tensor, ...]:
            now = given | dict(zip(keys, values))
            result = pyfunc(*(now[i] for i in range(len(args))), **{key: now[key] for key in kwargs})
            results = [pb.asarray(y) for y in (result if isinstance(result, tuple) else [result])]
            if cores:
                _match("result", results, cores.outputs, sizes)
            if otypes is not None:
                if len(otypes) != len(results):
                    raise pb.ArgumentError(f"vectorize: otypes needs {len(results)} dtypes; got {otypes!r}")
                results = [y.astype(dtype) for y, dtype in zip(results, otypes)]
            return tuple(results) if isinstance(result, tuple) else results[0]

        return _mapped(call, tensors, [len(names) for names in inputs])

    result = transformed(vectorized, vectorize, pyfunc, **options)
    result.__doc__ = doc or pyfunc.__doc__
    return result


@routine
def apply_along_axis(func1d: Function, axis: int, arr: ArrayLike, *args: object, **kwargs: object) -> Tensor:
    """`func1d` of each line along `axis`. The axes of its result take that axis's place."""
    x = tensor(arr)
    axis = as_axis("apply_along_axis", axis, x.ndim)
    y = _mapped(lambda line: pb.asarray(func1d(line, *args, **kwargs)), [pb.moveaxis(x, axis, -1)], [1])
    new = range(x.ndim - 1, y.ndim)
    return pb.moveaxis(y, new, range(axis, axis + len(new)))


@routine
def apply_over_axes(
    func: Callable[[Tensor, int], ArrayLike], a: ArrayLike, axes: int | Sequence[int]
) -> Tensor:
    """`func(x, axis)` for each of `axes` in turn. An axis that it removes is put back with size 1."""
    x = tensor(a)
    for given in as_shape("apply_over_axes", axes):
        axis = as_axis("apply_over_axes", given, x.ndim)
        y = tensor(func(x, axis))
        if x.ndim - y.ndim not in (0, 1):
            raise pb.ShapeError(
                f"apply_over_axes: func may remove one axis of {x.spec} at most; got {y.spec}"
            )
        x = y if y.ndim == x.ndim else pb.expand_dims(y, axis)
    return x
