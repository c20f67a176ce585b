"""Norms and condition numbers. They stay in range, and have derivative 0 at 0."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeAlias

import numpy as np

import pullback as pb
from pullback import Tensor
from pullback.extend import (
    BackendKind,
    DType,
    Spec,
    as_axes,
    divide_tangent,
    fusing,
    is_complex,
    is_eager,
    is_inexact,
    kinked,
    magnitude,
    multiply_tangent,
    real_of,
)
from pullback.linalg import primitives
from pullback.linalg.algebra import largest, power_of_two_near
from pullback.linalg.arguments import ArrayLike, check_option, inexact, matrices
from pullback.linalg.declarations import Tangents, public, rule_op
from pullback.linalg.replays import replayed
from pullback.linalg.singular import singular_values
from pullback.linalg.solvers import inverse

_p_norm = rule_op("p_norm")  # (x, p, axes), which keeps the axes
_sum_of_squares = fusing()(pb.sum_of_squares)

P = ParamSpec("P")
Order: TypeAlias = float | str | Tensor

_MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
_FAR = 2.0**600  # as a unit, or its inverse, it brings the squares of the farthest doubles into range
_LEAST_PLAIN = 2.0**-450  # a norm beside which squares that underflow do not count
_SHORT = 1 << 10  # squares, whose sum keeps single precision in BLAS, which sums in many lanes


@_p_norm.def_decomposition
def _p_norm_value(x: Tensor, *, p: float, axes: tuple[int, ...]) -> Tensor:
    size = magnitude(x)
    scale = largest(size, axes) if p > 0 or not x.size else pb.min(size, axis=axes, keepdims=True)
    if p == 2:
        unit = power_of_two_near(scale)
        return unit * pb.sqrt(pb.sum(pb.square(size / unit), axis=axes, keepdims=True))
    return _scaled_norm(size, scale, p, axes)


@primitives.family.decompose(_p_norm, BackendKind.CUDA)
def _p_norm_in_one_pass(x: Tensor, *, p: float, axes: tuple[int, ...]) -> Tensor:
    """Sums the squares at three scales at once, and takes one that is in range. Underflow slows a CPU."""
    if p != 2:
        return _p_norm_value(x, p=p, axes=axes)
    parts = [x.real, x.imag] if is_complex(x.dtype) else [x]

    def in_units_of(unit: float) -> Tensor:
        squares = [pb.square(part.astype(pb.float64) * (1 / unit)) for part in parts]
        return unit * pb.sqrt(pb.sum(sum(squares[1:], squares[0]), axis=axes, keepdims=True))

    plain = in_units_of(1.0)
    if parts[0].dtype != pb.float64:
        return plain.astype(parts[0].dtype)
    small, large = in_units_of(1 / _FAR), in_units_of(_FAR)
    return pb.where(plain < _LEAST_PLAIN, small, pb.where(plain < math.inf, plain, large))


def _scaled_norm(size: Tensor, scale: Tensor, p: float | Tensor, axes: tuple[int, ...]) -> Tensor:
    scale = pb.where((scale > 0) & (scale < math.inf), scale, 1)
    return scale * pb.sum((size / scale) ** p, axis=axes, keepdims=True) ** (1 / p)


@_p_norm.def_jvp
def _p_norm_jvp(tangents: Tangents, y: Tensor, x: Tensor, *, p: float, axes: tuple[int, ...]) -> Tensor:
    direction = divide_tangent(x, pb.where(y == 0, math.inf, y))
    if p != 2:
        direction = multiply_tangent(pb.sign(direction), magnitude(direction) ** (p - 1))
    return pb.sum(multiply_tangent(tangents[0], direction.conj()).real, axis=axes, keepdims=True)


_p_norm.def_batch(lambda _, x, *, p, axes: _p_norm(x, p=p, axes=tuple(axis + 1 for axis in axes)))


def _extreme(x: Tensor, axes: tuple[int, ...], greatest: bool) -> Tensor:
    """The greatest or least of magnitudes. The greatest of none is 0."""
    if greatest and any(x.shape[axis] == 0 for axis in axes):
        return pb.sum(x, axis=axes, keepdims=True)
    return (pb.max if greatest else pb.min)(x, axis=axes, keepdims=True)


def _euclidean(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    value = _p_norm(x, p=2.0, axes=axes)
    return kinked(value, x, square=lambda: pb.sum_of_squares(x, axes, keepdims=True), name="norm")


def _norm_of_variable_order(x: Tensor, ord: Tensor, axes: tuple[int, ...]) -> Tensor:
    """For an order that is a tensor, which may be staged or have a derivative."""
    size, special = magnitude(x), (ord == 0) | pb.isinf(ord)
    greatest = _extreme(size, axes, True)
    extreme = pb.where(ord > 0, greatest, _extreme(size, axes, False) if x.size else greatest)
    count = pb.sum(x != 0, axis=axes, keepdims=True).astype(size.dtype)
    value = _scaled_norm(size, extreme.detach(), pb.where(special, 1, ord), axes)
    # The norm of a zero vector, and one of negative order with a zero entry, are 0 and have derivative 0.
    return kinked(pb.where(ord == 0, count, pb.where(special | (extreme == 0), extreme, value)), x)


def _vector_norm(name: str, x: Tensor, ord: Order, axes: tuple[int, ...]) -> Tensor:
    if isinstance(ord, Tensor) and not ord.ndim and not is_complex(ord.dtype):
        order = ord.to_device(x.device) if ord.engine and x.engine else ord
        return _norm_of_variable_order(x, order.astype(real_of(x.dtype)), axes)
    if isinstance(ord, str | Tensor) or math.isnan(ord):
        raise pb.ArgumentError(f"{name}: the order of a vector norm must be a real number; got {ord!r}")
    if ord == 0:
        return pb.sum(x != 0, axis=axes, keepdims=True).astype(real_of(x.dtype))
    if ord == 1:
        return pb.sum(abs(x), axis=axes, keepdims=True)
    if ord == 2:
        return _euclidean(x, axes)
    if math.isinf(ord):
        return kinked(_extreme(magnitude(x), axes, ord == math.inf), x)
    return kinked(_p_norm(x, p=float(ord), axes=axes), x)


def _matrix_norm(name: str, x: Tensor, ord: Order, axes: tuple[int, ...]) -> Tensor:
    check_option(name, "the order of a matrix norm", ord, _MATRIX_ORDERS)
    if ord == "fro":
        return _euclidean(x, axes)
    if ord in ("nuc", 2, -2):
        s = magnitude(singular_values(pb.moveaxis(x, axes, (-2, -1)), name=name))  # for derivative 0 at 0
        value = pb.sum(s, axis=-1) if ord == "nuc" else _extreme(s, (-1,), bool(ord == 2))
        return kinked(value.reshape(tuple(1 if i in axes else size for i, size in enumerate(x.shape))), x)
    summed, compared = axes if ord in (1, -1) else axes[::-1]
    return _extreme(pb.sum(abs(x), axis=summed, keepdims=True), (compared,), ord in (1, math.inf))


def _is_on_host(x: Tensor) -> bool:
    return x.engine is not None and x.engine.kind is BackendKind.CPU


def _unscaled(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor | None:
    """The 2-norm of a plain CPU tensor, if a look at its sums of squares shows that they are in range."""
    spec = x.spec
    if not (_is_on_host(x) and spec.size and is_inexact(spec.dtype) and is_eager([x])):
        return None
    whole = len(axes) == spec.ndim and not keepdims
    if whole and spec.size <= _SHORT:
        least = most = total = np.vdot(x.data, x.data).real
    elif whole and spec.dtype == np.float64:
        flat = x.reshape((spec.size,))
        least = most = total = (flat @ flat).data
    else:
        total = _sum_of_squares(x, axes, keepdims=keepdims).data
        least, most = np.minimum.reduce(total, None), np.maximum.reduce(total, None)
    if not spec.size * _tiny(spec.dtype) < least <= most < math.inf:
        return None
    root = np.asarray(np.sqrt(total))
    return Tensor(root, Spec(root.shape, root.dtype), x.engine)


def _fused_on_cuda(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """On the CPU a program cannot look at its sums, so it would round differently from `_unscaled`."""
    fused = fusing(on_cpu=False)(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        if not (args and isinstance(x := args[0], Tensor) and _is_on_host(x)):
            return fused(*args, **kwargs)
        bare = len(args) == 1 and not kwargs and (x.ndim == 2 or call is not matrix_norm)
        value = _unscaled(x, tuple(range(x.ndim)), False) if bare else None
        return function(*args, **kwargs) if value is None else value

    return call


@functools.lru_cache(4)
def _tiny(dtype: DType) -> float:
    return float(np.finfo(dtype).tiny)


def _norm(
    name: str, x: Tensor, ord: Order, axes: tuple[int, ...], keepdims: bool, of_matrices: bool
) -> Tensor:
    euclidean = isinstance(ord, int | float | str) and ord == ("fro" if of_matrices else 2)
    if euclidean and (value := _unscaled(x, axes, keepdims)) is not None:
        return value
    y = (_matrix_norm if of_matrices else _vector_norm)(name, x, ord, axes)
    return y if keepdims else y.reshape(tuple(size for axis, size in enumerate(y.shape) if axis not in axes))


@_fused_on_cuda
@public
def vector_norm(
    x: ArrayLike,
    /,
    *,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    ord: float | Tensor = 2,
) -> Tensor:
    """The `ord`-norm over `axis`, by default over all axes."""
    (x,) = inexact("vector_norm", x)
    axes = as_axes("vector_norm", axis, x.ndim)
    return _norm("vector_norm", x, ord, axes, keepdims, of_matrices=False)


@_fused_on_cuda
@public
def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """The norm of each matrix. `ord` is "fro", "nuc", or plus or minus 1, 2 or infinity."""
    x = matrices("matrix_norm", x)
    axes = (x.ndim - 2, x.ndim - 1)
    return _norm("matrix_norm", x, ord, axes, keepdims, of_matrices=True)


@_fused_on_cuda
@public
def norm(
    x: ArrayLike,
    ord: Order | None = None,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
) -> Tensor:
    """A vector norm over one axis or a matrix norm over two; with no `ord`, the 2-norm of the elements."""
    (x,) = inexact("norm", x)
    axes = as_axes("norm", axis, x.ndim)
    if ord is not None and len(axes) not in (1, 2):
        raise pb.ShapeError(
            f"norm: ord={ord!r} needs one or two axes; got {axes} of {x.spec}. Use vector_norm"
        )
    return _norm("norm", x, 2 if ord is None else ord, axes, keepdims, ord is not None and len(axes) == 2)


@public
def cond(x: ArrayLike, p: float | str | None = None) -> Tensor:
    """The condition number in the matrix norm `p`, by default 2. It is infinite for a singular matrix."""
    check_option("cond", "p", p, (None, *_MATRIX_ORDERS))
    return (_spectral_cond if p in (None, 2, -2) else _cond)(x, p)


def _cond(x: ArrayLike, p: float | str | None) -> Tensor:
    x = matrices("cond", x, square=p not in (None, 2, -2))
    if 0 in x.shape[-2:]:
        raise pb.LinAlgError(f"cond: an empty matrix has no condition number; got {x.spec}")
    x = x / power_of_two_near(largest(x, (-2, -1)))  # so that the inverse is in range
    if p in (None, 2, -2):
        s = singular_values(x, name="cond")
        value = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        inverted = inverse(x, None)
        singular = ~pb.all(pb.isfinite(inverted), axis=(-2, -1), keepdims=True)
        value = matrix_norm(x, ord=p) * matrix_norm(pb.where(singular, 0, inverted), ord=p)
        value = pb.where(singular.reshape(value.shape), math.nan, value)
    return pb.where(pb.isnan(value) & ~pb.any(pb.isnan(x), axis=(-2, -1)), math.inf, value)


_spectral_cond = replayed(_cond)  # the other norms hold sums
