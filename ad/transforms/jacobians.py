"""Jacobians and Hessians, from `jvp`, `vjp` and `vmap`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import pullback.arrays as xp
import pullback.tree as tree
from pullback.arrays.promotion import inexact
from pullback.core.devices import following
from pullback.core.dtypes import COMPLEX, FLOAT, INEXACT, DType, is_complex
from pullback.core.pytrees import PyTree
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError
from pullback.ops import scalar, views
from pullback.transforms import boundary
from pullback.transforms.batching import vmap
from pullback.transforms.forward import jvp
from pullback.transforms.reverse import grad, tree_vjp
from pullback.transforms.wrappers import transformed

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


def _check(name: str, what: str, values: PyTree, dtypes: Sequence[DType], way_out: str) -> None:
    for x in tree.leaves(values):
        if x.dtype not in dtypes:
            wanted = {FLOAT: "real floating", COMPLEX: "complex", INEXACT: "floating or complex"}[
                tuple(dtypes)
            ]
            raise DTypeError(f"{name}: {what} must be {wanted}; got {x.dtype}. {way_out}")


def _as_reals(x: Tensor) -> Tensor:
    """A complex tensor as a real one, with its two parts along a new last axis."""
    return xp.stack([x.real, x.imag], axis=-1) if is_complex(x.dtype) else x


def _from_reals(parts: Tensor, axis: int) -> Tensor:
    real, imag = xp.unstack(parts, axis=axis)
    return scalar.complex(real, imag)


def _jacobian(
    name: str, blocks: Callable[..., Any], fun: Callable[P, Any], argnums: Argnums, has_aux: bool
) -> Callable[P, PyTree]:
    """`blocks(f, xs)` gives the results of `f`, their derivatives in each of `xs`, and the extra."""

    def differentiated(*args: P.args, **kwargs: P.kwargs) -> PyTree:
        f, primals = boundary.select(name, fun, argnums, args, kwargs)
        single = isinstance(argnums, int)
        with following(tree.leaves((args, kwargs))):
            xs, inputs = boundary.flatten(name, primals[0] if single else primals)

            def paired(*xs: Tensor) -> tuple[PyTree, PyTree]:
                given = inputs.unflatten(xs)
                return boundary.split_aux(name, f(given) if single else f(*given), has_aux)

            outputs, rows, aux = blocks(paired, xs)
            jacobian = outputs.unflatten([boundary.unflatten(inputs, row) for row in rows])
        return (jacobian, aux) if has_aux else jacobian

    return differentiated


def jacfwd(
    fun: Callable[P, PyTree], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, PyTree]:
    """The Jacobian of `fun` in the arguments at `argnums`, by forward mode: best for few inputs.

    Each leaf of the result becomes a pytree like the arguments, of shapes `(*y.shape, *x.shape)`.
    """

    def blocks(f: Callable[..., Any], xs: list[Tensor]) -> Any:
        way_out = "Convert them with astype; complex ones need holomorphic=True, or jacrev"
        _check("jacfwd", "arguments", xs, COMPLEX if holomorphic else FLOAT, way_out)
        extra = []

        def column(*ts: Tensor) -> Any:
            _, tangent, aux = jvp(f, xs, ts, has_aux=True)
            extra.append(aux)  # computed from the primals alone, so it has no batch axis
            return tangent

        ts, outputs = tree.flatten(vmap(column, out_axes=-1)(*_basis(xs)))
        if holomorphic:
            _check("jacfwd", "results", ts, COMPLEX, "A real result is not holomorphic; use jacrev")
        spans = list(zip(xs, _starts(xs)))
        rows = [[t[..., i : i + x.size].reshape((*t.shape[:-1], *x.shape)) for x, i in spans] for t in ts]
        return outputs, rows, extra[0]

    jacobian = _jacobian("jacfwd", blocks, fun, argnums, has_aux)
    return transformed(jacobian, jacfwd, fun, argnums=argnums, has_aux=has_aux, holomorphic=holomorphic)


def jacrev(
    fun: Callable[P, PyTree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[P, PyTree]:
    """As `jacfwd`, by reverse mode: best for few outputs.

    Each row is the `grad` of one output. A complex result needs real arguments, or `holomorphic`.
    """

    def blocks(f: Callable[..., Any], xs: list[Tensor]) -> Any:
        if holomorphic or not allow_int:
            _check("jacrev", "arguments", xs, COMPLEX if holomorphic else INEXACT, "Convert them with astype")
        results: list[Tensor] = []
        outputs: Any = None

        def flat(*xs: Tensor) -> tuple[list[Tensor], Any]:
            nonlocal results, outputs
            value, aux = f(*xs)
            results, outputs = boundary.flatten("jacrev", value)
            return results if holomorphic else [*map(_as_reals, results)], aux

        ys, pull, aux = tree_vjp("jacrev", flat, xs, has_aux=True, allow_int=True)
        allowed = COMPLEX if holomorphic else FLOAT if any(is_complex(x.dtype) for x in xs) else INEXACT
        way_out = "Complex ones need real arguments or holomorphic=True; others go with has_aux=True"
        _check("jacrev", "results", results, allowed, way_out)
        with following(ys):
            cts = vmap(pull)(_basis(ys)) if ys else ()
        cts = [ct.conj() for ct in cts] if holomorphic else cts

        def block(result: Tensor, y: Tensor, start: int, ct: Tensor) -> Tensor:
            rows = ct[start : start + y.size].reshape((*y.shape, *ct.shape[1:]))
            return rows if y.ndim == result.ndim else _from_reals(inexact(rows), result.ndim)

        return outputs, [[block(*row, ct) for ct in cts] for row in zip(results, ys, _starts(ys))], aux

    jacobian = _jacobian("jacrev", blocks, fun, argnums, has_aux)
    options = {"argnums": argnums, "has_aux": has_aux, "holomorphic": holomorphic, "allow_int": allow_int}
    return transformed(jacobian, jacrev, fun, **options)


def hessian(
    fun: Callable[P, PyTree], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, PyTree]:
    """The second derivatives of `fun`, as `jacfwd` of `jacrev`.

    Without `holomorphic`, a complex argument counts as a real one with its two parts along a new last axis.
    For a real scalar of `z`, that gives a real symmetric result of shape `(*z.shape, 2, *z.shape, 2)`.
    """

    def differentiated(*args: P.args, **kwargs: P.kwargs) -> PyTree:
        f, primals = boundary.select("hessian", fun, argnums, args, kwargs)
        numbers = 0 if isinstance(argnums, int) else tuple(range(len(primals)))
        with following(tree.leaves((args, kwargs))):
            xs, inputs = boundary.flatten("hessian", primals)
            reals = xs if holomorphic else [*map(_as_reals, xs)]

            def of_reals(*given: Any) -> Any:
                pairs = zip(tree.leaves(given), xs)
                return f(*inputs.unflatten(y if y.ndim == x.ndim else _from_reals(y, -1) for y, x in pairs))

            first = jacrev(of_reals, numbers, has_aux, holomorphic)
            return jacfwd(first, numbers, has_aux, holomorphic)(*inputs.unflatten(reals))

    return transformed(
        differentiated, hessian, fun, argnums=argnums, has_aux=has_aux, holomorphic=holomorphic
    )


def hvp(fun: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """The Hessian of the real scalar `fun(*primals)` times `tangents`, without forming it.

    Both are tuples with an entry per argument, as for `jvp`. The result is like the argument if there is
    one, and a tuple if there are several. A lone argument that is not a tuple or a list needs no tuple.
    """
    if not isinstance(primals, tuple | list):
        primals, tangents = (primals,), (tangents,)
    return jvp(grad(fun, tuple(range(len(primals))) if len(primals) > 1 else 0), primals, tangents)[1]
