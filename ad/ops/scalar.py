"""The table of elementwise ops. In a partial, `y` is the op's result.

In a CUDA template, `{U}` is an unsigned type at least as wide as `{T}`, in which overflow is defined,
and `{R}` is the type of the result. A CPU template is a Python expression: see `pullback.cpu.functions`.
`expansions.py` completes the entries with `expand=None`, and `pairs.py` gives the code for complex operands.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes as dt
from pullback.core.dtypes import (
    ALL,
    BOOL,
    COMPLEX,
    FLOAT,
    INEXACT,
    INTEGER,
    NUMBER,
    ORDERED,
    REAL,
    Array,
    DType,
    bool_,
    complex_of,
    real_of,
)
from pullback.core.primitive import Rule
from pullback.core.tensor import Tensor
from pullback.errors import DTypeError
from pullback.ops import complex_numpy, core
from pullback.ops.elementwise import Elementwise, add_tangents, elementwise, product_jvp, zmul as zmul
from pullback.ops.views import literal

Tangents = tuple[Tensor | None, ...]


PUBLIC: dict[Elementwise, int] = {}  # the entries that are functions of `pullback`, with their arities


def _op(
    name: str, numpy: Rule, dtypes: Sequence[DType] = INEXACT, public: bool = True, **entry: Any
) -> Elementwise:
    """An entry. By default, each backend's template calls its function of the same name."""
    arity = numpy.nin if isinstance(numpy, np.ufunc) else len(entry.get("partials", ())) or 1
    if "expand" not in entry:
        operands = ", ".join(f"{{{i}}}" for i in range(arity))
        entry = {"cuda": f"{name}({operands})", "cpu": f"{name}({operands})"} | entry
    op = core.add(elementwise(name, numpy=numpy, dtypes=dtypes, **entry))
    if public:
        PUBLIC[op] = arity
    return op


def _test(name: str, numpy: np.ufunc, dtypes: Sequence[DType], **entry: Any) -> Elementwise:
    return _op(name, numpy, dtypes, result=lambda _: bool_, **entry)


def _everywhere(template: str) -> dict[str, Any]:
    return {"cuda": template, "cpu": template}


def _wrapping(sign: str, boolean: str = "^") -> dict[str, Any]:
    plain, logical = f"{{0}} {sign} {{1}}", f"{{0}} {boolean} {{1}}"
    cuda = {"f": plain, "i u": f"({{U}}){{0}} {sign} ({{U}}){{1}}", "b": logical}
    return {"cuda": cuda, "cpu": {"f i u": plain, "b": logical}}


def _over(divisor: Rule) -> Rule:
    """The jvp rule for a derivative of `1 / divisor(y, x)`. Dividing the tangent keeps it in range."""
    return lambda t, y, x: zdiv(t[0], divisor(y, x))


def _or_zero(tangent: Tensor | None, like: Tensor) -> Tensor:
    return literal(0, like.dtype) if tangent is None else tangent


def _conj(x: Tensor) -> Tensor:
    return conj(x) if dt.is_complex(x.dtype) else x


# Linear and bilinear ops. Their transposes give their jvp rules too.


def _subtract_jvp(t: Tangents, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    return t[0] if t[1] is None else negative(t[1]) if t[0] is None else subtract(t[0], t[1])


def _quotient_jvp(t: Tangents, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return zdiv(_or_zero(add_tangents(t[0], None if t[1] is None else zmul(t[1], -y)), y), b)


def _numpy_zdiv(a: Array, b: Array) -> Any:
    y = complex_numpy.divide(a, b) if dt.is_complex(a.dtype) else a / b
    return np.where((y != y) & ((a == 0) | np.isinf(b)), 0, y) if np.count_nonzero(y != y) else y


def _numpy_complex(re: Array, im: Array) -> Array:
    z = np.empty((re * im).shape if re.shape != im.shape else re.shape, complex_of(re.dtype))
    z.real, z.imag = re, im
    return z


def _of_same_size(source: DType, dtype: DType) -> DType:
    if dtype not in REAL or dtype == source or dtype.itemsize != source.itemsize:
        raise DTypeError(
            f"bitcast: {source} needs another real dtype of {source.itemsize} bytes; got {dtype}"
        )
    return dtype


add = _op("add", np.add, ALL, jvp=lambda t, y, a, b: add_tangents(*t), **_wrapping("+", "|"))
subtract = _op("subtract", np.subtract, NUMBER, jvp=_subtract_jvp, **_wrapping("-"))
multiply = _op("multiply", np.multiply, ALL, jvp=product_jvp, **_wrapping("*", "&"))
divide = _op("divide", np.divide, jvp=_quotient_jvp, **_everywhere("{0} / {1}"))
negative = _op("negative", np.negative, NUMBER, cuda={"f": "-{0}", "i u": "0 - ({U}){0}"}, cpu="-{0}")
# The quotient in which zero over anything, and anything over infinity, is zero.
zdiv = _op(
    "zdiv",
    _numpy_zdiv,
    public=False,
    jvp=_quotient_jvp,
    **_everywhere("zdiv({0}, {1})"),
    expand=None,
)
conj = _op("conj", np.conj, COMPLEX)
# The compiler takes complex values apart at these three, so their expansions never run.
real = _op("real", lambda z: z.real, COMPLEX, result=real_of, complex=lambda z: z.real)
imag = _op("imag", lambda z: z.imag, COMPLEX, result=real_of, complex=lambda z: z.imag)
complex: Elementwise = _op(
    "complex",
    _numpy_complex,
    FLOAT,
    jvp=lambda t, y, a, b: complex(_or_zero(t[0], a), _or_zero(t[1], b)),
    result=complex_of,
    expand=lambda a, b: complex(a, b),
)
cast = _op(  # among real dtypes, or among complex ones
    "cast",
    lambda x, dtype: x.astype(dtype),
    ALL,
    public=False,
    result=lambda _, dtype: dtype,
    cuda="({R}){0}",
    cpu="{0}.astype({R})",
)
bitcast = _op(  # the same bits, as another real dtype of that size
    "bitcast",
    lambda x, dtype: x.view(dtype),
    REAL,
    public=False,
    partials=[None],
    result=_of_same_size,
    cuda="bitcast<{R}>({0})",
    cpu="{0}.view({R})",
)
where: Elementwise = _op(
    "where",
    np.where,
    ALL,
    jvp=lambda t, y, c, a, b: where(c, _or_zero(t[1], a), _or_zero(t[2], b)),
    cuda="{0} ? {1} : {2}",
    cpu="where({0}, {1}, {2})",
    operand_dtypes={0: bool_},
)
stop_gradient = _op("stop_gradient", lambda x: x, ALL, partials=[None], expand=lambda x: x)

add.def_transpose()(lambda ct, a, b: (ct, ct))
subtract.def_transpose()(lambda ct, a, b: (ct, -ct))
negative.def_transpose(0)(lambda ct, x: -ct)
conj.def_transpose(0)(lambda ct, x: conj(ct))
real.def_transpose(0)(lambda ct, z: complex(ct, literal(0, ct.dtype)))
imag.def_transpose(0)(lambda ct, z: complex(literal(0, ct.dtype), ct))
complex.def_transpose()(lambda ct, a, b: (real(ct), imag(ct)))
cast.def_transpose(0)(lambda ct, x, *, dtype: cast(ct, dtype=x.dtype))
where.def_transpose(range(1, 3))(
    lambda ct, c, a, b: (None, where(c, ct, literal(0, ct.dtype)), where(c, literal(0, ct.dtype), ct))
)
for _product, _quotient in ((multiply, divide), (zmul, zdiv)):
    _product.def_transpose(0)(lambda ct, a, b: zmul(ct, _conj(b)))
    _product.def_transpose(1)(lambda ct, a, b: zmul(ct, _conj(a)))
    _quotient.def_transpose(0)(lambda ct, a, b: zdiv(ct, _conj(b)))

# Kinks, where the derivative is zero or shared equally.


def _abs_jvp(t: tuple[Tensor], y: Tensor, x: Tensor) -> Tensor:
    return zmul(t[0], _conj(sign(x))).real


def _sign_jvp(t: tuple[Tensor], y: Tensor, x: Tensor) -> Tensor | None:
    if not dt.is_complex(x.dtype):
        return None
    turn = zdiv(imag(zmul(t[0], conj(y))), where(x == 0, literal(math.inf, real_of(x.dtype)), abs(x)))
    return zmul(complex(literal(0, turn.dtype), turn), y)


def _share(y: Tensor, mine: Tensor, other: Tensor) -> Tensor:
    """The part of the derivative of a maximum or minimum that goes to `mine`."""
    half, one, zero = (literal(value, y.dtype) for value in (0.5, 1, 0))
    return where(mine == y, where(other == y, half, one), zero)


def _cosine(side: Tensor, radius: Tensor) -> Tensor:
    """`side / radius`. At the origin it is zero, and so are its derivatives."""
    return zdiv(side, where(radius == 0, literal(math.inf, radius.dtype), radius))


_SHARES = [_share, lambda y, a, b: _share(y, b, a)]
abs = _op(
    "abs",
    np.abs,
    ALL,
    jvp=_abs_jvp,
    result=real_of,
    cuda={"f": "fabs({0})", "i": "{0} < 0 ? 0 - ({U}){0} : {0}", "u b": "{0}"},
)
sign = _op("sign", np.sign, NUMBER, jvp=_sign_jvp, expand=None)
maximum = _op("maximum", np.maximum, ORDERED, partials=_SHARES, cuda="{0} > {1} || {0} != {0} ? {0} : {1}")
minimum = _op("minimum", np.minimum, ORDERED, partials=_SHARES, cuda="{0} < {1} || {0} != {0} ? {0} : {1}")
hypot = _op(
    "hypot",
    np.hypot,
    FLOAT,
    cuda="pb::radius({0}, {1})",
    partials=[lambda y, a, b: _cosine(a, y), lambda y, a, b: _cosine(b, y)],
)
copysign = _op("copysign", np.copysign, FLOAT, partials=[lambda y, a, b: sign(a) * sign(y), None])
remainder = _op(
    "remainder", np.remainder, REAL, partials=[lambda *_: 1, lambda y, a, b: -(a // b)], expand=None
)
fmod = _op(
    "fmod",
    np.fmod,
    REAL,
    partials=[lambda *_: 1, lambda y, a, b: -rint((a - y) / b)],
    cuda={"f": "fmod({0}, {1})", "u": "{1} ? {0} % {1} : 0", "i": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}"},
)
floor_divide = _op(
    "floor_divide",
    np.floor_divide,
    REAL,
    partials=[None, None],
    cuda={
        "u": "{1} ? {0} / {1} : 0",
        "i": "{1} == 0 ? 0 : {1} == -1 ? 0 - ({U}){0} : "
        "{0} / {1} - ({0} % {1} != 0 && ({0} < 0) != ({1} < 0))",
    },
    cpu={"i u": "floor_divide({0}, {1})"},
    expand=None,
)
floor = _op("floor", np.floor, FLOAT, partials=[None])
ceil = _op("ceil", np.ceil, FLOAT, partials=[None])
trunc = _op("trunc", np.trunc, FLOAT, partials=[None])
rint: Elementwise = _op("rint", np.rint, FLOAT, public=False, partials=[None])
nextafter = _op("nextafter", np.nextafter, FLOAT, partials=[lambda *_: 1, None])

# Powers, exponentials and logarithms.


def _numpy_pow(a: Array, b: Array) -> Any:
    if not dt.is_signed(a.dtype):
        return np.power(a, b)
    # NumPy refuses negative integer exponents. Every backend gives the truncated quotient instead.
    return np.where(b < 0, np.where(np.abs(a) == 1, np.power(a, b & 1), 0), np.power(a, np.maximum(b, 0)))


def _weight(a: Tensor, b: Tensor) -> Tensor:
    """The derivative of `logaddexp(a, b)` in `a`: zero if both are masked, and half if both are infinite."""
    tied = isinf(a.real) & (a.real == b.real)
    return logistic(where(tied, minimum.lifted(a.real, 0).astype(a.dtype), a - b))


square = _op("square", np.square, NUMBER, partials=[lambda y, x: 2 * x], expand=lambda x: x * x)
sqrt = _op("sqrt", np.sqrt, jvp=lambda t, y, x: zdiv(0.5 * t[0], y))
rsqrt = _op("rsqrt", lambda x: 1 / np.sqrt(x), jvp=lambda t, y, x: zdiv(zmul(t[0], -0.5 * y), x))
pow: Elementwise = _op(
    "pow",
    _numpy_pow,
    NUMBER,
    partials=[
        lambda y, a, b: zmul(b, pow(a, b - 1)),  # zmul ends the derivatives of a whole-number power
        lambda y, a, b: zmul(y, log(where(a == 0, literal(1, a.dtype), a))),
    ],
    cuda={"f": "pow({0}, {1})"},
    cpu={"f": "pow({0}, {1})"},
    expand=None,
)
exp = _op("exp", np.exp, partials=[lambda y, x: y])
exp2 = _op("exp2", np.exp2, partials=[lambda y, x: y * math.log(2)])
expm1 = _op("expm1", np.expm1, partials=[lambda y, x: exp(x)])
log: Elementwise = _op("log", np.log, jvp=_over(lambda y, x: x))
log2 = _op("log2", np.log2, jvp=lambda t, y, x: zdiv(t[0] / math.log(2), x))
log10 = _op("log10", np.log10, jvp=lambda t, y, x: zdiv(t[0] / math.log(10), x))
log1p = _op("log1p", np.log1p, jvp=_over(lambda y, x: 1 + x))
logaddexp = _op(
    "logaddexp",
    np.logaddexp,
    partials=[lambda y, a, b: _weight(a, b), lambda y, a, b: _weight(b, a)],
    expand=None,
)


def _numpy_logistic(x: Array) -> Any:
    if dt.is_complex(x.dtype):
        return np.exp(np.where(x.real < 0, x, 0)) / (1 + np.exp(np.where(x.real < 0, x, -x)))
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))  # `where` mispredicts its branches


logistic = _op(
    "logistic",
    _numpy_logistic,
    public=False,
    partials=[lambda y, x: 0.25 * sech2(0.5 * x)],
    expand=None,
)

# Circular and hyperbolic functions.


def _numpy_sech2(x: Array) -> Any:
    e = np.exp(np.where(x.real < 0, 2 * x, -2 * x) if dt.is_complex(x.dtype) else -2 * np.abs(x))
    return 4 * e / np.square(1 + e)


def _atan2_jvp(t: Tangents, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    radius = hypot(a, b)
    terms = (zmul(tangent, zdiv(x, radius)) for tangent, x in zip(t, (b, -a)) if tangent is not None)
    return zdiv(_or_zero(add_tangents(*terms), y), where(radius == 0, literal(math.inf, y.dtype), radius))


sin = _op("sin", np.sin, partials=[lambda y, x: cos(x)])
cos: Elementwise = _op("cos", np.cos, partials=[lambda y, x: -sin(x)])
tan = _op("tan", np.tan, partials=[lambda y, x: sech2(1j * x) if dt.is_complex(x.dtype) else 1 + square(y)])
sinh = _op("sinh", np.sinh, partials=[lambda y, x: cosh(x)])
cosh: Elementwise = _op("cosh", np.cosh, partials=[lambda y, x: sinh(x)])
# As its derivative, 1 - y**2 would have no digits left where tanh saturates.
tanh = _op(
    "tanh", np.tanh, partials=[lambda y, x: sech2(x)], cuda={"float32": "tanh32({0})", "f": "tanh({0})"}
)
sech2: Elementwise = _op(
    "sech2",
    _numpy_sech2,
    public=False,
    partials=[lambda y, x: -2 * y * tanh(x)],
    cuda={"float32": "sech2({0})"},
    expand=None,
)
asin = _op("asin", np.asin, jvp=_over(lambda y, x: sqrt(-(x - 1)) * sqrt(1 + x)))
acos = _op("acos", np.acos, jvp=_over(lambda y, x: -sqrt(-(x - 1)) * sqrt(1 + x)))
atan = _op("atan", np.atan, jvp=_over(lambda y, x: 1 + square(x)))
asinh = _op(
    "asinh",
    np.asinh,
    jvp=_over(lambda y, x: cosh(y) if dt.is_complex(x.dtype) else hypot(x, literal(1, x.dtype))),
)
acosh = _op("acosh", np.acosh, jvp=_over(lambda y, x: sqrt(x - 1) * sqrt(x + 1)))
atanh = _op("atanh", np.atanh, jvp=_over(lambda y, x: (1 - x) * (1 + x)))
atan2 = _op("atan2", np.atan2, FLOAT, jvp=_atan2_jvp)

# Tests and bits.

equal = _test("equal", np.equal, ALL, **_everywhere("{0} == {1}"))
not_equal = _test("not_equal", np.not_equal, ALL, **_everywhere("{0} != {1}"))
less = _test("less", np.less, ORDERED, **_everywhere("{0} < {1}"))
less_equal = _test("less_equal", np.less_equal, ORDERED, **_everywhere("{0} <= {1}"))
isnan = _test("isnan", np.isnan, INEXACT, expand=lambda x: x != x)
isinf = _test("isinf", np.isinf, INEXACT, expand=lambda x: builtins.abs(x) == math.inf)
isfinite = _test("isfinite", np.isfinite, INEXACT, expand=lambda x: builtins.abs(x) < math.inf)
signbit = _test("signbit", np.signbit, FLOAT, expand=lambda x: copysign(literal(1, x.dtype), x) < 0)
bitwise_and = _op("bitwise_and", np.bitwise_and, BOOL + INTEGER, **_everywhere("{0} & {1}"))
bitwise_or = _op("bitwise_or", np.bitwise_or, BOOL + INTEGER, **_everywhere("{0} | {1}"))
bitwise_xor = _op("bitwise_xor", np.bitwise_xor, BOOL + INTEGER, **_everywhere("{0} ^ {1}"))
bitwise_invert = _op(
    "bitwise_invert", np.bitwise_invert, BOOL + INTEGER, cuda={"b": "!{0}", "i u": "~{0}"}, cpu="~{0}"
)
bitwise_left_shift = _op(
    "bitwise_left_shift",
    np.bitwise_left_shift,
    INTEGER,
    cuda="({U}){1} < 8 * sizeof({T}) ? ({U}){0} << {1} : 0",
)
bitwise_right_shift = _op(
    "bitwise_right_shift",
    np.bitwise_right_shift,
    INTEGER,
    cuda={
        "i": "{0} >> (({U}){1} < 8 * sizeof({T}) ? {1} : 8 * sizeof({T}) - 1)",
        "u": "{1} < 8 * sizeof({T}) ? {0} >> {1} : 0",
    },
)

divide.complex_numpy, sign.complex_numpy = complex_numpy.divide, complex_numpy.sign
logaddexp.complex_numpy = complex_numpy.logaddexp
expm1.complex_numpy, log1p.complex_numpy = complex_numpy.expm1, complex_numpy.log1p
