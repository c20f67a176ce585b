"""The cases of functions.py: a function of pullback, the same in PyTorch, and the operands to try."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import torch
from torch.nn import functional

import pullback as pb


class Operand(NamedTuple):
    shape: tuple[int, ...]
    kind: str = "normal"  # or "unit", in (0, 1); "index", below `bound`; "distinct"; "sorted"; "regular"
    dtype: str = "float32"
    bound: int = 0


class Case(NamedTuple):
    name: str
    ours: Callable
    torch: Callable
    operands: tuple[Operand, ...]
    jax: Callable | None = None  # given the module `jax` first. Such a case is timed under `jit` too

    def __str__(self):
        return f"{self.name} " + " ".join(f"{x.dtype}{list(x.shape)}" for x in self.operands[:2])


def index(bound, *shape):
    return Operand(shape, "index", "int64", bound)


def both(name, f, *operand_lists):
    """Cases of `f(xp, *operands)`, where the two libraries spell it alike."""
    return pair(name, lambda *a: f(pb, *a), lambda *a: f(torch, *a), *operand_lists)


def pair(name, ours, theirs, *operand_lists):
    for operands in operand_lists:
        yield Case(name, ours, theirs, (operands,) if isinstance(operands, Operand) else operands)


def named(names, *operand_lists):
    for name in names.split():
        yield from pair(name, attrgetter(name)(pb), attrgetter(name)(torch), *operand_lists)


def with_gradient(case):
    """The value, and the gradient in the first operand that it pulls back as its own cotangent."""

    def by_vjp(vjp, f, x, rest):
        y, pull = vjp(lambda x: f(x, *rest), x)
        return y, pull(y)[0]

    def by_autograd(x, *rest):
        y = case.torch(x := x.detach().requires_grad_(), *rest)
        return y.detach(), torch.autograd.grad(y, x, y)[0]

    return case._replace(
        name=f"{case.name} and gradient",
        ours=lambda x, *rest: by_vjp(pb.vjp, case.ours, x, rest),
        torch=by_autograd,
        jax=case.jax and (lambda jax, x, *rest: by_vjp(jax.vjp, lambda *a: case.jax(jax, *a), x, rest)),
    )


def cliffs(n):
    """Cases that were once several times slower than a peer."""
    rows = n // 32 * 125 // 131
    for places in rows // 10, 100:
        yield Case(
            "scatter-add of rows",
            lambda x, u, i: x.at[i].add(u),
            lambda x, u, i: x.index_add(0, i, u),
            (Operand((places, 64)), Operand((rows, 64)), index(places, rows)),
            lambda jax, x, u, i: x.at[i].add(u),
        )
    yield from both("x[x > 0]", lambda xp, x: x[x > 0], Operand((2 * n,)))
    for x in Operand((n,)), Operand((n,), dtype="float64"):
        yield Case("sort", pb.sort, lambda x: x.sort().values, (x,), lambda jax, x: jax.numpy.sort(x))
        yield Case("cumsum", pb.cumsum, lambda x: x.cumsum(0), (x,), lambda jax, x: x.cumsum())
    square = Operand((math.isqrt(n),) * 2, "regular", "float64")
    det = Case("det", pb.linalg.det, torch.linalg.det, (square,), lambda jax, a: jax.numpy.linalg.det(a))
    yield with_gradient(det)
    for size, padding in (2, 0), (3, 1):
        pooling = Case(
            f"max pooling {size}x{size}",
            lambda x, k=size, p=padding: pb.reduce_window(x, "max", (k, k), (2, 3), step=2, padding=p),
            lambda x, k=size, p=padding: functional.max_pool2d(x, k, 2, p),
            (Operand((n >> 19, 64, 112, 112), "distinct"),),
            lambda jax, x, k=size, p=padding: jax.lax.reduce_window(
                x, -pb.inf, jax.lax.max, (1, 1, k, k), (1, 1, 2, 2), [(0, 0)] * 2 + [(p, p)] * 2
            ),
        )
        yield from (pooling, with_gradient(pooling))
    for shape, axes, dtype in [
        ((n, 3), (1, 0), "float32"),
        ((3, n), (1, 0), "float32"),
        ((n >> 14, 224, 224, 3), (0, 3, 1, 2), "uint8"),
        ((8191, n >> 10), (1, 0), "int8"),
        ((n >> 15, 7, 7, 7, 7, 7, 7), (3, 6, 0, 5, 1, 4, 2), "int16"),
        ((n >> 11, *[2] * 12), (0, 5, 12, 3, 9, 1, 7, 11, 2, 10, 4, 8, 6), "float32"),
    ]:
        yield Case(
            "permute",
            lambda x, axes=axes: x.transpose(axes).ravel(),
            lambda x, axes=axes: x.permute(axes).ravel(),
            (Operand(shape, "index", dtype, 100),),
            lambda jax, x, axes=axes: x.transpose(axes).ravel(),
        )


def matrices(n, kind="normal"):
    """Small, odd, large, tall and wide."""
    shapes = (32, 33), (1001, 331), (n // 4096, 4096), (n // 3, 3), (3, n // 3)
    return [Operand(shape, kind) for shape in shapes]


def vectors(n, kind="normal", dtype="float32", bound=0):
    return [Operand((size,), kind, dtype, bound) for size in (1000, 100_003, n)]


def elementwise(n):
    units = vectors(n, "unit")[::2]
    yield from named("exp log tanh sin sqrt asinh round sinc nan_to_num", *units)
    yield from named("exp log1p tanh cos", Operand((n,), "unit", "float64"))
    yield from named("add pow atan2 hypot remainder logaddexp floor_divide", *((x, x) for x in units))
    yield from both("where", lambda xp, x: xp.where(x > 0.5, x, 0.0), *units)
    yield from both("clip", lambda xp, x: xp.clip(x, 0.2, 0.7), *units)
    yield from both("x + row", lambda xp, x: x + x[0], *matrices(n)[1:])
    names = "erf erfinv erfcx gammaln digamma ndtri log_ndtr i0e expit logit entr"
    yield from named(" ".join(f"special.{name}" for name in names.split()), *units)
    yield from named("special.xlogy special.gammainc", *((x, x) for x in units))
    for name in "relu", "gelu", "silu", "softplus", "mish":
        yield from pair(f"nn.{name}", getattr(pb.nn, name), getattr(functional, name), *units)


def along_axes(n):
    """Reductions, scans and sorts."""
    normal, few = matrices(n), matrices(n // 4, "distinct")
    for a in 0, 1:
        for name in "sum", "mean", "amax", "argmax", "cumsum":
            yield from both(f"{name} axis {a}", lambda xp, x, f=name, a=a: getattr(xp, f)(x, a), *normal)
        for name, ours, theirs, operands in [
            ("var", pb.var, lambda x, a: x.var(a, correction=0), normal),
            ("prod", pb.prod, torch.prod, matrices(n, "unit")),
            ("cumprod", pb.cumprod, torch.cumprod, matrices(n, "unit")[2:]),
            ("logsumexp", pb.nn.logsumexp, torch.logsumexp, normal[2:]),
            ("softmax", pb.nn.softmax, torch.softmax, normal),
            ("cummax", pb.cummax, lambda x, a: x.cummax(a).values, few[:4]),
            ("cumlogsumexp", pb.cumlogsumexp, torch.logcumsumexp, few[:3]),
            ("sort", lambda x, a: pb.sort(x, axis=a), lambda x, a: x.sort(a).values, few),
            ("median", pb.median, lambda x, a: x.quantile(0.5, a), few[:3]),
        ]:
            fixed = (lambda x, f=f, a=a: f(x, a) for f in (ours, theirs))
            yield from pair(f"{name} axis {a}", *fixed, *operands)
    yield from named("sum max argmax nansum count_nonzero", *vectors(n))
    yield from pair("argsort", pb.argsort, lambda x: x.argsort(stable=True), *vectors(n), few[2])
    yield from pair(
        "argsort", pb.argsort, lambda x: x.argsort(stable=True), *vectors(n, "index", "int64", 999)
    )
    yield from pair("top_k", lambda x: pb.top_k(x, 10)[0], lambda x: x.topk(10)[0], *vectors(n), *few[:3])
    yield from pair("median", pb.median, torch.median, Operand((n + 1,)))


def indexing(n):
    for x in matrices(n):
        rows, columns = x.shape
        taking = both("x[i]", lambda xp, x, i: x[i], (x, index(rows, rows)))
        for case in *taking, *both("x[:, i]", lambda xp, x, i: x[:, i], (x, index(columns, columns))):
            yield from (case, with_gradient(case))
        yield from both("x[rows > 0]", lambda xp, x: x[x[:, 0] > 0], x)
        along = x, index(columns, rows, columns)
        yield from pair(
            "take_along_axis", lambda x, i: pb.take_along_axis(x, i, 1), lambda x, i: x.gather(1, i), along
        )
    for x in vectors(n):
        for places in 10, x.shape[0]:
            given = Operand((places,)), x, index(places, *x.shape)
            yield from pair(
                "at.add", lambda x, u, i: x.at[i].add(u), lambda x, u, i: x.index_add(0, i, u), given
            )
            yield from pair(
                "at.max",
                lambda x, u, i: x.at[i].max(u),
                lambda x, u, i: x.scatter_reduce(0, i, u, "amax"),
                given,
            )
        given = x, index(*x.shape, *x.shape)
        yield from pair(
            "at.set", lambda x, i: x.at[i].set(x[i] + 1), lambda x, i: x.index_put((i,), x[i] + 1), given
        )
        yield from named("searchsorted", (x._replace(kind="sorted"), x))
        yield from both("x[x > 0]", lambda xp, x: x[x > 0], x)
    yield from pair("nonzero", lambda x: pb.nonzero(x > 0), lambda x: torch.where(x > 0), *matrices(n)[:3])
    integers = vectors(n // 4, "index", "int64", 5000)
    yield from named("unique bincount", *integers)
    yield from both("isin", lambda xp, x, y: xp.isin(x, y), *((x, index(5000, 300)) for x in integers))
    yield from pair("unique_inverse", pb.unique_inverse, lambda x: x.unique(return_inverse=True), *integers)
    yield from pair(
        "repeat", pb.repeat, torch.repeat_interleave, *((x, index(4, *x.shape)) for x in integers)
    )
    yield from pair(
        "histogram",
        lambda x: pb.histogram(x, 64, (0, 1))[0],
        lambda x: x.histc(64, 0, 1),
        *vectors(n, "unit"),
    )


def moving(n):
    shapes = matrices(n)
    yield from both("x.T", lambda xp, x: x.T.ravel(), *shapes)
    yield from both("x[::2, 1:]", lambda xp, x: x[::2, 1:].ravel(), *shapes)
    yield from both("concatenate", lambda xp, x: xp.concatenate([x, x], axis=1), *shapes)
    yield from both("stack", lambda xp, x: xp.stack([x, x, x], axis=-1), *shapes[:3])
    yield from both("roll", lambda xp, x: xp.roll(x, 1, 1), *shapes)
    yield from both("tile", lambda xp, x: xp.tile(x, (2, 2)), *shapes[:4])
    yield from named("fliplr tril diff", *shapes[:4])
    yield from pair("pad", lambda x: pb.pad(x, 2), lambda x: functional.pad(x, (2,) * 4), *shapes[:4])
    yield from pair(
        "repeat", lambda x: pb.repeat(x, 2, axis=1), lambda x: x.repeat_interleave(2, 1), *shapes[:4]
    )
    yield from named("gradient trapezoid", *shapes[:3])
    yield from named("kron", (Operand((32, 33)),) * 2)
    yield from named("cov", *shapes[:2], shapes[4])
    yield from named("linalg.cross", (shapes[3],) * 2)


def layers(n):
    for x in matrices(n)[:4]:
        rows, columns = x.shape
        for case in [
            *pair(
                "nn.layer_norm",
                pb.nn.layer_norm,
                lambda x, w: functional.layer_norm(x, w.shape, w),
                (x, Operand((columns,))),
            ),
            *pair("nn.log_softmax", pb.nn.log_softmax, lambda x: x.log_softmax(-1), x),
        ]:
            yield from (case, with_gradient(case))
        yield from pair(
            "nn.one_hot",
            lambda i, k=columns: pb.nn.one_hot(i, k),
            lambda i, k=columns: functional.one_hot(i, k),
            index(columns, rows),
        )
        yield from pair(
            "nn.cross_entropy",
            pb.nn.cross_entropy,
            lambda x, i: functional.cross_entropy(x, i, reduction="none"),
            (x, index(columns, rows)),
        )
    for x in Operand((2, 3, 17, 19)), Operand((n >> 19, 64, 112, 112)):

        def pool(x):
            return pb.reduce_window(x, "mean", (3, 3), (2, 3), step=2, padding=1)

        for case in pair(
            "mean pooling", pool, lambda x: functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False), x
        ):
            yield from (case, with_gradient(case))
        yield from pair(
            "nn.group_norm",
            lambda x: pb.nn.group_norm(x, 1, axis=1),
            lambda x: functional.group_norm(x, 1),
            x,
        )
    for x in Operand((2, 33, 4, 16)), Operand((max(n >> 22, 1), 1024, 8, 64)):

        def attend(x):
            return functional.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).transpose(1, 2)

        yield from pair("nn.attention", lambda x: pb.nn.dot_product_attention(x, x, x), attend, x)


def transforms(n):
    yield from named("fft.fft fft.rfft", *vectors(n // 4), *matrices(n // 4)[:4])
    yield from named("fft.fft2 fft.rfft2 fft.fftshift", *matrices(n // 4)[:3])


def products(n):
    for shape in (8, 8), (101, 101), (512, 512), (n >> 12, 4, 4), (64, 32, 32):
        yield from named("matmul", (Operand(shape),) * 2)
    for x in matrices(n):
        rows, columns = x.shape
        yield from both("x @ v", lambda xp, x, v: x @ v, (x, Operand((columns,))))
        yield from both("x.T @ v", lambda xp, x, v: x.T @ v, (x, Operand((rows,))))
        yield from both("einsum ij,ij->i", lambda xp, x: xp.einsum("ij,ij->i", x, x), x)
    yield from named("dot", *((x, x) for x in vectors(n)))
    yield from named("outer", *((Operand((k,)),) * 2 for k in (33, 2001)))
    yield from named("linalg.norm", *vectors(n))


GROUPS = cliffs, indexing, along_axes, moving, layers, transforms, products, elementwise
