"""A pullback function as a node of PyTorch's autograd. Each of its derivatives is such a node again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

import pullback as pb
from pullback import Tensor, tree
from pullback.extend import following, is_inexact, vjp_flat
from pullback.interop.torch_closures import call_checked
from pullback.interop.torch_memory import borrowed, handed_over

Flat = Callable[..., list[Tensor]]  # from tensors to tensors
Tensors = tuple[torch.Tensor, ...]
Mask = Sequence[bool]

_PLAIN = {torch.Tensor, torch.nn.Parameter}
_in_torch_func: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_is_old_batch: Callable[[torch.Tensor], bool] = getattr(
    torch._C._functorch, "is_legacy_batchedtensor", lambda _: False
)


def _chosen(values: Sequence[Any], mask: Mask) -> list[Any]:
    return [value for value, wanted in zip(values, mask) if wanted]


def _placed(chosen: Sequence[Any], mask: Mask, others: Sequence[Any]) -> list[Any]:
    """`others`, with `chosen` in the places that `mask` marks."""
    given = iter(chosen)
    return [next(given) if wanted else other for wanted, other in zip(mask, others)]


def _varied(f: Flat, xs: Sequence[Tensor], active: Mask) -> tuple[Flat, Sequence[Tensor]]:
    """`f` as a function of its `active` arguments alone, and those."""
    if all(active):
        return f, xs
    return lambda *values: f(*_placed(values, active, xs)), _chosen(xs, active)


def _completed(cotangents: Sequence[Tensor], ys: Sequence[Tensor]) -> list[Tensor]:
    """The cotangents of the floating results, with zeros for the others."""
    given = iter(cotangents)
    return [next(given) if is_inexact(y.dtype) else pb.zeros_like(y) for y in ys]


def _run(f: Flat, tensors: Tensors) -> Tensors:
    xs = borrowed(tensors)
    with following(xs):
        return handed_over(f(*xs), tensors)


def _is_floating(x: torch.Tensor) -> bool:
    return bool(x.is_floating_point() or x.is_complex())


def _refuse_old_batches(cotangents: Tensors) -> None:
    if any(map(_is_old_batch, cotangents)):
        raise pb.MissingRuleError(
            "to_torch: vectorize=True and is_grads_batched=True hide their batch from every extension; use "
            "torch.func.jacrev or torch.func.vmap"
        )


class _Node(torch.autograd.Function):  # type: ignore[misc]
    """The form that `torch.func` needs. It keeps the arguments alone, so a derivative runs `f` again."""

    @staticmethod
    def forward(f: Flat, *tensors: torch.Tensor) -> Tensors:
        return _run(f, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.f, ctx.floating = inputs[0], [_is_floating(y) for y in output]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.mark_non_differentiable(*(y for y in output if not _is_floating(y)))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> Any:
        _refuse_old_batches(cotangents)
        f, active = ctx.f, ctx.needs_input_grad[1:]

        def pulled(*values: Tensor) -> Any:
            varied, primals = _varied(f, values[: len(active)], active)
            ys, pull = pb.vjp(varied, *primals)
            return list(pull(_completed(values[len(active) :], ys)))

        found = _apply(pulled, (*ctx.saved_tensors, *_chosen(cotangents, ctx.floating)))
        return None, *_placed(found, active, [None] * len(active))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> Any:
        f, tensors, floating = ctx.f, ctx.saved_tensors, ctx.floating
        active = [t is not None and _is_floating(x) for t, x in zip(tangents, tensors)]

        def pushed(*values: Tensor) -> Any:
            varied, primals = _varied(f, values[: len(active)], active)
            return _chosen(pb.jvp(varied, tuple(primals), values[len(active) :])[1], floating)

        found = _apply(pushed, (*tensors, *_chosen(tangents, active)))
        return tuple(_placed(found, floating, [None] * len(floating)))

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], f: Flat, *tensors: torch.Tensor) -> Any:
        results = _apply(pb.vmap(f, axes[1:]), tensors)
        return results, (0,) * len(results)


class _TapedNode(torch.autograd.Function):  # type: ignore[misc]
    """The form for plain autograd. It keeps our tape, so the first `backward` does not run `f` again."""

    @staticmethod
    def forward(ctx: Any, f: Flat, *tensors: torch.Tensor) -> Tensors:
        xs = borrowed(tensors)
        with following(xs):
            ys, recording = vjp_flat(f, xs, ctx.needs_input_grad[1:])
        results = handed_over(ys, tensors)
        ctx.save_for_backward(*tensors)
        # On CUDA the tape may read the memory of the results. An alias shows if PyTorch writes to it.
        ctx.f, ctx.tape = f, (ys, recording, [y.detach() for y in results if y.is_cuda])
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> Any:
        _refuse_old_batches(cotangents)
        tape, ctx.tape = ctx.tape, None  # as PyTorch frees what it saved
        if tape is None:
            return _Node.backward(ctx, *cotangents)
        ys, recording, shared = tape
        ctx.floating = [is_inexact(y.dtype) for y in ys]
        if torch.is_grad_enabled() or _in_torch_func() or any(y._version for y in shared):
            return _Node.backward(ctx, *cotangents)
        operands = ctx.saved_tensors  # PyTorch raises here if one has been written to
        given, active = _chosen(cotangents, ctx.floating), ctx.needs_input_grad[1:]
        with following(ys):
            pulled = recording.pull(_placed(borrowed(given), ctx.floating, [None] * len(ys)), release=True)
        found = iter(handed_over([x for x in pulled if x is not None], (*operands, *given)))
        return None, *(
            next(found) if x is not None else torch.zeros_like(operand) if wanted else None
            for x, operand, wanted in zip(pulled, operands, active)
        )


# The Python wrapper of `apply` serves `torch.func` alone, and is a tenth of a call.
_apply_taped = super(torch.autograd.Function, _TapedNode).apply


def _apply(f: Flat, tensors: Tensors) -> Tensors:
    if _in_torch_func() or forward_ad._current_level >= 0:
        return _Node.apply(f, *tensors)  # type: ignore[no-any-return]
    for x in tensors:
        if x.requires_grad and torch.is_grad_enabled():
            return _apply_taped(f, *tensors)  # type: ignore[no-any-return]
    return _run(f, tensors)


class _Layout(NamedTuple):
    """A pytree without its tensors."""

    structure: Any
    is_tensor: Mask
    others: Sequence[object]

    def filled(self, tensors: Sequence[object]) -> Any:
        return self.structure.unflatten(_placed(tensors, self.is_tensor, self.others))


def _split(value: object, kind: type) -> tuple[_Layout, list[Any]]:
    leaves, structure = tree.flatten(value)
    is_tensor = [isinstance(leaf, kind) for leaf in leaves]
    others = [None if marked else leaf for leaf, marked in zip(leaves, is_tensor)]
    return _Layout(structure, is_tensor, others), _chosen(leaves, is_tensor)


class _Call:
    """One call of `f`, as a function from tensors to tensors. Plain ones skip pytrees, which are slow."""

    __slots__ = ("arguments", "f", "recording", "results")

    def __init__(self, f: Callable[..., Any], arguments: _Layout | None) -> None:
        self.f, self.arguments, self.recording = f, arguments, torch.is_grad_enabled()
        self.results: _Layout | None = None

    def __call__(self, *xs: Tensor) -> list[Tensor]:
        args, kwargs = (xs, {}) if self.arguments is None else self.arguments.filled(xs)
        result = call_checked(self.f, args, kwargs, self.recording)
        self.results, ys = (None, [result]) if isinstance(result, Tensor) else _split(result, Tensor)
        return ys


def bridge(f: Callable[..., Any]) -> Callable[..., Any]:
    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plain = not kwargs and set(map(type, args)) <= _PLAIN
        arguments, tensors = (None, args) if plain else _split((args, kwargs), torch.Tensor)
        results = _apply(call := _Call(f, arguments), tuple(tensors))
        return results[0] if call.results is None else call.results.filled(results)

    def bridged(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(run) if torch.compiler.is_compiling() else run)(args, kwargs)

    return bridged
