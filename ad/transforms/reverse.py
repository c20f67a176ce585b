"""Reverse mode, as functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec

import pullback.tree as tree
from pullback.core.devices import following
from pullback.core.dtypes import is_complex, is_float
from pullback.core.failure import Failure
from pullback.core.pytrees import PyTree
from pullback.core.staging import is_staging
from pullback.core.state import setting, state
from pullback.core.tensor import Tensor
from pullback.errors import DerivativeWarning, DTypeError
from pullback.ops import views
from pullback.ops.origins import as_argument
from pullback.transforms import boundary
from pullback.transforms.linear import Tangents, is_inexact
from pullback.transforms.tape import Tape, backpropagate
from pullback.transforms.wrappers import transformed

P = ParamSpec("P")


class Recording:
    """One run of a function under a tape of its own: enter it, call the function on `inputs`, `finish`."""

    def __init__(self, primals: Sequence[Tensor], active: Sequence[bool]) -> None:
        self.tape = Tape()
        self.inputs = [self.tape.input(x) if a and is_inexact(x) else x for x, a in zip(primals, active)]

    def finish(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Close the tape, and give the plain values of `results`."""
        self._roots = [self.tape.node(y) for y in results]
        self.live = [root is not None for root in self._roots]
        return [self.tape.primal(y) for y in results]

    def pull(self, cotangents: Tangents, release: bool = False) -> list[Tensor | None]:
        """The cotangent of each input, or None where it is zero."""
        found = backpropagate(self._roots, cotangents, release)
        return [found.get(node) if (node := self.tape.node(x)) else None for x in self.inputs]


def vjp_flat(
    f: Callable[..., Sequence[Tensor]], primals: Sequence[Tensor], active: Sequence[bool]
) -> tuple[list[Tensor], Recording]:
    """`vjp` on sequences of tensors, for the `active` ones."""
    recording = Recording(primals, active)
    with recording.tape:
        return recording.finish(f(*recording.inputs)), recording


def tree_vjp(
    name: str,
    fun: Callable[..., Any],
    primals: PyTree,
    has_aux: bool,
    release: bool = False,
    allow_int: bool = False,
) -> tuple[PyTree, Callable[[PyTree], PyTree], PyTree]:
    with following(tree.leaves(primals)):
        xs, inputs = boundary.flatten(name, primals)
    recording = Recording(xs, [True] * len(xs))
    arguments = [as_argument(x) if recording.tape.node(x) else x for x in recording.inputs]
    if not allow_int:
        boundary.warn_if_constant(name, xs)
    with following(xs), recording.tape:
        result, aux = boundary.split_aux(name, fun(*inputs.unflatten(arguments)), has_aux)
        ys, outputs = boundary.flatten(name, result)
        ys = recording.finish(ys)
        value = boundary.unflatten(outputs, ys)

    def pull(cotangent: PyTree) -> PyTree:
        with following(ys + xs):
            cotangents = boundary.matching(f"{name}: the cotangent", outputs, cotangent, [y.spec for y in ys])
            return boundary.derivative(inputs, xs, recording.pull(cotangents, release))

    return value, pull, tree.map(recording.tape.primal, aux) if has_aux else None


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> Any:
    """`fun(*primals)`, a function from its cotangent to the tuple of theirs, and the extra if `has_aux`."""
    value, pull, aux = tree_vjp("vjp", fun, primals, has_aux)
    return (value, pull, aux) if has_aux else (value, pull)


def value_and_grad(
    fun: Callable[P, PyTree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[P, tuple[PyTree, PyTree]]:
    """A function that gives the real scalar `fun(...)`, and its gradient in the arguments at `argnums`.

    With `has_aux`, `fun` returns `(value, aux)`, and that pair stands in place of the value. A complex
    gradient points uphill: that of `abs(z)**2` is `2 * z`. With `holomorphic`, the value is complex
    and the result is its complex derivative. With `allow_int`, integer arguments get zeros.
    """

    def differentiated(*args: P.args, **kwargs: P.kwargs) -> tuple[PyTree, PyTree]:
        f, primals = boundary.select("grad", fun, argnums, args, kwargs)
        with following(tree.leaves((args, kwargs))):
            xs, structure = boundary.flatten("grad", primals)
            for i, x in enumerate(xs):
                allowed = is_complex(x.dtype) if holomorphic else allow_int or is_inexact(x)
                if not (allowed or i in boundary.pattern_positions(structure)):
                    wanted = "complex" if holomorphic else "floating or complex"
                    raise DTypeError(
                        f"grad: arguments must be {wanted}; got {x.dtype}. Convert it with astype"
                    )
            value, pull, aux = tree_vjp(
                "grad", f, structure.unflatten(xs), has_aux, release=True, allow_int=True
            )
            _check_scalar(value, holomorphic)
            grads = pull(views.literal(1, value.dtype))
            grads = tree.map(Tensor.conj, grads) if holomorphic else grads
        return (value, aux) if has_aux else value, grads[0] if isinstance(argnums, int) else grads

    options = {"argnums": argnums, "has_aux": has_aux, "holomorphic": holomorphic, "allow_int": allow_int}
    return transformed(differentiated, value_and_grad, fun, **options)


def _check_scalar(value: object, holomorphic: bool) -> None:
    if not isinstance(value, Tensor) or value.ndim:
        got = value.spec if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise boundary.MismatchError(
            f"grad: the function must return a scalar; got {got}. Reduce it with pb.sum, pass has_aux=True "
            "for extra results, or use vjp or jacrev"
        )
    if not (is_complex if holomorphic else is_float)(value.dtype):
        raise DTypeError(
            f"grad: the function must return a {'complex' if holomorphic else 'real floating'} scalar; got "
            f"{value.dtype}. A complex result needs pb.real, pb.abs or holomorphic=True"
        )


def grad(
    fun: Callable[P, PyTree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[P, PyTree]:
    """As `value_and_grad`, without the value: the result is the gradient, or `(gradient, aux)`."""
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    def differentiated(*args: P.args, **kwargs: P.kwargs) -> PyTree:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    options = {"argnums": argnums, "has_aux": has_aux, "holomorphic": holomorphic, "allow_int": allow_int}
    return transformed(differentiated, grad, fun, **options)


@contextmanager
def no_grad() -> Iterator[None]:
    """Inside the block, ops on `requires_grad` tensors are not taped. Transforms are not affected."""
    if is_staging() and state.recording:
        message = (
            "no_grad has no effect inside jit, a loop or cond, and derivatives flow through its block; use "
            "x.detach(), or put no_grad around the whole call"
        )
        Failure(DerivativeWarning, message).report(0)
    with setting("recording", False):
        yield
