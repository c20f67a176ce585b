"""`abs` and norms of a zero whose tangent is 0 too: loud if it moves at second order, and else quiet."""

import itertools

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error::pullback.DerivativeWarning")

MODES = list(itertools.product([pb.jacfwd, pb.jacrev], repeat=2))
WEIGHTS = np.array([[1.0, 2], [3, -1]])


def hessians(f):
    """In each nesting of modes, and with `jit`, `vmap` or a loop on either side."""
    return [
        *(outer(inner(f)) for outer, inner in MODES),
        pb.hessian(pb.jit(f)),
        pb.jit(pb.hessian(f)),
        pb.jacrev(pb.jit(pb.jacfwd(f))),
        lambda x: pb.jacfwd(pb.vmap(pb.jit(pb.grad(f))))(x[None]).reshape(x.shape * 2),
        pb.hessian(lambda x: pb.vmap(f)(x[None])[0]),
        pb.hessian(lambda x: pb.map(f, x[None])[0]),
        pb.hessian(pb.checkpoint(f)),
    ]


def some_slow(cases, quick):
    return [name if name == quick else pytest.param(name, marks=pytest.mark.slow) for name in cases]


def layers(x, count):
    for _ in range(count):
        x = pb.tanh(x @ pb.asarray(WEIGHTS))
    return x


CURVED = {
    "difference": lambda x: abs(pb.cos(x[0]) - pb.cos(x[1])),
    "complex": lambda x: abs(pb.exp(1j * x[0]) - pb.cos(x[1]) - 1j * x[0]),
    "determinant": lambda x: abs(pb.linalg.det(pb.diag(x))),
    "matrix product": lambda x: pb.linalg.norm(pb.diag(x) @ pb.asarray(WEIGHTS) @ pb.diag(x)),
    "solve": lambda x: abs(pb.linalg.solve(pb.eye(2) + pb.diag(x), x) - x)[0],
    "product of zeros": lambda x: abs(x[0] * x[1] / pb.exp(x[0])),
    "product that cancels": lambda x: abs(2 * (x[0] * pb.exp(x[1]) - x[0])),
    "far square": lambda x: abs(layers(x * x, 6))[0],
    "very far square": lambda x: abs(layers(x * x, 40))[0],
    "under a written-out norm": lambda x: pb.sqrt(pb.sum((pb.cos(x) - pb.cos(x[::-1])) ** 2)),
    "std": lambda x: pb.std(pb.cos(x)),
    "root in jit": lambda x: pb.jit(lambda a, b: abs(a - b))(*pb.exp(x) - x),
    "difference in jit": lambda x: abs(pb.jit(lambda x: pb.exp(x[0]) - x[0] - pb.exp(x[1]) + x[1])(x)),
}


@pytest.mark.parametrize("name", some_slow(CURVED, "difference"))
def test_a_zero_that_moves_at_second_order_warns(name, device):
    for hessian in hessians(CURVED[name]):
        with pytest.warns(pb.DerivativeWarning):
            hessian(pb.zeros(2)).tolist()


def test_a_mixed_derivative_warns(device):
    def f(x, y):
        return abs(pb.linalg.det(pb.diag(pb.stack([x, y]))))

    for (outer, inner), staged in itertools.product(MODES, [lambda f: f, pb.jit]):
        with pytest.warns(pb.DerivativeWarning):
            outer(staged(inner(f)), 1)(pb.zeros(()), pb.zeros(())).item()


def distances(h):
    return pb.linalg.norm(h[:, None] - h, axis=-1)


def scanned(x):
    return pb.scan(lambda h, _: (layers(h, 1), None), x, None, length=2)[0]


# Each function with zeros that stay, and the same without them.
STILL = {
    "features": (lambda x: distances(layers(x, 2)), lambda x: 2 * pb.linalg.norm(pb.subtract(*layers(x, 2)))),
    "features from a loop": (
        lambda x: distances(scanned(x)),
        lambda x: 2 * pb.linalg.norm(pb.subtract(*scanned(x))),
    ),
    "distances in jit": (
        lambda x: pb.jit(distances)(pb.exp(x)),
        lambda x: 2 * pb.hypot(*pb.subtract(*pb.exp(x))),
    ),
    "scaled rows in a loop": (
        lambda x: pb.map(lambda row: pb.linalg.norm(x[0, 0] * (row - x) / x[1], axis=-1), x),
        lambda x: 2 * pb.linalg.norm(x[0, 0] * (x[0] - x[1]) / x[1]),
    ),
    "repeated row": (lambda x: distances(layers(x[[0, 0]], 2)), lambda x: 0 * x),
    "padding": (lambda x: abs(layers(pb.pad(x, ((0, 1), (0, 0))), 2)), lambda x: abs(layers(x, 2))),
    "mask": (lambda x: abs(pb.exp(x) * pb.eye(2)), lambda x: pb.exp(pb.diag(x))),
    "triangle": (
        lambda x: abs(pb.linalg.cholesky(x @ x.T)),
        lambda x: abs(pb.linalg.cholesky(x @ x.T)[[0, 1, 1], [0, 0, 1]]),
    ),
}


@pytest.mark.parametrize("name", some_slow(STILL, "features"))
def test_a_zero_that_nothing_moves_is_exact_and_quiet(name, device):
    (f, without), x = STILL[name], pb.asarray([[0.1, 0.3], [-0.2, 0.25]])
    want = pb.hessian(lambda x: pb.sum(without(x)))(x)
    for hessian in hessians(lambda x: pb.sum(f(x))):
        assert_close(hessian(x), want)


def test_an_even_power_of_a_curved_zero_is_exact_and_quiet(device):
    for hessian in hessians(lambda x: CURVED["difference"](x) ** 2 + x @ x)[:6]:
        assert_close(hessian(pb.zeros(2)), 2 * np.eye(2))
