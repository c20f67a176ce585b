"""The race's workloads, each written once against an adapter namespace `xp`.

A builder takes a NumPy generator and `big` (True on CUDA, False on CPU) and returns a
`Case`. The race calls `case.loss(xp, *params, *consts)` and differentiates it with respect
to every param. Losses are gauge invariant, so all contestants must agree on the gradients.
"""

import json
import math
import os
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np


@dataclass
class Case:
    loss: Callable
    params: list
    consts: list = field(default_factory=list)
    flops: float = 0.0  # float64 work that value + gradient cannot avoid, where it is known
    grad: bool = True
    ops: int = 0  # per-op workloads: the number of ops in one call

    @property
    def min_bytes(self):
        """Every input read once and every gradient written once."""
        params = sum(a.nbytes for a in self.params)
        return params * (2 if self.grad else 1) + sum(a.nbytes for a in self.consts)

    @property
    def tolerance(self):
        return 1e-3 if self.params[0].dtype in (np.float32, np.complex64) else 1e-7


def _normal32(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


def _complex(rng, *shape):
    return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)


def softmax(rng, big, *, shape=None, axis=1, dtype=np.float32, turned=False):
    shape = shape or ((8192, 4096) if big else (1024, 1024))

    def loss(xp, x, w):
        x = xp.permute_dims(x, (1, 0)) if turned else x
        e = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
        return xp.sum(w * (e / xp.sum(e, axis=axis, keepdims=True)))

    x = _normal32(rng, *(shape[::-1] if turned else shape))
    return Case(loss, [x.astype(dtype, copy=False)], [rng.random(shape, dtype=dtype)])


def layer_norm(rng, big, *, shape=None, dtype=np.float32):
    rows, cols = shape or ((16384, 1024) if big else (1024, 1024))

    def loss(xp, x, scale, bias, w):
        centred = x - xp.mean(x, axis=1, keepdims=True)
        variance = xp.mean(centred * centred, axis=1, keepdims=True)
        return xp.sum(w * (centred / xp.sqrt(variance + 1e-5) * scale + bias))

    params = [_normal32(rng, rows, cols), _normal32(rng, cols), 1 + _normal32(rng, cols)]
    return Case(loss, [p.astype(dtype, copy=False) for p in params], [rng.random((rows, cols), dtype=dtype)])


def chain(rng, big, *, size=None, dtype=np.float32):
    def loss(xp, x):
        a = xp.tanh(x * 0.5 + 0.1)  # 3 ops so far
        b = xp.exp(a * a * -0.5)  # 6
        c = xp.log(b + 1.5) * x  # 9
        d = xp.sqrt(c * c + 1.0)  # 12
        e = (a - c) / d  # 14
        return xp.sum(xp.tanh(e * b + 0.3) * 0.7 + d * 0.2)  # 20

    return Case(loss, [_normal32(rng, size or 2 ** (26 if big else 20)).astype(dtype, copy=False)])


def solve(rng, big, *, cuda, cpu):
    *batch, n, rhs = cuda if big else cpu
    a = rng.standard_normal((*batch, n, n)) / math.sqrt(n) + 3 * np.eye(n)
    a = np.ascontiguousarray(a[..., rng.permutation(n), :])  # well conditioned, needs pivoting

    def loss(xp, a, b):
        x = xp.linalg.solve(a, b)
        return xp.sum(x * x)

    flops = math.prod(batch) * (2 * n**3 / 3 + 6 * n * n * rhs)
    return Case(loss, [a, rng.standard_normal((*batch, n, rhs))], flops=flops)


def batched_eigh(rng, big, *, n=8):
    batch = 4096 if big else 512

    def loss(xp, a, wv, ww):
        values, vectors = xp.linalg.eigh((a + xp.permute_dims(a, (0, 2, 1))) * 0.5)
        return xp.sum(ww * values) + xp.sum(wv * vectors * vectors)

    consts = [rng.random((batch, n, n)), rng.random((batch, n))]
    return Case(loss, [rng.standard_normal((batch, n, n))], consts)


def batched_svd(rng, big, *, n=16):
    batch = 1024 if big else 128

    def loss(xp, a, wp, ws):
        u, s, vh = xp.linalg.svd(a, full_matrices=False)
        return xp.sum(ws * s) + xp.sum(wp * xp.matmul(u, vh))

    consts = [rng.random((batch, n, n)), rng.random((batch, n))]
    return Case(loss, [rng.standard_normal((batch, n, n))], consts)


def truncated_svd(rng, big, *, cuda, cpu):
    """Keep a quarter of a spectrum that decays from 1 to 1e-6."""
    n = cuda if big else cpu
    keep = n // 4
    left, right = (np.linalg.qr(rng.standard_normal((n, n)))[0] for _ in range(2))

    def loss(xp, a, w):
        u, s, vh = xp.linalg.svd(a, full_matrices=False)
        return xp.sum(w * xp.matmul(u[:, :keep] * s[:keep], vh[:keep, :]))

    return Case(loss, [left * np.logspace(0, -6, n) @ right], [rng.random((n, n))])


def qr(rng, big):
    m, n = (4096, 256) if big else (1024, 128)

    def loss(xp, a, wq, wr):
        q, r = xp.linalg.qr(a)
        return xp.sum(wq * q * q) + xp.sum(wr * r * r) / m

    return Case(loss, [rng.standard_normal((m, n))], [rng.random((m, n)), rng.random((n, n))])


def gaussian_process(rng, big):
    n, dims = (2048 if big else 512), 8

    def loss(xp, log_length, log_amplitude, log_noise, x, y, eye):
        z = x * xp.exp(-log_length)
        norms = xp.sum(z * z, axis=1, keepdims=True)
        cross = xp.matmul(z, xp.permute_dims(z, (1, 0)))
        distances = norms + xp.permute_dims(norms, (1, 0)) - 2.0 * cross
        lower = xp.linalg.cholesky(xp.exp(log_amplitude - 0.5 * distances) + xp.exp(log_noise) * eye)
        white = xp.solve_lower(lower, y)
        return 0.5 * xp.sum(white * white) + xp.sum(xp.log(xp.linalg.diagonal(lower)))

    params = [0.5 + 0.1 * rng.standard_normal(dims), np.array(0.1), np.array(-2.0)]
    consts = [rng.standard_normal((n, dims)), rng.standard_normal((n, 1)), np.eye(n)]
    return Case(loss, params, consts, flops=float(n**3))  # potrf + potri


def mps_overlap(rng, big):
    """|<bra|ket>|^2, differentiated with respect to each of the ket's site tensors."""
    sites, bond, phys = (100 if big else 20), 32, 2
    kets = [np.linalg.qr(_complex(rng, bond * phys, bond))[0] for _ in range(sites)]
    kets = [a.reshape(bond, phys, bond) for a in kets]
    bras = [a + 0.01 * _complex(rng, *a.shape) for a in kets]

    def loss(xp, *tensors):
        env = edge = tensors[-1]
        for ket, bra in zip(tensors[:sites], tensors[sites:-1]):
            env = xp.einsum("asd,asc->dc", xp.conj(bra), xp.einsum("ab,bsc->asc", env, ket))
        overlap = xp.sum(env * edge)
        return xp.real(overlap * xp.conj(overlap))

    edge = np.eye(bond, dtype=np.complex128) / math.sqrt(bond)
    return Case(loss, kets, [*bras, edge], flops=sites * 5 * 8.0 * phys * bond**3)


def mera(rng, big):
    """A 26-tensor open MERA network, contracted pairwise along the file's fixed path."""
    if "PULLBACK_BENCH_PROBLEMS" not in os.environ:
        raise FileNotFoundError("mera reads its network from a folder: pass --problems")
    spec = json.loads(
        Path(os.environ["PULLBACK_BENCH_PROBLEMS"], "str_nw_mera_open_26.json").read_text("utf-8")
    )
    inputs, output = spec["format_string"].split("->")
    terms = inputs.split(",")
    shapes = [[d if big else min(d, 5) for d in shape] for shape in spec["shapes"]]
    size = {i: d for term, shape in zip(terms, shapes) for i, d in zip(term, shape)}
    steps, flops = [], 0.0
    for i, j in map(sorted, spec["paths"]["opt_flops"]["path"]):
        right, left = terms.pop(j), terms.pop(i)
        labels = list(dict.fromkeys(left + right))
        needed = "".join(terms) + output
        kept = "".join(c for c in labels if c in needed) if terms else output
        letters = str.maketrans(dict(zip(labels, string.ascii_letters)))
        steps.append((i, j, f"{left},{right}->{kept}".translate(letters)))
        flops += 3 * 2 * math.prod(size[c] for c in labels)
        terms.append(kept)

    def loss(xp, *tensors):
        live = list(tensors)
        for i, j, subscripts in steps:
            right, left = live.pop(j), live.pop(i)
            live.append(xp.einsum(subscripts, left, right))
        return xp.sum(live[0] * live[0])

    return Case(loss, [rng.standard_normal(s) / math.prod(s) ** 0.25 for s in shapes], flops=flops)


def phase_retrieval(rng, big):
    batch, n = (8, 1024) if big else (4, 256)

    def loss(xp, x, mask, measured):
        residual = xp.abs(xp.fft.fft2(x * mask)) * (1.0 / n) - measured
        return xp.sum(residual * residual)

    mask = np.exp(2j * np.pi * rng.random((n, n))).astype(np.complex64)
    measured = rng.random((batch, n, n), dtype=np.float32)
    return Case(loss, [_complex(rng, batch, n, n).astype(np.complex64)], [mask, measured])


def complex_fit(rng, big):
    shape = (2048, 2048) if big else (256, 256)

    def loss(xp, z, target):
        y = xp.exp(z * 0.3j) * z / xp.sqrt(xp.sum(xp.abs(z) ** 2, axis=1, keepdims=True)) - target
        return xp.sum(xp.real(y * xp.conj(y)))

    return Case(loss, [_complex(rng, *shape)], [_complex(rng, *shape)])


def complex_solve(rng, big, *, n):
    batch = 4096 if big else 256

    def loss(xp, a, b):
        return xp.sum(xp.abs(xp.linalg.solve(a, b)) ** 2)

    a = _complex(rng, batch, n, n) / math.sqrt(n) + 4 * np.eye(n)
    return Case(loss, [a, _complex(rng, batch, n, 1)])


def eager_add(rng, big, *, grad):
    ops = 500

    def loss(xp, x, y):
        for _ in range(ops):
            x = x + y
        return xp.sum(x)

    x, y = rng.random((2, 16), dtype=np.float32)
    return Case(loss, [x], [y], grad=grad, ops=ops)


WORKLOADS = {
    "softmax": softmax,
    "layer_norm": layer_norm,
    "chain": chain,
    "solve_64": partial(solve, cuda=(64, 16), cpu=(64, 16)),
    "solve_2048": partial(solve, cuda=(2048, 16), cpu=(512, 16)),
    "batched_solve_8": partial(solve, cuda=(16384, 8, 1), cpu=(2048, 8, 1)),
    "batched_solve_32": partial(solve, cuda=(4096, 32, 1), cpu=(256, 32, 1)),
    "batched_eigh_8": batched_eigh,
    "batched_svd_16": batched_svd,
    "truncated_svd_256": partial(truncated_svd, cuda=256, cpu=64),
    "truncated_svd_1024": partial(truncated_svd, cuda=1024, cpu=256),
    "qr": qr,
    "gaussian_process": gaussian_process,
    "mps_overlap": mps_overlap,
    "mera": mera,
    "phase_retrieval": phase_retrieval,
    "add_untaped": partial(eager_add, grad=False),
    "add_taped": partial(eager_add, grad=True),
}
PER_OP = ("add_untaped", "add_taped")  # run by eager contestants only

# The same kinds of work away from the race's shapes, for sweep.py.
SWEEP = {
    "softmax_odd": partial(softmax, shape=(4093, 4099)),
    "softmax_short": partial(softmax, shape=(1 << 20, 10)),
    "softmax_long": partial(softmax, shape=(32, 500_000)),
    "softmax_leading": partial(softmax, shape=(4096, 4096), axis=0),
    "softmax_middle": partial(softmax, shape=(64, 512, 512), axis=1),
    "softmax_transposed": partial(softmax, shape=(4096, 4096), turned=True),
    "softmax_float64": partial(softmax, shape=(4096, 2048), dtype=np.float64),
    "layer_norm_odd": partial(layer_norm, shape=(16383, 1001)),
    "layer_norm_short": partial(layer_norm, shape=(1 << 19, 24)),
    "layer_norm_long": partial(layer_norm, shape=(512, 32768)),
    "layer_norm_float64": partial(layer_norm, shape=(8192, 1024), dtype=np.float64),
    "chain_odd": partial(chain, size=(1 << 24) + 1),
    "chain_float64": partial(chain, size=1 << 23, dtype=np.float64),
    "complex_fit": complex_fit,
    "complex_solve_13": partial(complex_solve, n=13),
    **{f"batched_solve_{n}": partial(solve, cuda=(8192, n, 1), cpu=(512, n, 1)) for n in (5, 13, 27)},
    **{f"batched_eigh_{n}": partial(batched_eigh, n=n) for n in (5, 13, 27)},
    **{f"batched_svd_{n}": partial(batched_svd, n=n) for n in (5, 13, 27)},
    "softmax_odd_x10": partial(softmax, shape=(40930, 4099)),
    "batched_solve_13_x10": partial(solve, cuda=(81920, 13, 1), cpu=(5120, 13, 1)),
}
