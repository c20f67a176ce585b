"""A pullback function as a primitive of JAX. Each of its derivatives and batches is that primitive again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import pullback as pb
from pullback import Tensor
from pullback.extend import ALL, Spec, is_inexact

Flat = Callable[..., Sequence[Tensor]]  # from tensors to tensors
Mask = tuple[bool, ...]

_SIGNATURES = 256  # that one function keeps
_NARROWED = {  # unless JAX has 64 bits turned on
    pb.float64: pb.float32,
    pb.complex128: pb.complex64,
    pb.int64: pb.int32,
    pb.uint64: pb.uint32,
}
_WIDENED = {narrow: wide for wide, narrow in _NARROWED.items()}


class _Linear(NamedTuple):
    """Says that a function is linear in all but its first `fixed` arguments, and gives its transpose."""

    fixed: int
    transpose: Flat


class _Function:
    """The primitive's parameter. It keeps what is derived from it, so that nothing is compiled twice.

    `like` has the shapes of `f`. JAX asks for those of a jvp even in reverse mode, where `f` may have none.
    """

    def __init__(self, f: Flat, linear: _Linear | None = None, like: Flat | None = None) -> None:
        self.f, self.linear, self._like, self.compiled = f, linear, like or f, pb.jit(f)
        self.call = jax.jit(functools.partial(_call.bind, function=self))
        cached = functools.lru_cache(_SIGNATURES)
        self.results, self.pushed, self.mapped = (
            cached(self._results),
            cached(self._pushed),
            cached(self._mapped),
        )

    def _results(self, specs: tuple[Spec, ...]) -> Sequence[Spec]:
        return pb.make_program(self._like, *specs).output_specs

    def _pushed(self, active: Mask) -> _Function:
        """From the arguments, and the tangents of the `active` ones, to those of the floating results."""

        def varied(xs: Sequence[Tensor]) -> tuple[Flat, tuple[Tensor, ...]]:
            def f(*moved: Tensor) -> list[Tensor]:
                given = iter(moved)
                return [
                    y
                    for y in self.f(*(next(given) if a else x for x, a in zip(xs, active)))
                    if is_inexact(y.dtype)
                ]

            return f, tuple(x for x, a in zip(xs, active) if a)

        def push(*values: Tensor) -> Any:
            return pb.jvp(*varied(values[: len(active)]), values[len(active) :])[1]

        def pull(*values: Tensor) -> list[Tensor]:
            f, primals = varied(values[: len(active)])  # JAX wants the transpose, and ours is the adjoint
            return [x.conj() for x in pb.vjp(f, *primals)[1]([ct.conj() for ct in values[len(active) :]])]

        def like(*values: Tensor) -> list[Tensor]:
            return [y for y in self._like(*values[: len(active)]) if is_inexact(y.dtype)]

        return _Function(push, _Linear(len(active), pull), like)

    def _mapped(self, axes: tuple[int | None, ...]) -> _Function:
        if not self.linear:
            return _Function(pb.vmap(self.f, axes))
        fixed, transpose = self.linear

        def pull(*values: Tensor) -> Sequence[Tensor]:
            return pb.vmap(transpose, axes[:fixed] + (0,) * (len(values) - fixed))(*values)

        return _Function(pb.vmap(self.f, axes), _Linear(fixed, pull), pb.vmap(self._like, axes))

    @functools.cached_property
    def transposed(self) -> _Function:
        assert self.linear
        return _Function(self.linear.transpose, _Linear(self.linear.fixed, self.f))


_call = Primitive("pullback")
_call.multiple_results = True


def _spec(x: Any) -> Spec:
    if x.dtype not in ALL:
        raise pb.DTypeError(f"to_jax: {x.dtype} is not supported; convert the array with astype")
    return Spec(x.shape, x.dtype)


def _eagerly(*arrays: jax.Array, function: _Function) -> Any:
    with jax.disable_jit(False):
        return function.call(*arrays)


def _abstract(*avals: Any, function: _Function) -> list[Any]:
    return [jax.core.ShapedArray(y.shape, y.dtype) for y in function.results(tuple(map(_spec, avals)))]


def _on_cpu(function: _Function, context: Any, results: Sequence[Any], *buffers: Any) -> None:
    with pb.default_device("cpu"):
        ys = function.compiled(*(pb.asarray(np.asarray(x), copy=False) for x in buffers))
    for result, y in zip(results, ys):
        np.asarray(result)[...] = y


def _on_cuda(function: _Function, context: Any, results: Sequence[Any], *buffers: Any) -> None:
    """The host waits for JAX's stream and then for ours, after which XLA may reuse the operands' memory."""
    import cupy

    def borrowed(x: Any) -> Tensor:
        if 0 in x.shape:
            return pb.zeros(x.shape, x.dtype)
        view = SimpleNamespace(__cuda_array_interface__={**x.__cuda_array_interface__, "stream": None})
        with contextlib.suppress(pb.ArgumentError):  # XLA may align a slice less than our kernels need
            return pb.from_dlpack(view, copy=False)
        return pb.from_dlpack(view)

    device = f"cuda:{results[0].__dlpack_device__()[1]}"
    cupy.cuda.runtime.streamSynchronize(context.stream)
    with pb.default_device(device):
        ys = function.compiled(*map(borrowed, buffers))
    with pb.gpu.session(device) as lent:
        for result, y in zip(results, ys):
            if y.size:
                lent.copy(result.__cuda_array_interface__["data"][0], lent.address(y), y.nbytes)
    pb.synchronize(device)


def _lowered(run: Callable[..., None], *arrays: jax.Array, function: _Function) -> Any:
    results = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in _abstract(*arrays, function=function)]
    return buffer_callback(functools.partial(run, function), results)(*arrays) if results else []


for _platform, _run in ("cpu", _on_cpu), ("cuda", _on_cuda):
    _rule = mlir.lower_fun(functools.partial(_lowered, _run), multiple_results=True)
    mlir.register_lowering(_call, _rule, platform=_platform)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, function: _Function) -> tuple[Any, list[Any]]:
    active = tuple(type(t) is not ad.Zero and t.dtype != jax.dtypes.float0 for t in tangents)
    ys, moved = _call.bind(*primals, function=function), (t for t, a in zip(tangents, active) if a)
    found = iter(_call.bind(*primals, *moved, function=function.pushed(active)) if any(active) else ())
    return ys, [
        next(found) if any(active) and is_inexact(y.dtype) else ad.Zero(jax.typeof(y).to_tangent_aval())
        for y in ys
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, function: _Function) -> list[Any]:
    if not function.linear:
        raise pb.MissingRuleError("to_jax: the function is not known to be linear; use jax.vjp")
    fixed = operands[: function.linear.fixed]
    found = _call.bind(*fixed, *map(ad.instantiate_zeros, cotangents), function=function.transposed)
    return [ct if ad.is_undefined_primal(x) else None for x, ct in zip(operands, (*fixed, *found))]


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], *, function: _Function
) -> tuple[Any, list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    fixed = function.linear.fixed if function.linear else len(operands)
    # The linear operands all get the batch axis, in front, which is where the transpose returns it.
    linear = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[fixed:], axes[fixed:])
    ]
    ys = _call.bind(*operands[:fixed], *linear, function=function.mapped((*axes[:fixed], *[0] * len(linear))))
    return ys, [0] * len(ys)


_call.def_impl(_eagerly)
_call.def_abstract_eval(_abstract)
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
batching.primitive_batchers[_call] = _batch


class _Traced(NamedTuple):
    """Stands for an array among the leaves of the arguments."""

    weak: bool

    def of(self, x: Tensor) -> Tensor:
        """What was a Python number to JAX is one to us too, and so has 64 bits."""
        return x.astype(_WIDENED.get(x.dtype, x.dtype)).weakened() if self.weak and not x.ndim else x


def bridge(f: Callable[..., Any]) -> Callable[..., Any]:
    @functools.lru_cache(_SIGNATURES, typed=True)
    def staged(
        structure: Any, x64: bool, specs: tuple[Spec, ...], *leaves: Hashable
    ) -> tuple[_Function, Any]:
        containers: list[Any] = []

        def flat(*xs: Tensor) -> list[Tensor]:
            given = iter(xs)
            filled = (leaf.of(next(given)) if isinstance(leaf, _Traced) else leaf for leaf in leaves)
            args, kwargs = structure.unflatten(filled)
            ys, found = pb.tree.flatten(f(*args, **kwargs))
            containers[:] = [found]
            return [y if x64 else y.astype(_NARROWED.get(y.dtype, y.dtype)) for y in map(pb.asarray, ys)]

        function = _Function(flat)
        function.results(specs)
        return function, containers[0]

    def bridged(*args: Any, **kwargs: Any) -> Any:
        given, structure = jax.tree.flatten((args, kwargs))
        kinds = jax.Array | np.ndarray | np.generic | float | complex
        given = [jnp.asarray(x) if isinstance(x, kinds) else x for x in given]
        arrays = [x for x in given if isinstance(x, jax.Array)]
        leaves = [_Traced(jax.typeof(x).weak_type) if isinstance(x, jax.Array) else x for x in given]
        if mutable := [type(x).__name__ for x in leaves if type(x).__hash__ is None]:
            raise pb.DTypeError(f"to_jax: an argument must be a pytree or hashable; got a {mutable[0]}")
        x64 = jax.dtypes.canonicalize_dtype(pb.float64) == pb.float64
        function, containers = staged(structure, x64, tuple(map(_spec, arrays)), *leaves)
        return containers.unflatten(_call.bind(*arrays, function=function))

    return bridged
