"""Grouped programs give what NumPy gives, and the derivatives of the program that runs op by op."""

import itertools

import numpy as np
import pytest
from groups.blocks import mixed, moves, random_blocks

import pullback as pb
from pullback.errors import LinAlgError
from pullback.testing import assert_close

DTYPES = "float64", "complex128", "float32", "complex64"


def seeds(quick, total):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(total)]


def assert_same_bits(got, wanted):
    for x, y in zip(got, wanted, strict=True):
        assert x.shape == y.shape
        assert x.tobytes() == np.ascontiguousarray(y).tobytes()


def on_host(f, *args):
    return [
        np.asarray(y) for y in pb.tree.leaves(f(*pb.tree.map(lambda x: pb.asarray(x, device="cpu"), args)))
    ]


@pytest.mark.parametrize("seed", seeds(2, 24))
def test_moved_data_keeps_its_bits(seed, run):
    blocks = random_blocks([(4, 6), (2, 3, 4), (12, 1), (6, 6, 2), (8, 18), (1, 1)], DTYPES[seed % 4], seed)
    for x in blocks[:-1]:
        x.flat[:3] = 0.0, -0.0, np.inf
    got, steps = run(lambda blocks: moves(pb, blocks, seed), blocks)
    assert_same_bits(got, moves(np, blocks, seed))
    assert "cop" in steps and "concatenate" not in steps


@pytest.mark.parametrize("seed", seeds(0, 6))
def test_the_gradient_of_moved_data(seed, run):
    blocks = random_blocks([(4, 6), (2, 3, 4), (12, 1), (6, 6, 2), (8, 18)], DTYPES[seed % 2], seed)

    def pulled(blocks):
        results, pull = pb.vjp(lambda blocks: moves(pb, blocks, seed), blocks)
        return pull(results)

    for got, wanted in zip(run(pulled, blocks)[0], on_host(pulled, blocks), strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_cotangents_of_slices_are_added_to_zero(dtype, run):
    """So -0.0 becomes 0.0 where two are added, and gaps are 0.0."""
    blocks = [np.ones((n, 9), dtype) for n in range(2, 10)]

    def pulled(blocks):
        parts, pull = pb.vjp(lambda xs: [(x[:, 1:3], x[:, 3:4], x[:, 6:8]) for x in xs], blocks)
        return pull(pb.tree.map(lambda x: -(x - x), parts))

    got, steps = run(pulled, blocks)
    assert_same_bits(got, [np.zeros_like(x) for x in blocks])
    assert "cop" in steps


@pytest.mark.parametrize("seed", seeds(1, 14))
def test_random_programs(seed, run):
    dtype = DTYPES[seed % 4]
    blocks = random_blocks(np.random.default_rng(seed).integers(2, 40, (7, 2)).tolist(), dtype, seed)
    got, steps = run(lambda blocks: mixed(pb, blocks, seed), blocks)
    for x, y in zip(got, mixed(np, [x.astype(np.result_type(x, float)) for x in blocks], seed), strict=True):
        np.testing.assert_allclose(x, y, atol=1e4 * np.finfo(dtype).eps * abs(y).max(), rtol=0)
    assert "group" in steps


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 24))
def test_the_gradients_of_random_programs(seed, run):
    blocks = random_blocks(
        np.random.default_rng(seed).integers(2, 20, (5, 2)).tolist(), DTYPES[seed % 2], seed
    )
    f = pb.value_and_grad(lambda blocks: sum(pb.sum(abs(y) ** 2) for y in mixed(pb, blocks, seed)))
    got, steps = run(f, blocks)
    for x, y in zip(got, on_host(f, blocks), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-10 * abs(y).max(), rtol=0)
    assert "group" in steps


@pytest.mark.parametrize("dtype", ["int8", "int64", *DTYPES])
def test_products_of_any_shape(dtype, run):
    sizes = [(1, 1, 1), (1, 7, 33), (33, 5, 1), (17, 1, 16), (16, 130, 15), (3, 3000, 2), (700, 3, 600)]
    arrays = [
        3 * x for x in random_blocks([s for m, k, n in sizes for s in ((m, k), (n, k))], DTYPES["c" in dtype])
    ]
    arrays = [x.round().astype(dtype) for x in arrays]

    def products(xs):
        return [a @ b.conj().T for a, b in zip(xs[::2], xs[1::2])]

    got, steps = run(products, arrays)
    for x, y in zip(got, products(arrays), strict=True):
        np.testing.assert_array_equal(x, y)
    assert "group" in steps


@pytest.mark.slow
def test_more_blocks_than_a_launch_has_addresses(run):
    blocks = random_blocks([(2 + i % 3, 3) for i in range(700)], "float64")

    def f(xp, blocks):
        return (
            xp.concatenate(blocks),
            xp.concatenate(blocks[::-1]),
            [x @ y.T for x, y in itertools.pairwise(blocks)],
        )

    for x, y in zip(run(lambda xs: f(pb, xs), blocks)[0], pb.tree.leaves(f(np, blocks)), strict=True):
        assert_close(x, y)


@pytest.mark.parametrize("name", ["svdvals", "eigvalsh", "inv", "cholesky", "qr"])
def test_factorizations_for_the_vendors_library(name, run):
    blocks = [
        x @ x.T / len(x) + np.eye(len(x)) for x in random_blocks([(n, n) for n in (150, 7, 99, 200)], float)
    ]

    def f(xp, blocks):
        return [abs(y) for y in pb.tree.leaves([getattr(xp.linalg, name)(x) for x in blocks])]

    got, steps = run(lambda blocks: f(pb, blocks), blocks)
    for x, y in zip(got, f(np, blocks), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-11)
    assert "group" in steps


@pytest.mark.parametrize("bad", [0, 3])
@pytest.mark.parametrize(
    ("name", "spoil"),
    [("svd", np.nan), ("solve", 0), ("cholesky", -1)],
    ids=["nan", "singular", "indefinite"],
)
def test_a_failed_block_raises_and_names_the_op(name, spoil, bad, device, monkeypatch):
    monkeypatch.setenv("PULLBACK_CPU_COMPILE", "always")
    one = {"svd": pb.linalg.svdvals, "solve": lambda x: pb.linalg.solve(x, x), "cholesky": pb.linalg.cholesky}
    f = pb.jit(lambda blocks: [one[name](x) for x in blocks])
    good = [pb.asarray(np.eye(n), device=device) for n in (20, 21, 30, 100)]
    for _ in range(4):
        f(good)
    with pytest.raises(LinAlgError, match=name):
        f([x * spoil if i == bad else x for i, x in enumerate(good)])
        pb.synchronize(device)
    assert [float(y.max()) for y in f(good)] == pytest.approx([1] * 4)


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["scan", "while_loop", "cond"])
def test_groups_in_the_body_of_a_loop(loop, run):
    blocks = [x / 20 for x in random_blocks([(n, n) for n in (45, 70, 66, 90, 51)], float)]

    def step(xp, xs):
        return [xp.tanh(x @ x.T + x) * xp.linalg.eigvalsh(x + x.T)[-1] for x in xs]

    def f(xs):
        if loop == "scan":
            return pb.scan(lambda xs, _: (step(pb, xs), None), xs, None, length=3)[0]
        if loop == "cond":
            return pb.cond(xs[0][0, 0] < 9, lambda xs: step(pb, step(pb, step(pb, xs))), lambda xs: xs, xs)
        return pb.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, step(pb, s[1])), (0, xs))[1]

    for x, y in zip(run(f, blocks)[0], step(np, step(np, step(np, blocks))), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-11)


@pytest.mark.parametrize(
    "starts",
    [range(0, 96, 8), range(88, -1, -8), [*range(0, 40, 8), *range(50, 90, 8)], [0, 4, *range(8, 96, 8)]],
)
def test_the_cotangents_of_many_slices_need_no_scatter(starts, device):
    x = random_blocks([(3, 96)], "float64")[0]
    f, wanted = pb.grad(lambda x: sum(at * pb.sum(x[:, at : at + 8] ** 2) for at in starts)), np.zeros_like(x)
    for at in starts:
        wanted[:, at : at + 8] += 2 * at * x[:, at : at + 8]
    assert_close(f(pb.asarray(x)), wanted)
    assert "scatter" not in str(pb.make_program(f, x))
