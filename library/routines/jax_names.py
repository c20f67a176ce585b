"""The names from `jax` and `jax.lax` that most of its programs use, beside the transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import pullback as pb
from pullback import Tensor, tree
from pullback.extend import ArrayLike, as_axis, as_shape, is_staging
from pullback.routines.arguments import routine, tensor

__all__ = [
    "Array",
    "block_until_ready",
    "conv_general_dilated",
    "device_get",
    "device_put",
    "dynamic_index_in_dim",
    "dynamic_slice_in_dim",
    "dynamic_update_slice_in_dim",
    "eval_shape",
    "jacobian",
    "remat",
]

PyTree = Any

Array, jacobian, remat = pb.Tensor, pb.jacrev, pb.checkpoint


def device_put(x: PyTree, device: str | None = None) -> PyTree:
    """`asarray` of each leaf."""
    return tree.map(lambda leaf: pb.asarray(leaf, device=device), x)


def device_get(x: PyTree) -> PyTree:
    """Each tensor as a NumPy array, from any device."""
    return tree.map(lambda y: np.asarray(y.to_device("cpu")) if isinstance(y, Tensor) else y, x)


def block_until_ready(x: PyTree) -> PyTree:
    """`x`, once the devices of its tensors have finished their work."""
    for device in {leaf.device for leaf in tree.leaves(x) if isinstance(leaf, Tensor) and not is_staging()}:
        pb.synchronize(device)
    return x


def eval_shape(fun: Callable[..., PyTree], *args: PyTree, **kwargs: PyTree) -> PyTree:
    """The `shape` and `dtype` of each result of `fun`, which is traced and not run."""
    found = []

    def noted(args: PyTree, kwargs: PyTree) -> None:
        found.append(tree.map(lambda y: pb.asarray(y).spec, fun(*args, **kwargs)))

    pb.make_program(noted, args, kwargs)
    return found[0]


def _replaced(name: str, values: Sequence[Any], axis: int, value: Any) -> list[Any]:
    along = as_axis(name, axis, len(values))
    return [value if i == along else other for i, other in enumerate(values)]


def dynamic_slice_in_dim(
    operand: ArrayLike, start_index: ArrayLike, slice_size: int, axis: int = 0
) -> Tensor:
    """`dynamic_slice` along one axis."""
    name, shape = "dynamic_slice_in_dim", pb.shape(operand)
    starts = _replaced(name, [0] * len(shape), axis, start_index)
    return pb.dynamic_slice(operand, starts, _replaced(name, shape, axis, slice_size))


def dynamic_index_in_dim(
    operand: ArrayLike, index: ArrayLike, axis: int = 0, keepdims: bool = True
) -> Tensor:
    """The slice at `index` along one axis."""
    found = dynamic_slice_in_dim(operand, index, 1, axis)
    return found if keepdims else pb.squeeze(found, axis)


def dynamic_update_slice_in_dim(
    operand: ArrayLike, update: ArrayLike, start_index: ArrayLike, axis: int
) -> Tensor:
    """`dynamic_update_slice` along one axis."""
    starts = _replaced("dynamic_update_slice_in_dim", [0] * pb.ndim(operand), axis, start_index)
    return pb.dynamic_update_slice(operand, update, starts)


def _orders(names: Sequence[str], rank: int) -> list[list[int]]:
    """For the input, the weights and the result, which of its axes are those of `nn.conv`."""
    space = [letter for letter in names[1] if letter not in "OI"] if len(names) == 3 else []
    wanted = [[*leading, *space] for leading in ("NC", "OI", "NC")]
    if len(space) != rank - 2 or any(sorted(given) != sorted(order) for given, order in zip(names, wanted)):
        raise pb.ArgumentError(
            f"conv_general_dilated: dimension_numbers must name {rank} axes in each of three strings, such "
            f"as ('NHWC', 'HWIO', 'NHWC'); got {names}"
        )
    return [[given.index(letter) for letter in order] for given, order in zip(names, wanted)]


@routine
def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[Sequence[int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Sequence[str] | None = None,
    feature_group_count: int = 1,
) -> Tensor:
    """`nn.conv` with JAX's arguments: any order of axes, and zeros between the elements of `lhs`."""
    x, w = tensor(lhs), tensor(rhs)
    orders = [list(range(x.ndim))] * 3 if dimension_numbers is None else _orders(dimension_numbers, x.ndim)
    x, w = x.transpose(orders[0]), w.transpose(orders[1])
    gaps = as_shape("conv_general_dilated", (1,) * (x.ndim - 2) if lhs_dilation is None else lhs_dilation)
    if len(gaps) != x.ndim - 2 or min(gaps, default=0) < 1 or (max(gaps) > 1 and isinstance(padding, str)):
        raise pb.ArgumentError(
            "conv_general_dilated: lhs_dilation needs a positive integer for each spatial axis, and padding "
            f"as pairs of numbers; got {lhs_dilation} and {padding!r}"
        )
    if max(gaps) > 1:
        shape = (*x.shape[:2], *(max((n - 1) * gap + 1, 0) for n, gap in zip(x.shape[2:], gaps)))
        x = pb.zeros(shape, x.dtype).at[(..., *(slice(None, None, gap) for gap in gaps))].set(x)
    dilation = 1 if rhs_dilation is None else rhs_dilation
    y = pb.nn.conv(
        x, w, stride=window_strides, padding=padding, dilation=dilation, groups=feature_group_count
    )
    return pb.moveaxis(y, range(y.ndim), orders[2])
