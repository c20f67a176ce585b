"""`pullback.random`: its stream, its distributions, and its derivatives."""

import numpy as np
import pytest
import scipy.special as sp
import scipy.stats as st

import pullback as pb
from pullback import random
from pullback.random import continuous, keys
from pullback.testing import Case, assert_close, check_grads, normal, to_numpy

COUNT = 20_000
UNLIKELY = 1e-4  # the p-value below which a sample is refused. The keys are fixed, so none is by chance


@pytest.fixture
def key(device):
    return random.key(2024, device=device)


@pytest.fixture(scope="module")
def jax():
    jax = pytest.importorskip("jax")
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        yield jax


def eager_and_compiled(f, monkeypatch):
    for mode in ("never", "always"):
        monkeypatch.setenv("PULLBACK_CPU_COMPILE", mode)
        yield pb.jit(lambda *args: f(*args))


@pytest.mark.parametrize(
    ("words", "counter", "expected"),
    [  # the known answers that Random123 publishes
        ((0, 0), 0, 0x6B20015999BA4EFE),
        ((0xFFFFFFFF, 0xFFFFFFFF), 0xFFFFFFFFFFFFFFFF, 0x1CB996FCBB002BE7),
        ((0x13198A2E, 0x03707344), 0x243F6A8885A308D3, 0xC4923A9C483DF7A0),
    ],
)
def test_threefry(words, counter, expected, device):
    operands = [pb.asarray(np.array([x], np.uint32), device=device) for x in words]
    operands.append(pb.asarray(np.array([counter], np.uint64), device=device))
    assert keys.threefry(*operands).tolist() == [expected]
    assert pb.prepare(pb.make_program(keys.threefry, *operands), device).run(*operands).tolist() == [expected]


def test_the_stream_never_changes(device):
    key = random.key(42, device=device)
    assert key.tolist() == [0, 42]
    assert random.split(key).tolist() == [[1832780943, 270669613], [64467757, 2916123636]]
    assert random.fold_in(key, 7).tolist() == [2547012911, 1371500959]
    assert random.bits(key, 2, pb.uint32).tolist() == [2098992034, 2919706841]
    assert random.uniform(key, 2).tolist() == [0.4267275666499091, 0.015010069515314584]
    assert random.normal(key, 2).tolist() == pytest.approx(
        [-0.18471174528191162, -2.169824560397754], rel=1e-14
    )


def exact_draws(r, key):
    return [
        r.split(key, (2, 3)),
        r.fold_in(key, 2**32 - 1),
        *(r.bits(key, (5, 7), dtype) for dtype in ("uint8", "uint16", "uint32", "uint64")),
        *(
            r.uniform(key, (999,), dtype, *ends)
            for dtype in ("float32", "float64")
            for ends in ((), (-0.3, 1.9))
        ),
        r.randint(key, (99,), -3, 1000),
        r.randint(key, (99,), 0, 2**40),
        r.randint(key, (99,), 0, 256, "uint8"),
        r.bernoulli(key, 0.3, (99,)),
        r.rademacher(key, (9,)),
    ]


def rounded_draws(r, key):
    return [
        *(r.normal(key, (9, 111), dtype) for dtype in ("float32", "float64", "complex64", "complex128")),
        *(f(key, (99,)) for f in (r.exponential, r.laplace, r.gumbel, r.logistic)),
        r.truncated_normal(key, -1, 2, (99,)),
    ]


@pytest.mark.slow
def test_the_stream_is_jaxs(jax, device, monkeypatch):
    seed = 2**40 + 5
    theirs = jax.random.PRNGKey(seed)
    exact, rounded = exact_draws(jax.random, theirs), rounded_draws(jax.random, theirs)
    key = random.key(seed, device=device)
    for draws in eager_and_compiled(
        lambda key: (exact_draws(random, key), rounded_draws(random, key)), monkeypatch
    ):
        ours = draws(key)
        for got, want in zip(ours[0], exact, strict=True):
            np.testing.assert_array_equal(to_numpy(got), np.asarray(want), strict=True)
        assert_close(ours[1], [np.asarray(want) for want in rounded])


@pytest.mark.slow
def test_seeds_and_selections_are_jaxs(jax, key):
    for seed in (-1, 2**63 - 1, np.int32(-5), np.uint8(7), np.int64(-(2**40))):
        assert (
            random.key(seed).tolist()
            == pb.jit(random.key)(seed).tolist()
            == jax.random.PRNGKey(seed).tolist()
        )
    x = np.arange(24.0).reshape(4, 6)

    def draws(r, key, x):
        return [
            r.permutation(key, 2000),
            r.permutation(key, x, 1, True),
            r.choice(key, x, (2, 2), False, axis=1),
            r.choice(key, 6, (9,), p=x[0]),
            r.categorical(key, x / 9, 0, (3, 6)),
            r.categorical(key, x / 9, shape=(2, 4), replace=False),
            r.orthogonal(key, 3, m=4),
        ]

    theirs = draws(jax.random, jax.random.PRNGKey(2024), x)
    assert_close(draws(random, key, pb.asarray(x, device=key.device)), [np.asarray(y) for y in theirs])


CONTINUOUS = {
    "uniform": (lambda key, n, dtype: random.uniform(key, n, dtype, -1, 3), st.uniform(-1, 4)),
    "normal": (random.normal, st.norm()),
    "exponential": (random.exponential, st.expon()),
    "laplace": (random.laplace, st.laplace()),
    "gumbel": (random.gumbel, st.gumbel_r()),
    "logistic": (random.logistic, st.logistic()),
    "cauchy": (random.cauchy, st.cauchy()),
    "maxwell": (random.maxwell, st.maxwell()),
    "double_sided_maxwell": (
        lambda key, n, dtype: abs(random.double_sided_maxwell(key, 1, 2, n, dtype) - 1),
        st.maxwell(scale=2),
    ),
    "ball": (lambda key, n, dtype: random.ball(key, 3, 2, n, dtype)[:, 0], st.beta(2, 2, -1, 2)),
}
WITH_PARAMETERS = {  # each row of parameters is drawn in the same call
    "truncated_normal": (st.truncnorm, [(-1, 2), (9, np.inf), (-np.inf, -50), (200, 200.01), (29.9, 31)]),
    "lognormal": (st.lognorm, [(0.5,)]),
    "pareto": (st.pareto, [(3,)]),
    "rayleigh": (lambda scale: st.rayleigh(scale=scale), [(2,)]),
    "gamma": (st.gamma, [(0.2,), (1,), (2.5,), (1e6,)]),
    "loggamma": (st.loggamma, [(1e-3,), (4,)]),
    "weibull_min": (lambda scale, c: st.weibull_min(c, scale=scale), [(2, 0.7)]),
    "triangular": (lambda a, c, b: st.triang((c - a) / (b - a), a, b - a), [(-1, 0, 3), (0, 0, 1)]),
    "f": (st.f, [(3, 8)]),
    "generalized_normal": (st.gennorm, [(0.7,), (50,)]),
    "chisquare": (st.chi2, [(3,)]),
    "beta": (st.beta, [(0.3, 0.7), (20, 3)]),
    "t": (st.t, [(1,), (7.5,), (np.inf,)]),
}
PRECISIONS = [pytest.param(pb.float32, marks=pytest.mark.slow), pb.float64]


def columns(rows, key):
    return [pb.asarray(column, device=key.device) for column in np.array(rows, float).T]


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
@pytest.mark.parametrize("name", CONTINUOUS)
def test_distribution(name, dtype, key):
    sample, exact = CONTINUOUS[name]
    x = sample(key, COUNT, dtype)
    assert (x.dtype, x.device) == (dtype, key.device)
    assert st.kstest(to_numpy(x), exact.cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
@pytest.mark.parametrize("name", WITH_PARAMETERS)
def test_distribution_with_parameters(name, dtype, key):
    exact, rows = WITH_PARAMETERS[name]
    x = getattr(random, name)(key, *columns(rows, key), (COUNT, len(rows)), dtype)
    assert (x.dtype, x.device) == (dtype, key.device)
    for sample, row in zip(to_numpy(x).T.astype(float), rows):
        assert st.kstest(sample, exact(*row).cdf).pvalue > UNLIKELY, row


DISCRETE = {
    "poisson": (st.poisson, [(0.2,), (9.9,), (10,), (300,), (1e15,)]),
    "binomial": (st.binom, [(5, 0.4), (100, 0.95), (20, 0.5), (1000, 0.7), (1e14, 0.3), (1e9, 2e-9)]),
    "geometric": (st.geom, [(0.3,), (1e-6,)]),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_counts(name, key):
    exact, rows = DISCRETE[name]
    x = getattr(random, name)(key, *columns(rows, key), (COUNT, len(rows)))
    jitter = np.random.default_rng(0).random(COUNT)  # spreads each count over its step of the distribution
    for sample, row in zip(to_numpy(x).T, rows):
        law = exact(*row) if row[0] < 1e12 else st.norm(exact(*row).mean(), exact(*row).std())
        levels = jitter * law.cdf(sample) + (1 - jitter) * law.cdf(sample - 1)
        assert st.kstest(levels, "uniform").pvalue > UNLIKELY, row


@pytest.mark.slow
def test_multinomial(key):
    counts = to_numpy(random.multinomial(key, 50, [0.2, 0, 0.7, 0.1, 0], shape=(COUNT, 5), dtype=int))
    assert (counts.sum(1) == 50).all()
    exact = st.multinomial(50, [0.2, 0, 0.7, 0.1, 0])
    np.testing.assert_allclose(counts.mean(0), exact.mean(), 0.01)
    np.testing.assert_allclose(np.cov(counts.T), exact.cov(), 0.15)


def test_certain_outcomes(key):
    assert random.poisson(key, [0, 0]).tolist() == [0, 0]
    assert random.binomial(key, [0, 7, 7], [0.5, 0, 1]).tolist() == [0, 0, 7]
    assert random.geometric(key, 1.0).tolist() == 1
    assert random.bernoulli(key, [0.0, 1.0]).tolist() == [False, True]
    np.testing.assert_array_equal(
        to_numpy(random.gamma(key, [0, np.inf, -1, np.nan])), [0, np.inf, np.nan, np.nan]
    )
    assert random.categorical(key, [[-np.inf, 0], [np.inf, 0]]).tolist() == [1, 0]
    assert np.isnan(to_numpy(random.uniform(key, (), None, 2, 1)))
    assert random.normal(key, (0, 3)).shape == random.gamma(key, 2.0, (0, 3)).shape == (0, 3)
    assert random.choice(key, 0, (0,)).shape == random.permutation(key, 0).shape == (0,)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-7, 3 * 2**29, pb.int32),
        (0, 3 * 2**62, pb.uint64),
        (-(2**63), 2**63, pb.int64),
        (0, 2**32, pb.uint32),
    ],
)
def test_long_spans_of_integers_have_no_bias(low, high, dtype, key):
    x = to_numpy(random.randint(key, COUNT, low, high, dtype))
    assert x.dtype == dtype
    assert st.kstest((x.astype(float) - low) / (high - low), "uniform").pvalue > UNLIKELY


def test_selections(key):
    weights = np.array([1.0, 0, 2, 5])
    for x in (
        random.choice(key, 4, COUNT, p=weights.tolist()),
        random.categorical(key, pb.log(pb.asarray(weights, pb.float32, device=key.device)), shape=COUNT),
        pb.vmap(lambda key: random.choice(key, 4, 3, False, weights.tolist())[0])(random.split(key, COUNT)),
    ):
        counts = np.bincount(to_numpy(x), minlength=4)
        assert counts[1] == 0
        assert st.chisquare(counts[[0, 2, 3]], COUNT * weights[[0, 2, 3]] / 8).pvalue > UNLIKELY
    assert abs(float(random.categorical(key, [1e30, 1e30], shape=COUNT).mean()) - 0.5) < 0.02
    orders = to_numpy(pb.vmap(lambda key: random.permutation(key, 3))(random.split(key, 6000)))
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6
    assert st.chisquare(counts).pvalue > UNLIKELY


def test_vectors_and_matrices(key):
    weights = to_numpy(random.dirichlet(key, [0.5, 2, 3], COUNT))
    np.testing.assert_allclose(weights.sum(1), 1)
    assert st.kstest(weights[:, 0], st.beta(0.5, 5).cdf).pvalue > UNLIKELY
    np.testing.assert_allclose(to_numpy(random.dirichlet(key, [1e-6] * 3, 9)).sum(1), 1)

    full, singular = [[2.0, 0.6], [0.6, 1]], [[1.0, 3], [3, 9]]
    for cov, method in ((full, "cholesky"), (singular, "eigh"), (singular, "svd")):
        x = to_numpy(random.multivariate_normal(key, [1, -1], cov, COUNT, method=method))
        np.testing.assert_allclose(x.mean(0), [1, -1], atol=0.08)
        np.testing.assert_allclose(np.cov(x.T), cov, 0.06)

    for sample in (random.orthogonal, random.unitary):
        q = to_numpy(sample(key, 3, 4000))
        np.testing.assert_allclose(q @ q.conj().mT, np.broadcast_to(np.eye(3), q.shape), atol=1e-13)
        trace = np.trace(q, axis1=1, axis2=2)  # under the Haar measure it has mean 0 and mean square 1
        assert abs(trace.mean()) < 0.06
        assert abs(np.mean(abs(trace) ** 2) - 1) < 0.1
    assert st.kstest(np.angle(q[:, 0, 0]), st.uniform(-np.pi, 2 * np.pi).cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("method", ["eigh", "svd"])
@pytest.mark.parametrize("cov", [-np.eye(2), [[0.0, 1], [1, 0]], [[1.0, 2], [2, 1]], np.eye(8) - 0.25])
def test_an_indefinite_covariance_gives_nan(cov, method, key):
    assert pb.isnan(random.multivariate_normal(key, pb.zeros(len(cov)), pb.asarray(cov), method=method)).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_svd_takes_a_covariance_that_rounding_made_indefinite(dtype, key):
    x = pb.asarray(np.linspace(0, 1, 30, dtype=dtype))
    for cov in pb.exp(-((x - x[:, None]) ** 2)), pb.outer(x, x), pb.outer(x, 0 * x):
        assert pb.isfinite(random.multivariate_normal(key, 0 * x, cov, method="svd")).all()


def test_a_gamma_draw_keeps_its_quantile(key):
    a = np.array([1e-3, 0.3, 1, 2, 7.5, 400])
    log_x, slope = pb.jvp(
        lambda a: random.loggamma(key, a), *([pb.asarray(v, device=key.device)] for v in (a, a))
    )
    level = st.loggamma.cdf(to_numpy(log_x), a)
    above, below = (st.loggamma.ppf(level, a * (1 + step)) for step in (1e-6, -1e-6))
    np.testing.assert_allclose(to_numpy(slope), (above - below) / 2e-6, 1e-6)


@pytest.mark.slow
def test_second_derivative_of_a_gamma_draw(key):
    a = pb.asarray(2.5, device=key.device)
    level = sp.gammainc(2.5, float(random.gamma(key, a)))
    want = sp.gammaincinv(2.5 + 1e-3 * np.array([-1, 0, 1]), level) @ [1e6, -2e6, 1e6]
    assert float(pb.grad(pb.grad(lambda a: random.gamma(key, a)))(a)) == pytest.approx(want, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statistic", "slope"),
    [  # of the mean of each, at 3
        (lambda key, a: random.beta(key, a, 2.0, COUNT), 2 / 25),
        (lambda key, a: random.dirichlet(key, pb.stack([a, pb.ones_like(a)]), COUNT)[:, 0], 1 / 16),
        (lambda key, a: random.t(key, 4 * a, COUNT) ** 2, -8 / 100),
    ],
)
def test_gradients_of_expectations(statistic, slope, key):
    got = pb.grad(lambda a: statistic(key, a).mean())(pb.asarray(3.0, device=key.device))
    assert float(got) == pytest.approx(slope, 0.1)


def test_derivatives_of_formulas(key):
    def draws(a, b):
        cov = pb.stack([pb.stack([b, a]), pb.stack([a, 2 * b])])
        return (
            random.uniform(key, 3, None, a, b),
            random.multivariate_normal(key, pb.stack([a, b]), cov),
            random.lognormal(key, a),
            random.permutation(key, cov),
        )

    ends = [pb.asarray(x, device=key.device) for x in (0.4, 1.5)]
    check_grads(draws, ends, 1)
    check_grads(
        lambda a, b: random.truncated_normal(key, pb.stack([a, a + 40]), pb.stack([b, b + 40])), ends, 1
    )


@pytest.mark.slow
def test_transforms_give_the_eager_draws(key):
    def draws(key):
        return (
            random.normal(key, 3),
            random.gamma(key, 0.7, 2),
            random.poisson(key, [3, 30]),
            random.bits(key),
        )

    many = random.split(key, 4)
    want = [np.stack([to_numpy(y) for y in column]) for column in zip(*map(draws, many))]
    mapped = pb.jit(pb.vmap(draws))
    for _ in range(5):  # until a CUDA graph replays
        assert_close(mapped(many), want)
    assert_close(pb.scan(lambda _, key: (None, draws(key)), None, many)[1], want)


@pytest.mark.llvm
def test_draws_fuse_into_their_readers(key):
    def noisy(key, x):
        return pb.sum(x * random.normal(key, x.shape, x.dtype))

    x = pb.ones((300, 200), pb.float32, device=key.device)
    program = pb.make_program(noisy, key, x)
    assert len(str(program).splitlines()) < 40
    steps = pb.prepare(program, key.device).explain()
    (hashing,) = (line for line in steps.splitlines() if "bitwise_xor" in line)
    assert "sum" in hashing
    assert "python" not in steps


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("random.normal(0)", TypeError, r"normal: needs a key.*random.key\(seed\)"),
        ("random.normal(random.split(key))", ValueError, "one key.*vmap"),
        ("random.key(0.5)", TypeError, "seed must be an integer"),
        ("random.key(2**64)", OverflowError, "64 bits"),
        ("random.fold_in(key, 2**32)", OverflowError, "32 bits"),
        ("random.uniform(key, 3, int)", TypeError, "uniform: dtype"),
        ("random.uniform(key, 3, 'nothing')", TypeError, "uniform: dtype"),
        ("random.uniform(key, (2.5,))", TypeError, "uniform: needs an integer"),
        ("random.uniform(key, -1)", ValueError, "negative"),
        ("random.gamma(key, [1, 2], 3)", ValueError, "does not broadcast"),
        ("random.gamma(key, 1j)", TypeError, "real"),
        ("random.randint(key, 3, 5, 5)", ValueError, "minval < maxval"),
        ("random.randint(key, 3, 0, 257, 'uint8')", ValueError, "range of uint8"),
        ("random.randint(key, 3, 0, 2.5)", TypeError, "integers"),
        ("random.bernoulli(key, float('nan'))", ValueError, "NaN"),
        ("random.poisson(key, -1)", ValueError, "lam >= 0"),
        ("random.poisson(key, 1e3, dtype='int8')", ValueError, "does not fit int8"),
        ("random.choice(key, 3, 4, replace=False)", ValueError, "4 from 3 without replacement"),
        ("random.choice(key, 2, p=[1, -1])", ValueError, "weights >= 0"),
        ("random.choice(key, 2, 2, False, [1, 0])", ValueError, "positive weight for each"),
        ("random.choice(key, 2, p=[1])", ValueError, "one weight for each"),
        ("random.categorical(key, [-float('inf')] * 2)", ValueError, "all -inf"),
        ("random.dirichlet(key, 1.0)", ValueError, "axis"),
        ("random.multivariate_normal(key, [0, 0], [[1]])", ValueError, "cov"),
        ("random.multivariate_normal(key, [0], [[-1]])", np.linalg.LinAlgError, "cholesky"),
    ],
)
def test_bad_input(call, error, words, key):
    with pytest.raises(error, match=words) as caught:
        eval(call, {"random": random, "key": key}).tolist()
    assert isinstance(caught.value, pb.PullbackError)


def test_stretch(device):
    case = Case(continuous.stretch, normal(5), normal(5), normal(5), reference=lambda u, a, b: u * a + b)
    case.check(pb.float64, device)
