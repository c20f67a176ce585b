"""The gamma function, its logarithm and that logarithm's derivatives, and the beta function."""

from __future__ import annotations

import math

import numpy as np

import pullback as pb
from pullback import ArgumentError, Tensor
from pullback.extend import (
    FLOAT,
    ArrayLike,
    as_shape,
    as_size,
    elementwise,
    lazy,
    multiply_tangent,
    real_float,
)
from pullback.special import fits
from pullback.special.arithmetic import alternating, cos_pi, fitted, is_whole, polynomial, sin_pi
from pullback.special.family import Array, Unary, declare, family, in_double, mended, real_floats

__all__ = [
    "beta",
    "betaln",
    "digamma",
    "gamma",
    "gammaln",
    "gammasgn",
    "multigammaln",
    "polygamma",
    "psi",
    "rgamma",
]

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B(2), B(4), ...
STIRLING_FROM = 10  # from here on, that many terms of Stirling's series give every digit of a float64
_LOG_ROOT_TWO_PI = 0.9189385332046728
_HIGHEST_ORDER = 100
_NEAR_ROOT, _ROOT_TERMS = 0.01, 9  # so near a root of `gammaln`, that many terms give every digit
_OUT_OF_RANGE = 200  # gamma is inf from here on, and 0 as far to the left

# The derivatives of the logarithm


def _right_of_zero(x: Tensor, n: int) -> Tensor:
    """`polygamma(n, x)` for positive `x`: the first terms of its sum, and Euler and Maclaurin's remainder."""
    steps, factorial = STIRLING_FROM + n // 2, float(math.factorial(n))
    w = 1 / (x + steps)
    series = [b * math.factorial(2 * k + n - 1) / math.factorial(2 * k) for k, b in enumerate(BERNOULLI, 1)]
    total = w * (0.5 * factorial + w * polynomial(pb.square(w), series))
    if not n:
        total = sum((1 / (x + k) for k in reversed(range(steps))), total - pb.log(x + steps))
        high, low = fits.DIGAMMA_ROOT
        return pb.where((x >= 1) & (x <= 2), (x - high - low) * fitted(x, fits.DIGAMMA), -total)

    def over_power(weight: Tensor | float, base: Tensor, power: int) -> Tensor:
        if power < 5:
            return weight * (1 / base) ** power
        half = base ** (-0.5 * power)  # the whole power can underflow where the product does not
        return weight * half * half

    remainder = over_power(total + factorial / n, x + steps, n)
    total = sum((over_power(factorial, x + k, n + 1) for k in reversed(range(steps))), remainder)
    return total if n % 2 else -total


def _cotangent_derivative(x: Tensor, n: int) -> Tensor:
    """The `n`-th derivative of `pi cot(pi x)`, a polynomial in the cotangent."""
    terms = np.array([0, math.pi])
    for _ in range(n):
        terms = -math.pi * np.convolve(terms[1:] * np.arange(1, len(terms)), [1, 0, 1])
    r = x - pb.rint(x)  # exact, so the cotangent has all its digits at its poles and at its zeros
    near = pb.abs(r) < 0.25
    t = pb.tan(math.pi * pb.where(near, r, pb.copysign(0.5, r) - r))
    return polynomial(pb.where(near, 1 / t, t), terms)


@in_double
def _polygamma_expansion(x: Tensor, *, n: int) -> Tensor:
    y = _right_of_zero(pb.where(x < 0, 1 - x, x), n)
    y = pb.where(x < 0, (-1) ** n * y - _cotangent_derivative(x, n), y)
    if n:
        return pb.where(_is_pole(x), (-1) ** (n + 1) * math.inf, y)
    return pb.where(x == 0, -1 / x, pb.where((x < 0) & is_whole(x), math.nan, y))


_scipy_gammaln = lazy("scipy.special:gammaln")
_scipy_digamma, _scipy_zeta = lazy("scipy.special:psi"), lazy("scipy.special:zeta")
# Left of zero SciPy's sum takes a step per unit, and cancels. For high orders it underflows early.
_scipy_polygamma = mended(
    lambda x, *, n: (-1) ** (n + 1) * float(math.factorial(n)) * _scipy_zeta(n + 1.0, x.astype(float)),
    lambda x: (x < 0) | (x > 1000),
    _polygamma_expansion,
)
_mended_digamma = mended(lambda x, *, n: _scipy_digamma(x), lambda x: x < 0, _polygamma_expansion)


def _numpy_polygamma(x: Array, *, n: int) -> Array:
    return np.asarray((_scipy_polygamma if n else _mended_digamma)(x, n=n), x.dtype)


def _polygamma_slope(y: Tensor, x: Tensor, *, n: int) -> Tensor:
    return _polygamma(x, n=n + 1)


_polygamma = family.add(
    elementwise(
        "special.polygamma",
        dtypes=FLOAT,
        numpy=_numpy_polygamma,
        partials=[_polygamma_slope],
        expand=_polygamma_expansion,
    )
)


def polygamma(n: int, x: ArrayLike, /) -> Tensor:
    """The `n`-th derivative of `digamma`. `n` is one integer."""
    (order,) = as_shape("polygamma", (n,))
    if not 0 <= order <= _HIGHEST_ORDER:
        raise ArgumentError(f"polygamma: n must be from 0 to {_HIGHEST_ORDER}; got {n}")
    return _polygamma(real_float("polygamma", x), n=order)


@family.composite(FLOAT)
def digamma(x: ArrayLike, /) -> Tensor:
    """The derivative of `gammaln`."""
    return _polygamma(real_float("digamma", x), n=0)


psi = digamma

# The function and its logarithm


def _stirling_series(x: Tensor) -> Tensor:
    w = 1 / x
    return w * polynomial(w * w, (b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)))


def _reduced(x: Tensor) -> tuple[Tensor, Tensor]:
    """For `0 <= x < STIRLING_FROM`: `gammaln(2 + x - rint(x))`, and the factors from there up to `x`."""
    whole = pb.rint(x)
    product = pb.where(whole > 2, x - 1, 1)
    for k in range(2, STIRLING_FROM - 1):
        product = product * pb.where(whole > k + 1, x - k, 1)
    return (x - whole) * fitted(x - whole, fits.LOG_GAMMA), product


def _gammaln(x: Tensor) -> Tensor:
    size = pb.abs(x)
    base, product = _reduced(size)
    logarithm = pb.log(pb.where(size < 1.5, pb.where(size <= 0.5, size + size * size, size), product))
    near = pb.where(size < 1.5, base - logarithm, base + logarithm)
    far = (size - 0.5) * (pb.log(size) - 1) + (_LOG_ROOT_TWO_PI - 0.5 + _stirling_series(size))
    right = pb.where(size < STIRLING_FROM, near, far)
    left = pb.where(size < 1e-20, right, -pb.log(size * pb.abs(sin_pi(x)) / math.pi) - right)
    return pb.where(pb.isinf(x), x, pb.where(x < 0, left, right))


def _gamma_factors(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors of `gamma(x)`, for `x >= 0`, which stay in range when their product does not."""
    x = pb.minimum(x, _OUT_OF_RANGE)
    base, product = _reduced(x)
    near = x < STIRLING_FROM
    half_power = x ** (0.5 * x - 0.25)
    far = half_power * pb.exp(-x) * math.sqrt(2 * math.pi)
    below_two = pb.where(x <= 0.5, x + x * x, pb.where(x < 1.5, x, 1))
    correction = pb.exp(pb.where(near, base, _stirling_series(x)))
    return correction * pb.where(near, product / below_two, far), pb.where(near, 1, half_power)


def _gamma(x: Tensor) -> Tensor:
    first, second = _gamma_factors(pb.abs(x))
    left = pb.where(is_whole(x), math.nan, -math.pi / (x * first * sin_pi(x)) / second)
    return pb.where(pb.abs(x) < 1e-20, 1 / x, pb.where(x < 0, left, first * second))


def _rgamma(x: Tensor) -> Tensor:
    first, second = _gamma_factors(pb.abs(x))
    left = pb.where(is_whole(x), 0, -x * first * sin_pi(x) / math.pi * second)
    return pb.where(pb.abs(x) < 1e-20, x, pb.where(x < 0, left, 1 / first / second))


def _rgamma_slope(y: Tensor, x: Tensor) -> Tensor:
    """On the left it comes from `rgamma(x) = gamma(1 - x) * sin(pi * x) / pi`, which has no poles."""
    left = x < 0.5
    mirrored = pb.where(left, 1 - x, x)
    slope = digamma(mirrored)
    return pb.where(left, gamma(mirrored) * cos_pi(x), 0) - multiply_tangent(y, slope)


def _numpy_gammaln(x: Array) -> Array:
    """SciPy's, but for Taylor's series beside the roots at 1 and 2."""
    y = np.asarray(_scipy_gammaln(x))
    for root in 1, 2:
        if (near := abs(x - root) < _NEAR_ROOT).any():
            t, k = x[near].astype(float) - root, np.arange(_ROOT_TERMS, 1, -1)
            y[near] = t * np.polyval([*(-1) ** k * _scipy_zeta(k, root) / k, _scipy_digamma(root)], t) + 0
    return y


gammaln = declare(
    "gammaln",
    "`log(abs(gamma(x)))`.",
    partials=[lambda y, x: digamma(x)],
    cuda="lgamma({0})",
    expand=in_double(_gammaln),
    scipy=_numpy_gammaln,
    scipy_fails=lambda x: (abs(x) < 1e-300) & (x != 0),
)
gamma = declare(
    "gamma",
    "The gamma function.",
    partials=[lambda y, x: y * digamma(x)],
    cuda="tgamma({0})",
    expand=in_double(_gamma),
    scipy_fails=lambda x: x < -170,
)
rgamma: Unary = declare(
    "rgamma",
    "`1 / gamma(x)`, which is 0 at the poles.",
    partials=[_rgamma_slope],
    expand=in_double(_rgamma),
    scipy_fails=lambda x: abs(x) > 170,
)


@family.composite(FLOAT)
def gammasgn(x: ArrayLike, /) -> Tensor:
    """The sign of `gamma(x)`, which is NaN at the negative whole numbers."""
    x = real_float("gammasgn", x).detach()
    left = pb.where(is_whole(x), math.nan, alternating(pb.floor(x)))
    return pb.where(x < 0, left, pb.where(x != x, x, pb.copysign(1, x)))


@family.composite(FLOAT)
def multigammaln(a: ArrayLike, d: int) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension `d`. It is NaN unless `2 a > d - 1`."""
    a, d = real_float("multigammaln", a), as_size("multigammaln", d)
    total = pb.sum(gammaln(a[..., None] - 0.5 * pb.arange(d, dtype=a.dtype, device=a.engine)), -1)
    return pb.where(2 * a > d - 1, total + d * (d - 1) / 4 * math.log(math.pi), math.nan)


def gammaln1p(x: Tensor) -> Tensor:
    """`gammaln(1 + x)`, in float64, with all its digits for small `x`."""
    return pb.where(x < 0.5, x * fitted(x, fits.LOG_GAMMA) - pb.log1p(x), gammaln(1 + x))


def stirling_error(x: Tensor) -> Tensor:
    """What Stirling's formula lacks of `gammaln(x)`, in float64."""
    near = gammaln(x) - (x - 0.5) * pb.log(x) + x - _LOG_ROOT_TWO_PI
    return pb.where(x < STIRLING_FROM, near, _stirling_series(x))


# The beta function


def _ordered(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The smaller and the larger argument, and a sign. Where two poles cancel, those of the equal limit."""
    small, large = pb.where(a < b, a, b), pb.where(a < b, b, a)
    cancel = is_whole(a) & is_whole(b) & (large > 0) & (a + b <= 0)
    a = pb.where(cancel, 1 - (a + b), small)
    return (
        pb.where(a < large, a, large),
        pb.where(a < large, large, a),
        pb.where(cancel, alternating(large), 1),
    )


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & is_whole(x)


@pb.jit
@in_double
def _betaln(a: Tensor, b: Tensor) -> Tensor:
    """For large arguments, the leading terms of the three logarithms are cancelled by hand."""
    small, large, _ = _ordered(a, b)
    total = small + large
    log_small = gammaln(small)
    plain = log_small + gammaln(large) - gammaln(total)
    shared = _stirling_series(large) - _stirling_series(total) - (large - 0.5) * pb.log1p(small / large)
    one_large = log_small + small * (1 - pb.log(total))
    both_large = (small - 0.5) * pb.log(small / total) - 0.5 * pb.log(total) + _LOG_ROOT_TWO_PI
    far = shared + pb.where(small < STIRLING_FROM, one_large, both_large + _stirling_series(small))
    y = pb.where((large < STIRLING_FROM) | (total < STIRLING_FROM), plain, far)
    y = pb.where((large == math.inf) & (small > 0), -math.inf, y)
    return pb.where((_is_pole(small) | _is_pole(large)) & (total == total), math.inf, y)


@pb.jit
@in_double
def _beta(a: Tensor, b: Tensor) -> Tensor:
    a, b, sign = _ordered(a, b)
    far = gammasgn(a) * gammasgn(b) * pb.where(_is_pole(a + b), 1, gammasgn(a + b)) * pb.exp(_betaln(a, b))
    near = (a > -STIRLING_FROM) & (b < STIRLING_FROM)
    y = sign * pb.where(near, gamma(a) * (gamma(b) * rgamma(a + b)), far)
    return pb.where((_is_pole(a) | _is_pole(b)) & (a + b == a + b), math.inf, y)


@family.composite(FLOAT)
def betaln(a: ArrayLike, b: ArrayLike, /) -> Tensor:
    """`log(abs(beta(a, b)))`."""
    return _betaln(*real_floats("betaln", a, b))


@family.composite(FLOAT)
def beta(a: ArrayLike, b: ArrayLike, /) -> Tensor:
    """`gamma(a) * gamma(b) / gamma(a + b)`."""
    return _beta(*real_floats("beta", a, b))
