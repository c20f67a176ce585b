"""Loops whose carries alias, are empty or have odd dtypes, against the same programs run op by op."""

import numpy as np
import pytest
from loops.bodies import run

import pullback as pb

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape)


def whole(x):
    return x.astype(pb.int64)


def counted_updates(c, x):
    def step(state):
        return state[0] + 1, state[1].at[state[0]].multiply(x)

    return pb.while_loop(lambda state: state[0] < 4, step, (0, c))[1], c


def crossed_updates(c, x):
    a, b = c
    return pb.cond(x > 0, lambda: (a.at[3].add(x), a), lambda: (b, b.at[whole(x)].set(x))), a[3]


def congruential(c, _):
    return c * 1103515245 + 12345 + c // 7 - c % 5 + (c >> 3) + c.max() + c @ c, pb.cumsum(c)


def searches(table, x):
    return table, (pb.searchsorted(table, x), pb.searchsorted(table, x, side="right"), pb.argsort(x))


# A step, the first carry, and the rows.
LOOPS = {
    "empty": (lambda c, x: ((c[0] * x, c[1] + x + c[0].sum()), c[0]), (normal(0, 3), normal()), normal(5)),
    "no carry": (lambda c, x: (c, (pb.sort(x), x, 3.0, pb.arange(3))), (), normal(7, 12)),
    "one step": (lambda c, x: (x, c), normal(20), normal(1, 20)),
    "one array twice": (lambda c, i: ((c[0].at[i].set(c[1][0]),) * 2, c[1]), (normal(30),) * 2, np.arange(4)),
    "transposed": (lambda c, _: (c.T + c, c.reshape(-1)[::-7]), normal(5, 5), normal(3)),
    "inner loop reads what it copied": (
        lambda c, x: (c + pb.fori_loop(0, 5, lambda i, v: v.at[i].add(c[i + 1] + v[i - 1]), c), c),
        normal(30),
        normal(3),
    ),
    "inner while": (counted_updates, normal(30), normal(3)),
    "branches cross": (crossed_updates, (normal(30), normal(30)), normal(9)),
    "rows and columns": (
        lambda c, i: (c.at[i].set(2 * c[i - 1]).at[:, i].add(c[:, 0]), None),
        normal(21, 19),
        np.arange(5),
    ),
    "repeated places": (
        lambda c, x: (c.at[whole(abs(x) * 2) % 3].set(x).at[whole(x)].max(x), c),
        normal(12),
        normal(5, 12),
    ),
    "bools": (
        lambda c, x: (pb.roll(c, 1) ^ (x > 0), (c.all(), c.any(), c.sum(), c.argmax())),
        normal(37) > 0,
        normal(5, 37),
    ),
    "overflow": (congruential, (99 * normal(13)).astype(np.int32), normal(9)),
    "bytes": (
        lambda c, _: (c * 37 + pb.flip(c), c**2),
        RNG.integers(256, size=70, dtype=np.uint8),
        normal(9),
    ),
    "three axes": (lambda c, x: (pb.sin(c) + x, c.sum((0, 2))), normal(3, 5, 7), normal(4, 3, 5, 7)),
    "lanes last": (
        lambda c, x: (pb.stack([c[1] * x[0], c[0] + c[2], c[1]]), c.mean(1)),
        normal(3, 50),
        normal(4, 3, 50),
    ),
    "windows": (
        lambda c, _: (pb.sliding_window_view(pb.pad(c, 1, mode="wrap"), 3) @ pb.sin(c[:3]), None),
        normal(15),
        normal(3),
    ),
    "ties and NaN": (
        searches,
        np.array([-0.0, 1, 1, 2, np.inf, np.nan]),
        np.array([[0, 1, np.nan], [np.inf, -1, -1]]),
    ),
    "products": (lambda c, x: (c + pb.cumprod(x * c) / 9 + x.prod(), None), normal(11), normal(3, 11)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_corner(name, backend):
    step, first, xs = LOOPS[name]
    leaves, structure = pb.tree.flatten(first)

    def f(xs, *leaves):
        return pb.scan(step, pb.tree.unflatten(structure, leaves), xs)

    carry, ys = pb.tree.map(pb.asarray, first), []
    for x in pb.asarray(xs):
        carry, y = step(carry, x)
        ys.append(pb.tree.leaves(y))
    got, (_,) = run(f, [xs, *leaves], backend)
    wanted = [*pb.tree.leaves(carry), *(np.stack([np.asarray(y) for y in column]) for column in zip(*ys))]
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, np.asarray(b), rtol=1e-10, atol=1e-13, strict=True)


def test_a_scan_may_compute_again_all_that_a_map_gave_it(backend):
    def f(rows):
        return pb.scan(lambda total, row: (0.5 * total + row, None), pb.zeros(8), pb.map(pb.square, rows))[0]

    rows = normal(10_000, 8)
    got = pb.jit(f)(pb.asarray(rows, device=backend)).to_device("cpu")
    np.testing.assert_allclose(got, 0.5 ** np.arange(len(rows))[::-1] @ rows**2)
