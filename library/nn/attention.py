"""Attention."""

from __future__ import annotations

import functools
import math

import pullback as pb
from pullback import DTypeError, ShapeError, Tensor
from pullback.extend import FLOAT, ArrayLike, beside, contract, fusing, is_bool, promote
from pullback.nn.family import family
from pullback.nn.probabilities import softmax

__all__ = ["dot_product_attention"]


@family.composite(FLOAT)
@fusing(derivatives=True)
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike = None,
    mask: ArrayLike = None,
    *,
    scale: ArrayLike = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike = None,
    key_value_seq_lengths: ArrayLike = None,
    local_window_size: int | tuple[int, int] | None = None,
) -> Tensor:
    """`softmax(scale * query @ key.T + bias) @ value`, for each head. `scale` defaults to `depth ** -0.5`.

    `query` is `(..., targets, heads, depth)`. `key` and `value` are `(..., sources, groups, depth)`, where
    consecutive heads share a group. `bias` and the boolean `mask` broadcast to `(..., heads, targets,
    sources)`. The lengths have the shape `(...)`. A window counts the sources before and after a target.
    A target that may attend to nothing gives zeros.
    """
    q, k, v = promote("dot_product_attention", query, key, value, dtypes=FLOAT)
    fits = q.ndim == k.ndim > 2 and k.shape[:-1] == v.shape[:-1] and q.shape[:-3] == k.shape[:-3]
    if not (fits and q.shape[-1] == k.shape[-1] and k.shape[-2] and q.shape[-2] % k.shape[-2] == 0):
        raise ShapeError(
            "dot_product_attention: needs a query (..., targets, heads, depth), and a key and a value "
            f"(..., sources, groups, depth) whose groups divide heads; got {q.spec}, {k.spec} and {v.spec}"
        )
    *batch, targets, heads, depth = q.shape
    sources, groups = k.shape[-3:-1]
    target, source = pb.arange(targets, device=q.engine)[:, None], pb.arange(sources, device=q.engine)
    masks = [] if mask is None else [beside(mask, q)]
    if masks and not is_bool(masks[0].dtype):
        raise DTypeError(f"dot_product_attention: mask must be bool; pass the {masks[0].dtype} one as bias")
    if is_causal:
        masks.append(source <= target)
    if local_window_size is not None:
        before, after = (local_window_size,) * 2 if isinstance(local_window_size, int) else local_window_size
        masks.append((source >= target - before) & (source <= target + after))
    for position, lengths in ((target, query_seq_lengths), (source, key_value_seq_lengths)):
        if lengths is not None:
            masks.append(position < beside(lengths, q)[..., None, None, None])

    def labels(*terms: str) -> list[list[object]]:
        return [[*range(len(batch)), *term] for term in terms]

    grouped = pb.reshape(q, (*batch, targets, groups, heads // groups, depth))
    logits = contract(grouped, k, labels("tghd", "sgd", "ghts"))
    scores = pb.reshape(logits, (*batch, heads, targets, sources))
    scores = scores * (1 / math.sqrt(depth or 1) if scale is None else scale)
    scores = scores if bias is None else (scores + pb.broadcast_to(beside(bias, q), scores.shape))
    allowed = pb.broadcast_to(functools.reduce(pb.logical_and, masks), scores.shape) if masks else None
    weights = pb.reshape(softmax(scores, -1, allowed).astype(v.dtype), logits.shape)
    mixed = contract(weights, v, labels("ghts", "sgd", "tghd"))
    return pb.reshape(mixed, (*batch, targets, heads, v.shape[-1]))
