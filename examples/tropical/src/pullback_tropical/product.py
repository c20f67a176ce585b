"""The max-plus matrix product: one op, its two implementations and its derivative."""

import math

import numpy as np

import pullback as pb
from pullback.extend import (
    FLOAT,
    BackendKind,
    Family,
    MultiPrimitive,
    Spec,
    add_tangents,
    broadcast_shapes,
    promote,
)
from pullback.gpu import Launch, catalogue, ctype, cuda_source

SOURCE = cuda_source(__file__, "product.cu")
TILE = 16

family = Family("tropical")
# The product, and for each entry the first k that attains it. Core ranks give it a batching rule.
maxplus = family.add(MultiPrimitive("tropical.maxplus", dtypes=FLOAT, core_ranks=(2, 2)))


@maxplus.def_infer
def _infer(a, b):
    if a.shape[-1] != b.shape[-2] or not a.shape[-1]:
        raise pb.ShapeError(f"tropical.matmul: the inner sizes must be equal and positive; got {a} and {b}")
    best = a.with_shape((*a.shape[:-1], b.shape[-1]))
    return best, best.with_dtype(pb.int64)


@maxplus.def_jvp
def _jvp(tangents, results, a, b):
    """Each entry moves with the two terms that won. Gathers have transposes, so reverse mode follows."""
    terms = (
        pb.take_along_axis(t, results[1], axis=axis) for t, axis in zip(tangents, (-1, -2)) if t is not None
    )
    return add_tangents(*terms), None


@family.implement(maxplus, BackendKind.CPU)
def _cpu_plan(a, b):
    shape, depth = _infer(a, b)[0].shape, a.shape[-1]

    def run(a, b):
        best, winner = np.full(shape, -np.inf, a.dtype), np.zeros(shape, np.int64)
        for k in range(depth):
            total = a[..., :, k, None] + b[..., None, k, :]
            wins = ~(total <= best) & (best == best)  # the first NaN wins
            np.copyto(best, total, where=wins)
            winner[wins] = k
        return best, winner

    return run


@catalogue.entry("tropical.maxplus", samples=[(Spec((2, 40, 9), t), Spec((2, 9, 5), t)) for t in FLOAT])
def maxplus_launch(a, b):
    """The max-plus product of stacks of matrices."""
    stacks, (m, depth), n = math.prod(a.shape[:-2]), a.shape[-2:], b.shape[-1]
    blocks = min(stacks * math.ceil(m / TILE) * math.ceil(n / TILE), 1 << 16)
    name = f"maxplus<{ctype(a.dtype)}, {TILE}>"
    return Launch(SOURCE, name, blocks, (TILE, TILE), (..., ..., ..., ..., stacks, m, depth, n))


@family.implement(maxplus, BackendKind.CUDA)
def _cuda_plan(engine, a, b):
    return engine.kernel_step(maxplus_launch(a, b), "tropical.maxplus")


def matmul(a, b):
    """`max(a[..., i, k] + b[..., k, j] for k)`. Leading axes broadcast."""
    a, b = promote("tropical.matmul", a, b, dtypes=FLOAT)
    if min(a.ndim, b.ndim) < 2:
        raise pb.ShapeError(f"tropical.matmul needs matrices; got shapes {a.shape} and {b.shape}")
    stack = broadcast_shapes("tropical.matmul", a.shape[:-2], b.shape[:-2])
    return maxplus(*(pb.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b)))[0]
