"""`pullback.nn` against its formulas."""

import numpy as np
import pytest
import scipy.special as sp

import pullback as pb
from pullback import nn
from pullback.core.dtypes import COMPLEX, FLOAT, INEXACT, INTEGER, REAL
from pullback.testing import Case, assert_close, fixed, normal, ops_in, to_numpy, uniform

X, WIDE, ROW, CUBE = normal(3, 4), uniform(-8, 8, 3, 4), normal(4), normal(2, 3, 4)
MASK = np.arange(12).reshape(3, 4) % 3 > 0
LABELS = np.array([3, 0, 1])


def softplus(x):
    return np.logaddexp(x, 0)


def standard(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def attention(q, k, v, bias=0, allowed=True):
    k, v = (np.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = np.einsum("...thd,...shd->...hts", q, k) / np.sqrt(q.shape[-1]) + bias
    with np.errstate(invalid="ignore"):
        weights = np.nan_to_num(sp.softmax(np.where(allowed, scores, -np.inf), -1))
    return np.einsum("...hts,...shd->...thd", weights, v)


FORMULAS = {
    nn.leaky_relu: lambda x: np.maximum(x, 0.01 * x),
    nn.softplus: softplus,
    nn.log_sigmoid: sp.log_expit,
    nn.silu: lambda x: x * sp.expit(x),
    nn.mish: lambda x: x * np.tanh(softplus(x)),
    nn.gelu: lambda x: x * sp.ndtr(x),
    nn.glu: lambda x: x[:, :2] * sp.expit(x[:, 2:]),
    nn.elu: lambda x: np.where(x > 0, x, np.expm1(x)),
    nn.selu: lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    nn.soft_sign: lambda x: x / (1 + abs(x)),
    nn.squareplus: lambda x: (x + np.sqrt(x * x + 4)) / 2,
    nn.sparse_plus: lambda x: np.clip(x + 1, 0, 2) ** 2 / 4 + np.maximum(x - 1, 0),
    nn.sparse_sigmoid: lambda x: np.clip(x + 1, 0, 2) / 2,
    nn.hard_tanh: lambda x: np.clip(x, -1, 1),
    nn.hard_sigmoid: lambda x: np.clip(x + 3, 0, 6) / 6,
    nn.hard_silu: lambda x: x * np.clip(x + 3, 0, 6) / 6,
    nn.softmax: lambda x: sp.softmax(x, -1),
    nn.log_softmax: lambda x: sp.log_softmax(x, -1),
    nn.standardize: lambda x: standard(x, -1),
}


def row(function, *samples, reference, dtypes=FLOAT, **params):
    return Case(function, *samples, reference=reference, dtypes=dtypes, **params)


CASES = [
    *(row(function, WIDE, reference=formula) for function, formula in FORMULAS.items()),
    row(nn.relu, X, reference=lambda x: np.maximum(x, 0), dtypes=REAL),
    row(nn.relu6, uniform(0, 9, 3, 4), reference=lambda x: np.minimum(x, 6), dtypes=REAL),
    row(nn.sigmoid, X, reference=lambda x: 1 / (1 + np.exp(-x)), dtypes=INEXACT),
    row(nn.softplus, X, reference=lambda z: np.log1p(np.exp(z)), dtypes=COMPLEX),
    row(nn.celu, X, reference=lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2)), alpha=2.0),
    row(nn.log1mexp, uniform(0.1, 2, 5), reference=lambda x: np.log(1 - np.exp(-x))),
    row(
        nn.gelu,
        X,
        reference=lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
        dtypes=["float64"],
        approximate=True,
    ),
    row(nn.logsumexp, X, reference=lambda x: np.log(np.exp(x).sum(0)), dtypes=INEXACT, axis=0),
    row(nn.logmeanexp, X, reference=lambda x: np.log(np.exp(x).mean(1)), dtypes=INEXACT, axis=1),
    row(
        lambda x, b: nn.logsumexp(x, 1, b, True, True),
        X,
        ROW,
        reference=lambda x, b: sp.logsumexp(x, 1, b, True, True),
        dtypes=["float64"],
        name="weighted logsumexp",
    ),
    row(
        nn.one_hot,
        normal(2, 3),
        reference=lambda x: x[:, None] == np.arange(4)[:, None],
        dtypes=INTEGER,
        num_classes=4,
        axis=1,
    ),
    row(nn.cross_entropy, X, fixed(LABELS), reference=lambda x, y: -sp.log_softmax(x, 1)[range(3), y]),
    row(
        nn.cross_entropy,
        X,
        uniform(0, 1, 3, 4),
        reference=lambda x, p: -(p * sp.log_softmax(x, 0)).sum(0),
        dtypes=["float64"],
        axis=0,
    ),
    row(nn.binary_cross_entropy, X, uniform(0, 1, 4), reference=lambda x, p: softplus(x) - p * x),
    row(nn.layer_norm, X, ROW, ROW, reference=lambda x, w, b: standard(x, -1) * w + b),
    row(
        nn.rms_norm,
        CUBE,
        normal(3),
        reference=lambda x, w: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * w[:, None],
        axis=1,
    ),
    row(nn.batch_norm, uniform(-3, 3, 2, 3, 4), ROW, reference=lambda x, w: standard(x, (0, 1)) * w),
    row(
        nn.group_norm,
        uniform(-3, 3, 2, 3, 4),
        reference=lambda x: standard(x.reshape(2, 3, 2, 2), (1, 3)).reshape(x.shape),
        num_groups=2,
    ),
    row(
        nn.dot_product_attention,
        normal(2, 3, 4, 2),
        normal(2, 5, 2, 2),
        normal(2, 5, 2, 3),
        normal(3, 5),
        reference=lambda *xs: attention(*xs, np.tri(3, 5, dtype=bool)),
        is_causal=True,
    ),
]


def test_function(case, dtype, device):
    case.check(dtype, device)
    if dtype.kind in "fc":
        assert {y.dtype for y in pb.tree.leaves(case(*case.build(dtype, device).tensors()))} == {dtype}


def test_the_family_is_compositions_and_all_tested():
    family = pb.extend.registry.families["nn"]
    # These are the ops of `conv`, which has its own tests.
    assert {op.name for op in family.ops} == {"nn.slide", "nn.overlap", "nn.interleave"}
    assert {name for name, _ in family.composites} - {"conv"} <= ops_in(CASES)


def test_masks_and_given_statistics(device):
    a = WIDE(np.random.default_rng(0), np.dtype("float64"))
    x, mask, masked = pb.asarray(a), pb.asarray(MASK), np.where(MASK, a, -np.inf)
    assert_close(nn.softmax(x, 0, mask), sp.softmax(masked, 0))
    assert_close(nn.log_softmax(x, (0, 1), mask), sp.log_softmax(masked))
    assert_close(nn.logmeanexp(x, 1, mask), np.log(np.exp(a).mean(1, where=MASK)))
    spread = a.var(1, where=MASK, keepdims=True) + 1e-5
    assert_close(nn.standardize(x, where=mask), (a - a.mean(1, where=MASK, keepdims=True)) / spread**0.5)
    running = nn.batch_norm(x, mean=x[:, 0], variance=x[:, 1] ** 2, axis=0, eps=0.5)
    assert_close(running, (a - a[:, :1]) / np.sqrt(a[:, 1:2] ** 2 + 0.5))


def test_a_traced_python_number_does_not_widen_the_result():
    x = pb.ones((2, 3), pb.float32)
    for f in (nn.leaky_relu, nn.celu, nn.squareplus, nn.layer_norm, lambda x, eps: nn.rms_norm(x, eps=eps)):
        assert pb.jit(f)(x, 0.5).dtype == pb.float32


def test_attention_lengths_and_windows(device):
    q = np.random.default_rng(0).standard_normal((2, 4, 1, 3))
    lengths, t, s = np.array([4, 2]), np.arange(4)[:, None], np.arange(4)
    n = lengths[:, None, None, None]
    x, given = pb.asarray(q), pb.asarray(lengths)
    got = nn.dot_product_attention(
        x, x, x, query_seq_lengths=given, key_value_seq_lengths=given, local_window_size=(1, 2)
    )
    assert_close(got, attention(q, q, q, 0, (t < n) & (s < n) & (s >= t - 1) & (s <= t + 2)))
    assert not to_numpy(got)[1, 2:].any()


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_out_of_range_raises(label, device):
    for loss in (nn.cross_entropy, pb.jit(nn.cross_entropy)):
        with pytest.raises(IndexError, match=f"label {label} is not one of 0 to 3"):
            loss(pb.ones((2, 4)), pb.asarray([0, label])).tolist()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("nn.softmax(x * 1j)", TypeError, "softmax.*real"),
        ("nn.softmax(x, 2)", ValueError, "softmax.*axis"),
        ("nn.glu(x)", ValueError, "even"),
        ("nn.one_hot(x, 3)", TypeError, "integers"),
        ("nn.cross_entropy(x, x[:, 0])", ValueError, "labels must be"),
        ("nn.layer_norm(x, x[:, 0])", ValueError, "layer_norm.*shape"),
        ("nn.group_norm(x, 2)", ValueError, "2 groups"),
        ("nn.dot_product_attention(x, x, x)", ValueError, "heads"),
        ("nn.dot_product_attention(*[x[None]] * 3, mask=x[:1, :1])", TypeError, "bias"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words) as caught:
        eval(call, {"nn": nn, "x": pb.ones((2, 3))})
    assert isinstance(caught.value, pb.PullbackError)
