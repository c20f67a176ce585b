"""A bridged function may read PyTorch's tensors from its closure, but no derivative crosses that way."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

import pullback as pb

_REFUSED_EXPORT = re.compile(r"Can't .* requires? grad")  # from `numpy` and `__dlpack__`
_MESSAGE = (
    "to_torch: the function reads a PyTorch tensor that is being differentiated; pass it as an argument"
)


def _may_have_tangent(x: object) -> bool:
    if not isinstance(x, torch.Tensor):
        return False
    if torch._C._functorch.is_gradtrackingtensor(x):  # `torch.func` hides its tangents from a node
        return True
    with forward_ad._set_fwd_grad_enabled(True):
        return forward_ad.unpack_dual(x).tangent is not None


class _NoTangents(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """PyTorch exports a tensor without its tangent, and says nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.detach and any(map(_may_have_tangent, pb.tree.leaves((args, kwargs)))):
            raise pb.TracerError(_MESSAGE)
        return func(*args, **(kwargs or {}))


def call_checked(f: Callable[..., Any], args: Any, kwargs: Any, recording: bool) -> Any:
    """`f(*args, **kwargs)`. `recording` is the caller's grad mode, which a node has turned off."""
    try:
        with torch.set_grad_enabled(recording):
            if forward_ad._current_level < 0:
                return f(*args, **kwargs)
            with _NoTangents():
                return f(*args, **kwargs)
    except (RuntimeError, BufferError) as error:
        if _REFUSED_EXPORT.match(str(error)):
            raise pb.TracerError(_MESSAGE) from error
        raise
