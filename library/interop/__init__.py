"""Pullback's functions inside other libraries. None of those is imported before it is asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pullback.extend import lazy, transformed
from pullback.interop.networks import register_autoray, register_quimb

__all__ = ["register_autoray", "register_quimb", "to_jax", "to_torch"]

Function = Callable[..., Any]


def to_torch(f: Function) -> Function:
    """`f`, as a function of PyTorch's tensors that its autograd and `torch.func` differentiate to any order.

    Arguments and results are pytrees, and their other leaves pass as they are. `f` runs eagerly, on the
    device of its arguments; pass `pb.jit(f)` to compile it. On CUDA the two libraries share contiguous
    memory, the work is ordered on PyTorch's current stream, and the host does not wait.
    """
    bridged: Function = lazy("pullback.interop.torch_bridge:bridge")(f)
    return transformed(bridged, to_torch, f)


def to_jax(f: Function) -> Function:
    """`f`, as a function of JAX's arrays under its `jit`, `vmap` and derivatives, in its complex convention.

    Arguments and results are pytrees. Arrays and Python floats are traced, and other arguments are static.
    `f` is compiled as by `pb.jit`, on the device where JAX runs. A derivative computes `f` again.
    """
    bridged: Function = lazy("pullback.interop.jax_bridge:bridge")(f)
    return transformed(bridged, to_jax, f)
