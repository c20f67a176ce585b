"""The routines against NumPy. A row is an expression in `xp`, which stands for each library in turn."""

# ruff: noqa: E501 (a row is one line)

import ast
import contextlib
import inspect
import io
import operator
import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import routines
from pullback.testing import Case, assert_close, fixed, normal, to_numpy, uniform

METHODS = """linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf closest_observation
interpolated_inverted_cdf hazen weibull median_unbiased normal_unbiased""".split()  # noqa: SIM905

# The names that a row may use. Each call draws them again, in its dtype.
SAMPLES = {
    "v": normal(7),
    "u": normal(7),
    "s": normal(3),
    "m": normal(4, 6),
    "sq": normal(3, 3),
    "t": normal(2, 3, 4),
    "w": uniform(1, 4, 7),
    "q": lambda rng, dtype: rng.uniform(0.05, 0.95, 2),
    "grid": lambda rng, dtype: np.cumsum(rng.uniform(0.5, 1, 7)) - 3,
    "i": lambda rng, dtype: rng.integers(0, 3, 7),
    "n": lambda rng, dtype: rng.integers(-60, 60, 7),
    "mask": fixed([True, False, True, True, False, False, True]),
    "holes": lambda rng, dtype: np.where(np.eye(4, 6), np.nan, normal(4, 6)(rng, dtype)),
    "e": normal(0),
    "em": normal(0, 3),
}


def rows(text):
    return [line.strip() for line in text.strip().splitlines()]


# These take complex numbers too.
ANY = rows("""
    xp.float_power(w, v)
    xp.iscomplex(v), xp.isreal(v), xp.isrealobj(v) & mask
    xp.sort_complex(v)
    xp.lexsort([v, i]), xp.lexsort(t, axis=0)
    xp.median(m, 1), xp.median(v), xp.median(t, (0, 2), keepdims=True)
    xp.nanprod(holes, 0), xp.nancumsum(holes, 1), xp.nancumprod(holes)
    xp.nanvar(holes, 1, ddof=1), xp.nanstd(holes, keepdims=True)
    xp.cov(m), xp.cov(v, u, bias=True), xp.cov(m, rowvar=False, ddof=2), xp.cov(v)
    xp.cov(v, u, fweights=i + 1, aweights=grid + 4)
    xp.corrcoef(m), xp.corrcoef(v, u)
    xp.ediff1d(m), xp.ediff1d(v, u, 0), xp.ediff1d(e)
    xp.gradient(m), xp.gradient(t, 0.5, axis=-1, edge_order=2)
    xp.gradient(v, grid), xp.gradient(v, grid, edge_order=2), xp.gradient(m, 2.0, grid[:6])
    xp.trapezoid(m, dx=0.5, axis=0), xp.trapezoid(v, grid), xp.trapezoid(m, m * m), xp.trapezoid(e)
    xp.trapezoid(t, grid[:3], axis=1)
    xp.interp(3 * m.real, grid, v), xp.interp(3 * u.real, grid, v, -1, 2), xp.interp(q, grid[:1], v[:1])
    xp.interp(5 * u.real, grid, v, period=6.5)
    xp.cross(s, sq), xp.cross(t, sq[0], axisa=1, axisc=0), xp.cross(sq, sq.T, axis=0)
    xp.convolve(v, s), xp.convolve(s[:2], v, "same"), xp.convolve(v, u, "valid"), xp.convolve(v, 2)
    xp.correlate(v, s), xp.correlate(s[:2], v, "same"), xp.correlate(v, u[:4], "same"), xp.correlate(s, v, "full")
    xp.polyval(v, m), xp.polyval([1, 2, 3], v), xp.polyval(e, s)
    xp.polyadd(v, s), xp.polysub(s, v), xp.polymul(w, w[:3]), xp.polyder(v, 2), xp.polyint(v, 2, s)
    xp.polydiv(v, w[:3])[0], xp.polydiv(s, w)[0]
    xp.vander(v, 3), xp.vander(s, increasing=True), xp.vander(s, 0)
    xp.polyfit(grid, v, 2), xp.polyfit(grid[:4], m, 1, w=grid[:4] + 4)
    xp.atleast_3d(v), xp.dstack([m, m]), xp.hsplit(m, 2), xp.vsplit(m, [1]), xp.dsplit(t, 2), xp.hsplit(v, [2])
    xp.block([[sq, s[:, None]], [s, xp.zeros_like(s[0])]]), xp.block([v, u]), xp.block([[[s]], [[s]]])
    xp.r_[v, 0, u], xp.r_["0,2", v, u], xp.r_["1,2,0", v, u], xp.c_[v, u], xp.c_[sq, s], xp.r_[0:1:3j, v, 2:4]
    xp.rot90(m), xp.rot90(m, 2), xp.rot90(t, -1, (2, 0)), xp.rot90(m, 4), xp.rollaxis(t, 2), xp.rollaxis(t, 0, 3)
    xp.resize(v, (3, 4)), xp.resize(m, 5), xp.resize(e, 2), xp.diagflat(sq, 1)
    xp.select([mask, i > 0], [v, u], 2), xp.choose(i, [v, u, 1]), xp.choose(n, sq[:, :1], mode="wrap")
    xp.piecewise(v, [mask, i > 1], [lambda x: x * x, 2, lambda x: -x]), xp.piecewise(v, mask, [1])
    xp.delete(m, 1, 1), xp.delete(m, [0, -1, 0]), xp.delete(m, xp.s_[::2], 0), xp.delete(v, i[0])
    xp.insert(v, 2, s), xp.insert(m, 1, v[:4], 1), xp.insert(m, [1], v[:4, None], 1), xp.insert(v, i - 1, u)
    xp.insert(m, xp.s_[1:3], 5, 0), xp.insert(e, 0, 1)
    xp.compress([True, False, True], m, 0), xp.extract([[0, 1], [1, 1]], sq[:2, :2])
    xp.isin(v, v[::2]), xp.isin(t, m[:, 1:]), xp.isin(m, m[1:], invert=True), xp.isin(v, e)
    xp.array_equiv(v, [v, v]), xp.array_equiv(v, s), xp.array_equiv(v, u)
    xp.apply_along_axis(lambda x: x[:, None] * x[:2], 1, t), xp.apply_along_axis(xp.dot, 0, m, v[:4])
    xp.apply_over_axes(xp.sum, t, [0, -1])
    xp.vectorize(lambda a, b: (a * b, a))(s[:, None], v)
    xp.vectorize(lambda a, b: a @ b, signature="(m,n),(n)->(m)")(t[..., :3], sq[:, None])
    xp.vectorize(lambda a, p, b: a**p + b, excluded={1}, otypes="D")(v, 2, b=u)
    sq[xp.diag_indices_from(sq)], m[xp.tril_indices_from(m, 1)], m[xp.triu_indices_from(m, -1)], m[xp.ix_(i, i)]
""")
if hasattr(np, "matvec"):  # NumPy 2.2
    ANY += ["xp.matvec(t, m.T[:2]), xp.vecmat(s, t)"]
REAL = rows("""
    xp.cbrt(v), xp.logaddexp2(v, 30 * u), xp.i0(v)
    xp.divmod(v, w), xp.modf(3 * v), xp.frexp(v), xp.ldexp(v, i - 1)
    xp.partition(m, 2)[:, 2], xp.take(v, xp.argpartition(v, [1, -1])[1])
    xp.nanargmax(holes, 1), xp.nanargmin(holes, keepdims=True), xp.nanargmax(v)
    xp.quantile(m, 0.3), xp.quantile(m, q, 1), xp.quantile(t, [[0.0, 1.0]], (2, 0), keepdims=True)
    xp.percentile(v, 100 * q), xp.nanpercentile(holes, 40.0, 0), xp.nanquantile(holes, q, 1)
    xp.nanmedian(holes, 0), xp.nanmedian(holes)
    xp.quantile(v, q, method="inverted_cdf", weights=i + 1)
    xp.nanquantile(holes, q, 1, method="inverted_cdf", weights=xp.resize(grid + 4, (4, 6)))
    xp.digitize(m, grid), xp.digitize(m, grid[::-1], right=True), xp.digitize(i, [0, 1, 1, 2], True)
    xp.histogram(m, 4), xp.histogram(v, grid, weights=w), xp.histogram(m, 3, (-2, 3), density=True)
    xp.histogram(e, 2), xp.histogram_bin_edges(v, 3), xp.histogram(i * 0, 3), xp.histogram(n, [-9, 0, 9])
    xp.histogram2d(v, u, (2, 3), weights=w), xp.histogram2d(v, u, grid, density=True)
    xp.histogramdd(m.T[:, :3], 2), xp.histogramdd([v, u], [grid, 2], [None, (-1, 1)])
    xp.unwrap(4 * m), xp.unwrap(3 * m, 2.5, 0, period=3), xp.unwrap(n, period=8), xp.unwrap(n, period=7)
    xp.polyfit(grid, v, 2, cov=True), xp.polyfit(grid[:4], m, 1, cov="unscaled")
    xp.poly(s), xp.poly(sq)
    xp.geomspace(w[0], w[1:], 4), xp.geomspace(-w, -2, 3, False, axis=1)
""")
WHOLE = rows("""
    xp.gcd(v * 6, u * 4), xp.lcm(v, u), xp.gcd(n, 12), xp.bitwise_count(v * 25), xp.bitwise_count(n << 40)
    xp.packbits(m), xp.packbits(m, 0, "little"), xp.unpackbits(xp.packbits(t, 1), 1, 5)
    xp.unpackbits(xp.packbits(m), count=30), xp.unpackbits(xp.packbits(m), None, -3, "little")
    xp.unravel_index(n + 60, (4, 5, 6)), xp.unravel_index(i, (2, 2), "F")
    xp.ravel_multi_index((i, n), (3, 5), ("raise", "wrap")), xp.ravel_multi_index((i, n), (3, 5), "clip", "F")
""")
# The shapes of these depend on values.
EAGER = rows("""
    xp.bincount(i), xp.bincount(i, w, 5), xp.bincount(i[:0])
    xp.argwhere(m > 0), xp.argwhere(v[0]), xp.argwhere(em), xp.flatnonzero(m > 0), xp.ix_(mask, i)
    xp.compress(mask, v), xp.compress(mask[:3], m, 1), xp.extract(m > 0, m), xp.delete(v, mask), xp.delete(v, i)
    xp.trim_zeros(xp.pad(w, 2)), xp.trim_zeros(xp.pad(w, 2), "b"), xp.trim_zeros(0 * v)
    xp.union1d(m, v), xp.setdiff1d(m, m[1]), xp.setxor1d(m[:2], m[1:]), xp.intersect1d(m[1:], m[:3], False, True)
    xp.intersect1d(v, e), xp.setxor1d(holes, holes), xp.union1d(holes, v), xp.setdiff1d(grid[::-1], grid[:2], True)
    xp.histogram(m, "auto"), xp.histogram_bin_edges(m, "sturges")
    xp.polyfit(grid, v, 2, full=True)[:2], xp.polyfit(grid, v, 2, full=True)[3]
    xp.sort(abs(xp.roots(xp.r_[0, w, 0]))), xp.spacing(v)
""")
CREATING = rows("""
    xp.indices((2, 3)), xp.indices((2, 0), float), xp.indices((2, 3), sparse=True), xp.indices(())
    xp.mgrid[1:4], xp.mgrid[:2, 0:1:3j], xp.ogrid[:2, 1:6:2], xp.r_[:3, 7], xp.c_[1:3, [4.0, 5]], xp.r_[True, 2]
    xp.diag_indices(3, 3), xp.tril_indices(3, -1, 5), xp.triu_indices(4, 1), xp.mask_indices(3, xp.triu, 1)
    xp.fromfunction(lambda a, b, c: a * b + c, (2, 3), c=1), xp.eye(3)[xp.index_exp[1:]]
    [f(n) for f in (xp.bartlett, xp.blackman, xp.hamming, xp.hanning) for n in (0, 1, 4, 7)]
    xp.kaiser(6, 8.5), xp.kaiser(1, 2), xp.geomspace(1, 1000, 4), xp.geomspace(1j, -1, 3), xp.geomspace(2, 3, 1)
    xp.frombuffer(b"abcd", "u1"), xp.fromiter(range(3), float), xp.fromstring("1 2", sep=" ")
""")


def function_of(row, xp):
    """The row as a function, and the samples of its arguments."""
    used = {node.id for node in ast.walk(ast.parse(row)) if isinstance(node, ast.Name)}
    names = [name for name in SAMPLES if name in used]
    return eval(f"lambda {', '.join(names)}: ({row})", {"xp": xp}), [SAMPLES[name] for name in names]


def assert_same(got, want, device, tolerance):
    for actual, expected in zip(pb.tree.leaves(got), pb.tree.leaves(want), strict=True):
        assert (actual.dtype, actual.device.name) == (np.asarray(expected).dtype, device)
        assert_close(actual, expected, tolerance)


def by_dtype(*groups):
    pairs = [(row, dtype) for found, dtypes in groups for row in found for dtype in dtypes.split()]
    return pytest.mark.parametrize(("row", "dtype"), pairs, ids=[f"{r[:40]}-{d}" for r, d in pairs])


@by_dtype((ANY + REAL + EAGER, "float64 float32 int64"), (ANY, "complex128"), (WHOLE, "int64 int8 uint16"))
def test_values_dtypes_and_devices(row, dtype, device):
    (ours, samples), (theirs, _) = function_of(row, pb), function_of(row, np)
    rng = np.random.default_rng(1)
    arrays = [sample(rng, np.dtype(dtype)) for sample in samples]
    with warnings.catch_warnings(action="ignore"):
        expected = theirs(*arrays)
    tensors = [pb.asarray(array, device=device) for array in arrays]
    tolerance = 1e-5 if dtype == "float32" else 1e-12
    assert_same(ours(*tensors), expected, device, tolerance)
    if row not in EAGER and dtype in ("float64", "int8"):
        assert_same(pb.jit(ours)(*tensors), expected, device, tolerance)


@pytest.mark.parametrize("row", CREATING, ids=lambda row: row[:40])
def test_creation(row, device):
    with pb.default_device(device):
        assert_same(eval(row, {"xp": pb}), eval(row, {"xp": np}), device, 1e-14)


@pytest.mark.slow
@by_dtype((ANY + REAL, "float64"), (WHOLE, "int64"))
def test_transforms(row, dtype, device):
    (ours, samples), (theirs, _) = function_of(row, pb), function_of(row, np)
    Case(ours, *samples, reference=theirs, order=1, name=row).check(dtype, device)


def test_arguments_have_numpys_names():
    for name in routines.__all__:
        if inspect.isfunction(ours := getattr(routines, name)) and callable(
            theirs := getattr(np, name, None)
        ):
            with contextlib.suppress(ValueError):  # some of NumPy's have no signature
                mine, wanted = (inspect.signature(f).parameters.values() for f in (ours, theirs))
                for p, q in zip(mine, wanted):
                    if p.kind is not p.KEYWORD_ONLY and q.kind is q.POSITIONAL_OR_KEYWORD:
                        assert (name, p.name, p.kind) == (name, q.name, q.kind)


def test_every_routine_is_tested():
    text = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    used = set(re.findall(r"\b(?:xp|pb)\.(\w+)", text))
    ours = {name for name in routines.__all__ if getattr(pb, name) is not getattr(np, name, None)}
    assert not ours - used


@pytest.mark.parametrize("method", METHODS)
def test_quantile_methods(method, device):
    q = np.linspace(0, 1, 17)
    holes = np.where(np.tri(9, 8, -1), np.nan, np.random.default_rng(0).integers(0, 6, (9, 8)))
    with warnings.catch_warnings(action="ignore"):
        expected = np.nanquantile(holes, q, 1, method=method), np.quantile(holes, q, 1, method=method)
    x = pb.asarray(holes)
    assert_close((pb.nanquantile(x, q, 1, method=method), pb.quantile(x, q, 1, method=method)), expected)
    whole = np.int8([100, -100, 3, 7])
    assert_close(
        pb.quantile(pb.asarray(whole), q, method=method), np.quantile(whole.astype(int), q, method=method)
    )


def test_quantiles_of_nothing_and_of_extremes(device):
    assert pb.isnan(pb.median(pb.zeros((2, 0)), 1)).tolist() == [True, True]
    assert pb.isnan(pb.corrcoef(pb.zeros((2, 0)))).all()
    assert pb.quantile(pb.zeros((0, 3)), [0.5], 1).shape == (1, 0)
    assert float(pb.median(pb.asarray([1.5e308, 1.7e308]))) == 1.6e308
    assert pb.quantile(pb.asarray([1, 2, np.inf]), [0, 0.5, 0.75, 1]).tolist() == [1, 2, np.inf, np.inf]
    assert float(pb.quantile(pb.asarray([-1e308, 1e308]), 0.5)) == 0
    assert pb.grad(pb.nanmedian)(pb.asarray([1, np.nan, 3])).tolist() == [0.5, 0, 0.5]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_at_their_limits(dtype, device):
    info = np.finfo(dtype)
    sizes = [
        0,
        info.smallest_subnormal * 3,
        info.tiny / 3,
        info.tiny,
        0.5,
        1,
        27,
        1000,
        info.max,
        np.inf,
        np.nan,
    ]
    x = np.array(sizes + [-size for size in sizes], dtype)
    n = np.int32([-9999, -2100, -1075, -1023, -280, -150, -127, -1, 0, 128, 270, 1024, 2090, 9999])[:, None]

    def exact(xp, x, n):
        return xp.frexp(x), xp.modf(x), xp.ldexp(x, n), xp.spacing(x)

    def rounded(xp, x):
        return xp.cbrt(x), xp.logaddexp2(x, x[:, None])

    tensors = pb.asarray(x), pb.asarray(n)
    with np.errstate(all="ignore"):
        wanted = exact(np, x, n), rounded(np, x)

    def both(x, n):
        return exact(pb, x, n), rounded(pb, x)

    for got in both(*tensors), pb.prepare(pb.make_program(both, *tensors), device).run(*tensors):
        for a, b in zip(pb.tree.leaves(got[0]), pb.tree.leaves(wanted[0])):
            np.testing.assert_array_equal(to_numpy(a), b)
            np.testing.assert_array_equal(np.signbit(to_numpy(a)) & (b == b), np.signbit(b) & (b == b))
        for a, b in zip(got[1], wanted[1]):
            np.testing.assert_allclose(to_numpy(a), b, rtol=4 * info.eps, atol=info.tiny)


def test_integers_at_their_limits(device):
    for dtype in (np.int8, np.int64, np.uint64):
        x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 6, 96], dtype)
        y = pb.asarray(x)
        assert pb.bitwise_count(y).tolist() == np.bitwise_count(x).tolist()
        assert pb.gcd(y, y[2:, None]).tolist() == np.gcd(x, x[2:, None]).tolist()


def test_top_k_on_ties_and_nan(device):
    x = pb.asarray([[1, 3, 3, np.nan, 0], [2, 2, 2, 2, -np.inf]])
    values, indices = pb.jit(lambda x: pb.top_k(x, 3))(x)
    assert indices.tolist() == [[3, 1, 2], [0, 1, 2]]
    assert_close(values, np.array([[np.nan, 3, 3], [2, 2, 2]]))
    assert pb.top_k(x, 1, axis=0)[1].tolist() == [[1, 0, 0, 0, 0]]
    assert pb.grad(lambda x: pb.top_k(x, 2)[0].sum())(x[1]).tolist() == [1, 1, 0, 0, 0]
    assert pb.nanargmax(pb.asarray([np.nan, -np.inf])).item() == 1


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
def test_top_k_of_long_rows(dtype, device):
    x = np.random.default_rng(0).integers(-128, 99, (4, 3001)).astype(dtype)
    x[0], x[1, :-3] = (-np.inf if dtype == "float32" else x.min()), x.min()
    x[2, [7, 2999]] = np.nan if dtype == "float32" else x.max()
    for k in 1, 6:
        expected = 3000 - np.argsort(x[:, ::-1], kind="stable")[:, : -k - 1 : -1]
        assert_close(pb.top_k(pb.asarray(x.T), k, axis=0)[1], expected.T)


def test_interp_at_knots_and_infinities(device):
    x, knots = np.array([-np.inf, 0, 0.5, 1, 1.5, 2, 2.5, 3, np.inf, np.nan]), np.array([0.0, 1, 1, 2, 3])
    for values in np.array([[0, 1, 4, 2, 7], [1, np.inf, 0, np.inf, np.inf], [-np.inf, 0, 1, 2, np.nan]]):
        assert_close(
            pb.interp(pb.asarray(x), pb.asarray(knots), pb.asarray(values)), np.interp(x, knots, values)
        )
    slope = pb.grad(lambda x: pb.interp(x, [0, 1, 2], [0, 2, 3]).sum())
    assert slope(pb.asarray([-1.0, 0, 1, 2, 3])).tolist() == [0, 2, 1, 1, 0]
    assert pb.interp(pb.asarray([-1.0, 3]), [0, 1], [0, 2], "extrapolate", "extrapolate").tolist() == [-2, 6]


def test_samples_on_edges_fall_as_in_numpy(device):
    for x in np.arange(31) * 0.1, np.arange(31, dtype="f") * 0.1, np.arange(31) / 7:
        for options in {}, {"range": (0, 3)}:
            assert_close(pb.histogram(pb.asarray(x), 30, **options), np.histogram(x, 30, **options))


def test_sizes_that_let_jit_work(device):
    @pb.jit
    def f(x, i):
        return (
            pb.bincount(i, length=3),
            pb.compress(x > 1, x, size=4, fill_value=-1),
            pb.argwhere(x > 2, size=1),
            pb.delete(x, i[1:], assume_unique_indices=True),
            pb.sort(pb.roots(x[:3], strip_zeros=False)).real,
            pb.union1d(i, [3, 9], size=5),
            pb.setdiff1d(x, i, size=3, fill_value=0),
            pb.setxor1d(x, i, size=2),
            *pb.intersect1d(x, i, return_indices=True, size=2),
        )

    expected = [[1, 1, 0], [3, 2, 5, -1], [[1]], [3, 2], [-2, -1], [0, 1, 3, 9, 0], [2, 5, 0], [0, 2]]
    expected += [[1, 3], [0, 1], [0, 1]]
    assert_close(f(pb.asarray([1.0, 3, 2, 5]), pb.asarray([1, 3, 0])), [np.array(y) for y in expected])


def test_polynomial_remainders_and_trimming(device):
    quotient, rest = pb.polydiv(pb.asarray([1, 0, 0, 0, 5]), [1, 0, -1])
    assert (quotient.tolist(), rest.tolist()) == ([1, 0, 1], [0, 6])
    assert pb.polydiv(pb.asarray([1, 0, 0, 0, 5]), [1, 0, -1], trim_leading_zeros=True)[1].tolist() == [6]
    assert pb.polymul(pb.asarray([0, 1, 2]), [0, 3], trim_leading_zeros=True).tolist() == [3, 6]
    with pytest.warns(np.exceptions.RankWarning):
        pb.polyfit(pb.ones(4), pb.arange(4.0), 2).tolist()


@pytest.mark.parametrize(
    ("name", "shape", "args"),
    [
        (pb.put, (2, 3), ([0, -1, 4, 0], [7, 8, 9])),
        (pb.put, (2, 3), ([9, -1], 7, "clip")),
        (pb.place, (2, 3), ([[1, 0, 1], [1, 1, 0]], [7, 8, 9])),
        (pb.put_along_axis, (2, 3), (np.array([[2], [0]]), 9, 1)),
        (pb.put_along_axis, (2, 3), (np.array([5, 1]), [8, 9], None)),
        (pb.fill_diagonal, (7, 3), ([8, 9], True)),
        (pb.fill_diagonal, (7, 3), (9,)),
        (pb.fill_diagonal, (2, 5), (9,)),
        (pb.fill_diagonal, (3, 3, 3), (9,)),
    ],
)
def test_what_numpy_does_in_place(name, shape, args, device):
    expected = np.random.default_rng(0).random(shape)
    x = pb.asarray(expected)
    getattr(np, name.__name__)(expected, *args)
    assert_close(pb.jit(lambda x: name(x, *args, inplace=False))(x), expected)
    assert_close(name(x, *args, inplace=False), expected)
    with pytest.raises(pb.ArgumentError, match="inplace=False"):
        name(x, *args)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("quantile(x, 1.5)", "between 0 and 1"),
        ("percentile(x, pb.nan)", "between 0 and 100"),
        ("quantile(x, 0.5, method='cubic')", "linear"),
        ("quantile(x, 0.5, method='inverted_cdf', weights=x)", "not negative"),
        ("bincount(x.astype(int))", "negative"),
        ("bincount(x)", "astype"),
        ("jit(pb.bincount)(x.astype(int))", "length="),
        ("jit(pb.roots)(x)", "strip_zeros"),
        ("histogram(x / 0)", "finite"),
        ("histogram(1 + 1e-16 * x, 50)", "fewer bins"),
        ("histogram(x, [2, 1])", "rise"),
        ("digitize(x, [1, 3, 2])", "sort"),
        ("nanargmax(x * pb.nan)", "only NaN"),
        ("choose(x.astype(int), [1, 2, 3])", "-1 is out of range"),
        ("unravel_index(x.astype(int) + 5, (2, 3))", "out of range"),
        ("insert(x, 9, 0)", "out of range"),
        ("delete(x, [9])", "out of bounds"),
        ("compress(pb.ones(9), x)", "beyond"),
        ("top_k(x, 9)", "more than"),
        ("partition(x, 9)", "out of range"),
        ("gradient(x, x[:2])", "coordinate"),
        ("interp(x, x, x[:2])", "one length"),
        ("cross(x, x)", "2 or 3"),
        ("block([[x], x])", "equally deep"),
        ("geomspace(x[0], 1)", "cross 0"),
        ("select(x > 0, x, x)", "use where"),
        ("jit(pb.union1d)(x, x)", "size="),
        ("gcd(x, x)", "integers"),
        ("r_['x', x]", "axis,rank"),
        ("vectorize(pb.dot, signature='(n),(n)->()')(x, x[:2])", "does not fit"),
        ("cov(x, aweights=x)", "negative"),
    ],
)
def test_bad_input(call, words, device):
    with pytest.raises(pb.PullbackError, match=words):
        pb.tree.map(to_numpy, eval(f"pb.{call}", {"pb": pb, "x": pb.asarray([-1.0, 0, 1, 2])}))


def test_numpy_ufuncs_keep_derivatives(device):
    slope = pb.grad(lambda x: np.cbrt(x) + np.ldexp(x, 2) + np.modf(x)[0] + np.logaddexp2(x, 8.0))
    assert_close(slope(pb.asarray(8.0)), 1 / 12 + 4 + 1 + 0.5)


def test_numpy_operands_stay_on_the_cpu(device):
    with pb.default_device(device):
        assert pb.polyder(np.ones(3)).device.name == "cpu"


def test_kinds():
    x = pb.ones(2, pb.single)
    assert isinstance(x, pb.ndarray) and pb.issubdtype(x.dtype, pb.floating)
    assert (pb.isscalar(x[0]), pb.isscalar(x), pb.isscalar(2)) == (True, False, True)
    assert (pb.bool_, pb.int_, pb.uint, pb.double, pb.csingle, pb.cdouble) == tuple("?qQdFD")


def test_files_and_text(device, tmp_path):
    x, file = pb.asarray([1.5, 2 / 3]), io.BytesIO()
    pb.save(tmp_path / "x.npy", x)
    pb.savez(file, x, y=2 * x)
    assert_same(pb.load(tmp_path / "x.npy"), to_numpy(x), device, 0)
    assert_close(pb.load(io.BytesIO(file.getvalue())), {"arr_0": x, "y": 2 * x})
    (tmp_path / "raw").write_bytes(to_numpy(x).tobytes())
    assert_close(pb.fromfile(tmp_path / "raw"), x)
    assert (pb.array_str(x, precision=2), pb.array_repr(x[:1])) == ("[1.5  0.67]", "array([1.5])")


def test_a_vectorized_function_pickles():
    f = pickle.loads(pickle.dumps(pb.vectorize(operator.mul, otypes="f", doc="A product.")))
    y = f(pb.arange(3), 2)
    assert (y.tolist(), y.dtype, f.__doc__) == ([0, 2, 4], pb.float32, "A product.")
