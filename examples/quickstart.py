"""Fit through solve, einsum and softmax: recover a linear system from the attention pattern it induces."""

import numpy as np
from options import check, run

import pullback as pb


def pattern(a, b):
    x = pb.linalg.solve(a, b)
    return pb.nn.softmax(pb.einsum("ik,jk->ij", x, x), axis=-1)


def loss(a, b, target):
    return pb.sum((pattern(a, b) - target) ** 2)


def main(options):
    rng, n = np.random.default_rng(0), 8 if options.small else 32
    truth, b = np.eye(n) + 0.3 * rng.standard_normal((n, n)) / n**0.5, 0.5 * rng.standard_normal((n, 4))
    x = np.linalg.solve(truth, b)
    target = np.exp(x @ x.T) / np.exp(x @ x.T).sum(axis=1, keepdims=True)

    a, b, target = (pb.asarray(v) for v in (np.eye(n), b, target))
    value, gradient = pb.jit(pb.value_and_grad(loss))(a, b, target)
    print(f"loss {float(value):.3g}, gradient norm {float(pb.linalg.norm(gradient)):.3g}")

    fit = pb.optimize.minimize(loss, a, (b, target), jit=True, progress=True, tol=1e-14)
    check("largest error in the pattern", float(pb.max(pb.abs(pattern(fit.x, b) - target))), 0, 1e-4)


if __name__ == "__main__":
    run(main)
