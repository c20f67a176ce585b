"""The vector math, against mpmath over the whole range and against NumPy at special values."""

import mpmath
import numpy as np
import pytest

import pullback as pb
from pullback.cpu import assembler, machine
from pullback.extend import FLOAT, Family, elementwise
from pullback.ops import scalar

NAMES = "exp expm1 log log10 log1p sin cos tan erf erfc sinh cosh tanh asin acos atan asinh acosh atanh"
UNARY = {
    **{name: getattr(mpmath, name) for name in NAMES.split()},
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
}
BINARY = {"hypot": mpmath.hypot, "atan2": mpmath.atan2, "pow": mpmath.power}
FLOATS = [np.float32, np.float64]


def op_named(name):
    return getattr(pb.special if name in ("erf", "erfc") else scalar, name)


def compiled(name, *arrays):
    return np.asarray(pb.jit(lambda *xs: op_named(name)(*xs))(*arrays))


def by_numpy(name, *arrays):
    return np.asarray(op_named(name)(*map(pb.asarray, arrays)))


def specials(dtype):
    info = np.finfo(dtype)
    sizes = [0, 0.5, 1, 2, 3, info.smallest_subnormal, info.tiny, info.eps, info.max, np.inf]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def samples(dtype, count=150):
    """Every binade, the middle range, and the places where a reduced argument loses digits."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = [
        2 ** rng.uniform(np.log2(info.smallest_subnormal), info.maxexp - 1, count),
        2 ** rng.uniform(-8, 42, count),
        rng.uniform(0, 1.2, count),
        rng.uniform(0, 8, count),
        rng.uniform(0, 28, count),
        1 + rng.standard_normal(count) * 2 ** rng.uniform(-50, -1, count),
        np.pi / 2 * np.rint(2 ** rng.uniform(0, 40, count)),
        np.log(float(info.max)) * rng.uniform(0.97, 1.07, count),
        info.maxexp * rng.uniform(0.97, 1.2, count // 3),
    ]
    x = np.concatenate(sizes)
    return (x * rng.choice([-1, 1], len(x))).astype(dtype)


def worst_ulps(got, exact, *arrays):
    """Where the exact value is out of range, the result must be the infinity or zero that it rounds to."""
    worst, info = 0.0, np.finfo(got.dtype)
    with mpmath.workprec(120):
        for y, *xs in zip(got.tolist(), *(a.tolist() for a in arrays)):
            want = exact(*map(mpmath.mpf, xs))
            if abs(want) > float(info.max):
                assert y == mpmath.sign(want) * np.inf, xs
            else:
                unit = mpmath.ldexp(
                    1, max(mpmath.frexp(want)[1] - 1 if want else -9999, info.minexp) - info.nmant
                )
                assert np.isfinite(y), xs
                worst = max(worst, float(abs(y - want) / unit))
    return worst


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", UNARY)
def test_within_four_ulps(name, dtype):
    x = samples(dtype)
    x = x[~np.isnan(by_numpy(name, x)) & (x != 0) & (abs(x) != 1)]
    if name in ("exp", "exp2", "expm1", "sinh", "cosh", "tanh", "erf", "erfc"):
        x = x[abs(x) < 1e6]  # mpmath is slow beyond, where `specials` has the limits
    assert worst_ulps(compiled(name, x), UNARY[name], x) <= 4


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", BINARY)
def test_two_operands_within_four_ulps(name, dtype):
    a, rng = samples(dtype), np.random.default_rng(1)
    b = rng.permutation(a)
    if name == "pow":
        b = np.where(a < 0, rng.integers(-9, 9, len(a)), rng.uniform(-30, 30, len(a))).astype(dtype)
        # Powers that carry a base near 1 to the ends of the range magnify its logarithm's error most.
        bases = rng.uniform(0.5, 2, 600)
        powers = np.log(np.finfo(dtype).max) * rng.uniform(-1.05, 1.01, 600) / np.log(bases)
        a, b = np.append(a, bases.astype(dtype)), np.append(b, powers.astype(dtype))
    a, b = (x[(a != 0) & (b != 0)] for x in (a, b))
    assert worst_ulps(compiled(name, a, b), BINARY[name], a, b) <= 4


@pytest.fixture
def without_fma(monkeypatch):
    """Compile for an x86 processor that has no fused multiply-add. Gives the object code made so far."""
    host = machine.processor()
    if "+avx" not in host.features.split(","):
        pytest.skip("needs an x86 processor with AVX")
    made, compile_module = [], machine.object_code
    monkeypatch.setattr(machine, "processor", lambda: host._replace(name="sandybridge", features="+avx"))
    monkeypatch.setattr(machine, "object_code", lambda *a: made.append(compile_module(*a)) or made[-1])
    monkeypatch.setattr(machine.disk_cache, "cached", lambda key, make: make())
    assembler._library.cache_clear()
    yield made
    assembler._library.cache_clear()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["exp", "tanh", "log10", "sin", "asin", "erfc", "pow"])
def test_without_a_fused_multiply_add(name, dtype, without_fma):
    (test_two_operands_within_four_ulps if name in BINARY else test_within_four_ulps)(name, dtype)
    (test_pairs_of_special_values if name in BINARY else test_special_values)(name, dtype)
    assert without_fma
    assert not any(b"\0fma\0" in code or b"\0fmaf\0" in code for code in without_fma)  # no calls of C's


def assert_same(got, want):
    assert got.dtype == want.dtype
    if got.dtype.kind != "f":
        return np.testing.assert_array_equal(got, want)
    info = np.finfo(got.dtype)
    np.testing.assert_allclose(got, want, rtol=5 * info.eps, atol=info.smallest_subnormal)
    np.testing.assert_array_equal(np.signbit(got[want == want]), np.signbit(want[want == want]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", [*UNARY, "sqrt", "floor", "ceil", "trunc", "rint", "abs", "negative"])
def test_special_values(name, dtype):
    assert_same(compiled(name, specials(dtype)), by_numpy(name, specials(dtype)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", [*BINARY, "nextafter", "fmod", "copysign", "divide", "less_equal"])
def test_pairs_of_special_values(name, dtype):
    a, b = (x.ravel() for x in np.meshgrid(specials(dtype), specials(dtype)))
    assert_same(compiled(name, a, b), by_numpy(name, a, b))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_integer_edges(dtype):
    info = np.iinfo(dtype)
    values = [n for n in (info.min, -7, -1, 0, 1, 2, 7, info.bits - 1, info.bits, info.max) if n >= info.min]
    a, b = (x.ravel() for x in np.meshgrid(*[np.array(values, dtype)] * 2))
    names = ["floor_divide", "fmod", "remainder", "multiply", "maximum", "less"]
    names += "bitwise_left_shift", "bitwise_right_shift"
    results = pb.jit(lambda a, b: [getattr(scalar, name)(a, b) for name in names])(a, b)
    for name, got in zip(names, results):
        np.testing.assert_array_equal(got, by_numpy(name, a, b), name)


def test_casts():
    real = [np.bool_, np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64, *FLOATS]
    arrays = [np.array([0, 1, 2.75, 100, 0.25]).astype(dtype) for dtype in real]
    arrays += [np.array([-3, -128, 5, 0, 127], np.int8), np.array([2**64 - 1, 2**63, 257, 256, 0], np.uint64)]
    for x, results in zip(arrays, pb.jit(lambda ys: [[y.astype(d) for d in real] for y in ys])(arrays)):
        for dtype, got in zip(real, results):
            assert_same(np.asarray(got), x.astype(dtype))


def test_templates_of_extensions(monkeypatch):
    for name in ("families", "_cells", "_rows"):
        monkeypatch.setattr(pb.extend.registry, name, getattr(pb.extend.registry, name).copy())
    family, x = Family("templates"), np.linspace(-2, 2, 21)
    good, bad = (
        family.add(elementwise(name, dtypes=FLOAT, numpy=np.abs, cpu=code, cuda="fabs({0})"))
        for name, code in (("good", "where({0} > 0, {0}, -expm1(log1p({0} / 4)) * 4)"), ("bad", "size({0})"))
    )
    pb.extend.register(family)
    np.testing.assert_allclose(pb.jit(lambda x: good(x))(x), abs(x))
    with pytest.raises(pb.ArgumentError, match=r"bad: its cpu template 'size"):
        pb.jit(lambda x: bad(x))(x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_fmod_is_exact(dtype):
    rng = np.random.default_rng(0)
    b = rng.permutation(a := samples(dtype, 2000))
    with np.errstate(all="ignore"):
        near = (b * np.rint(2 ** rng.uniform(0, 55, len(b)))).astype(dtype)  # a quotient here may round up
        for top in a, near, np.nextafter(near, dtype(0)):
            got, want = compiled("fmod", top, b), np.fmod(top, b)
            np.testing.assert_array_equal(got, want)
            assert (np.signbit(got) == np.signbit(want))[want == 0].all()
