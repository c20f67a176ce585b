"""Normalization. Inputs may have any magnitude, and any mean, that their dtype holds."""

from __future__ import annotations

import math
from collections.abc import Sequence

import pullback as pb
from pullback import ShapeError, Tensor
from pullback.extend import FLOAT, ArrayLike, Axes, as_axes, as_axis, beside, fusing, real_float
from pullback.nn.family import family

__all__ = ["batch_norm", "group_norm", "layer_norm", "rms_norm", "standardize"]


def _scale(peak: Tensor, eps: ArrayLike) -> Tensor:
    """A factor that brings values up to `peak`, and the root of `eps`, to about 1, so that squares fit."""
    return 1 / pb.maximum(peak, pb.stop_gradient(eps) ** 0.5 + pb.finfo(peak).tiny)


def _over_rms(
    x: Tensor, axes: Sequence[int], eps: ArrayLike, scale: Tensor, where: ArrayLike = None
) -> Tensor:
    return x * pb.rsqrt(pb.mean(pb.square(x), axes, keepdims=True, where=where) + eps * scale * scale)


def _standardized(x: Tensor, axes: Sequence[int], eps: ArrayLike, where: ArrayLike = None) -> Tensor:
    low = pb.min(x.detach(), axes, keepdims=True, initial=math.inf, where=where)
    high = pb.max(x.detach(), axes, keepdims=True, initial=-math.inf, where=where)
    # The result ignores a shift and a scale. This shift is exact where the mean dwarfs the spread.
    shift = pb.minimum(pb.maximum(low, 0), high)
    scale = _scale(pb.maximum(high - shift, shift - low), eps)
    x = (x - shift) * scale
    return _over_rms(x - pb.mean(x, axes, keepdims=True, where=where), axes, eps, scale, where)


def _along(name: str, values: ArrayLike, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`values`, which lie along `axes` of `x` or broadcast to it already, ready to broadcast."""
    if not (values.weak if isinstance(values, Tensor) else isinstance(values, int | float)):
        values = beside(values, x)
        if values.shape == tuple(x.shape[axis] for axis in sorted(axes)):
            return pb.reshape(
                values, [n if i in axes else 1 for i, n in enumerate(x.shape)][min(axes, default=0) :]
            )
        if values.ndim > x.ndim or any(n not in (1, m) for n, m in zip(values.shape[::-1], x.shape[::-1])):
            raise ShapeError(f"{name}: {values.spec} must have the shape of axes {axes} of {x.spec}")
    return values  # type: ignore[no-any-return]


def _affine(name: str, x: Tensor, axes: Sequence[int], weight: ArrayLike, bias: ArrayLike) -> Tensor:
    x = x if weight is None else x * _along(name, weight, x, axes)
    return x if bias is None else x + _along(name, bias, x, axes)


@family.composite(FLOAT)
@fusing(derivatives=True)
def standardize(
    x: ArrayLike,
    axis: Axes = -1,
    mean: ArrayLike = None,
    variance: ArrayLike = None,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike = None,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon)`. Statistics that are not given are those of `x` over `axis`."""
    x = real_float("standardize", beside(x, mean, variance, where))
    axes = as_axes("standardize", axis, x.ndim)
    if mean is None and variance is None:
        return _standardized(x, axes, epsilon, where)
    x = x - (pb.mean(x, axes, keepdims=True, where=where) if mean is None else mean)
    variance = pb.var(x, axes, keepdims=True, where=where) if variance is None else variance
    return x / (variance + epsilon) ** 0.5  # type: ignore[no-any-return]


@family.composite(FLOAT)
@fusing(derivatives=True)
def layer_norm(
    x: ArrayLike, weight: ArrayLike = None, bias: ArrayLike = None, *, axis: Axes = -1, eps: ArrayLike = 1e-5
) -> Tensor:
    """`x` standardized over `axis`, times `weight`, plus `bias`. Both have the shape of `axis`."""
    x = real_float("layer_norm", beside(x, weight, bias))
    axes = as_axes("layer_norm", axis, x.ndim)
    return _affine("layer_norm", _standardized(x, axes, eps), axes, weight, bias)


@family.composite(FLOAT)
@fusing(derivatives=True)
def rms_norm(x: ArrayLike, weight: ArrayLike = None, *, axis: Axes = -1, eps: ArrayLike = 1e-5) -> Tensor:
    """`x / sqrt(mean(x**2) + eps)` over `axis`, times `weight`, which has the shape of `axis`."""
    x = real_float("rms_norm", beside(x, weight))
    axes = as_axes("rms_norm", axis, x.ndim)
    scale = _scale(pb.max(pb.abs(x.detach()), axes, keepdims=True, initial=0.0), eps)
    return _affine("rms_norm", _over_rms(x * scale, axes, eps, scale), axes, weight, None)


@family.composite(FLOAT)
@fusing(derivatives=True)
def group_norm(
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    axis: int = -1,
    eps: ArrayLike = 1e-5,
) -> Tensor:
    """Each example, along the first axis, standardized within each group of the channels in `axis`.

    `weight` and `bias` have one value per channel.
    """
    x = real_float("group_norm", beside(x, weight, bias))
    axis = as_axis("group_norm", axis, x.ndim)
    if not axis or num_groups < 1 or x.shape[axis] % num_groups:
        raise ShapeError(
            f"group_norm: axis {axis} of {x.spec} must follow the batch and split into {num_groups} groups"
        )
    groups = pb.reshape(x, (*x.shape[:axis], num_groups, x.shape[axis] // num_groups, *x.shape[axis + 1 :]))
    y = _standardized(groups, tuple(i for i in range(1, groups.ndim) if i != axis), eps)
    return _affine("group_norm", pb.reshape(y, x.shape), (axis,), weight, bias)


@family.composite(FLOAT)
@fusing(derivatives=True)
def batch_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    mean: ArrayLike = None,
    variance: ArrayLike = None,
    axis: int = -1,
    eps: ArrayLike = 1e-5,
) -> Tensor:
    """Each channel in `axis` standardized over all other axes, or by a running `mean` and `variance`.

    Those two, `weight` and `bias` have one value per channel.
    """
    x = real_float("batch_norm", beside(x, weight, bias, mean, variance))
    channels = (as_axis("batch_norm", axis, x.ndim),)
    given = [
        None if value is None else _along("batch_norm", value, x, channels) for value in (mean, variance)
    ]
    y = standardize(x, [i for i in range(x.ndim) if i not in channels], given[0], given[1], eps)
    return _affine("batch_norm", y, channels, weight, bias)
