"""Jacobians and Hessians, from `jvp`, `vjp` and `vmap`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import pullback.tree as tree
from pullback.core.devices import following
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError
from pullback.ops import views
from pullback.transforms import boundary
from pullback.transforms.batching import vmap
from pullback.transforms.forward import jvp
from pullback.transforms.reverse import grad, vjp

P = ParamSpec("P")
Argnums = int | Sequence[int]


def _starts(tensors: Sequence[Tensor]) -> list[int]:
    return [0, *itertools.accumulate(x.size for x in tensors)]


def _basis(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The unit vectors of the space of all `tensors` together, stacked along a first axis."""
    *starts, total = _starts(tensors)
    rows = views.iota(size=total).reshape(total, 1)
    return [
        (rows == views.iota(size=x.size) + start).astype(x.dtype).reshape(total, *x.shape)
        for x, start in zip(tensors, starts)
    ]


def _check(name: str, what: str, values: Any, kinds: str, way_out: str) -> None:
    for x in tree.leaves(values):
        if x.dtype.kind not in kinds:
            wanted = {"f": "real floating", "c": "complex", "fc": "floating or complex"}[kinds]
            raise DTypeError(f"{name}: {what} must be {wanted}; got {x.dtype}. {way_out}")


def _jacobian(
    name: str, blocks: Callable[..., Any], fun: Callable[P, Any], argnums: Argnums, has_aux: bool
) -> Callable[P, Any]:
    """`blocks(f, xs)` gives the results of `f`, their derivatives in each of `xs`, and the extra."""

    @functools.wraps(fun)
    def differentiated(*args: P.args, **kwargs: P.kwargs) -> Any:
        f, primals = boundary.select(name, fun, argnums, args, kwargs)
        single = isinstance(argnums, int)
        with following(tree.leaves((args, kwargs))):
            xs, inputs = boundary.flatten(name, primals[0] if single else primals)

            def paired(*xs: Tensor) -> tuple[Any, Any]:
                given = inputs.unflatten(xs)
                return boundary.split_aux(name, f(given) if single else f(*given), has_aux)

            outputs, rows, aux = blocks(paired, xs)
            jacobian = outputs.unflatten([boundary.unflatten(inputs, row) for row in rows])
        return (jacobian, aux) if has_aux else jacobian

    return differentiated


def jacfwd(
    fun: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, Any]:
    """The Jacobian of `fun` in the arguments at `argnums`, by forward mode: best for few inputs.

    Each leaf of the result becomes a pytree like the arguments, of shapes `(*y.shape, *x.shape)`.
    """

    def blocks(f: Callable[..., Any], xs: list[Tensor]) -> Any:
        way_out = "Convert them with astype; complex ones need holomorphic=True, or jacrev"
        _check("jacfwd", "arguments", xs, "c" if holomorphic else "f", way_out)
        extra = []

        def column(*ts: Tensor) -> Any:
            _, tangent, aux = jvp(f, xs, ts, has_aux=True)
            extra.append(aux)  # computed from the primals alone, so it has no batch axis
            return tangent

        ts, outputs = tree.flatten(vmap(column, out_axes=-1)(*_basis(xs)))
        if holomorphic:
            _check("jacfwd", "results", ts, "c", "A real result is not holomorphic; use jacrev")
        spans = list(zip(xs, _starts(xs)))
        rows = [[t[..., i : i + x.size].reshape((*t.shape[:-1], *x.shape)) for x, i in spans] for t in ts]
        return outputs, rows, extra[0]

    return _jacobian("jacfwd", blocks, fun, argnums, has_aux)


def jacrev(
    fun: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[P, Any]:
    """As `jacfwd`, by reverse mode: best for few outputs. Each row is the `grad` of one output."""

    def blocks(f: Callable[..., Any], xs: list[Tensor]) -> Any:
        if holomorphic or not allow_int:
            _check("jacrev", "arguments", xs, "c" if holomorphic else "fc", "Convert them with astype")
        value, pull, aux = vjp(f, *xs, has_aux=True)
        ys, outputs = tree.flatten(value)
        way_out = "Complex ones need holomorphic=True, or jacfwd; others go with has_aux=True"
        _check("jacrev", "results", ys, "c" if holomorphic else "f", way_out)
        with following(ys):
            cts = vmap(pull)(outputs.unflatten(_basis(ys))) if ys else ()
        cts = [ct.conj() for ct in cts] if holomorphic else cts
        spans = list(zip(ys, _starts(ys)))
        rows = [[ct[i : i + y.size].reshape((*y.shape, *ct.shape[1:])) for ct in cts] for y, i in spans]
        return outputs, rows, aux

    return _jacobian("jacrev", blocks, fun, argnums, has_aux)


def hessian(
    fun: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, Any]:
    """The second derivatives of `fun`, as `jacfwd` of `jacrev`."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)


def hvp(fun: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """The Hessian of the real scalar `fun(*primals)` times `tangents`, without forming it.

    Both are tuples with an entry per argument, as for `jvp`. The result is like the argument if there is
    one, and a tuple if there are several. A lone argument that is not a tuple or a list needs no tuple.
    """
    if not isinstance(primals, tuple | list):
        primals, tangents = (primals,), (tangents,)
    return jvp(grad(fun, tuple(range(len(primals))) if len(primals) > 1 else 0), primals, tangents)[1]
