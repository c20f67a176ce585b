"""Products with vectors that share a pass over their matrix, and outer products that are never stored."""

import numpy as np
import pytest

import pullback as pb
from pullback.compiler.products import open_products
from pullback.compiler.schedule import schedule
from pullback.compiler.simplify import simplify
from pullback.core.dtypes import INEXACT
from pullback.core.spec import Spec
from pullback.gpu.target import TARGET as CUDA
from pullback.ops.gram import gram_product
from pullback.testing import Case, normal

CASES = [
    Case(
        lambda a, v, w: gram_product(a, v, w, conj=(False, True)),
        normal(5, 3),
        normal(3),
        normal(5),
        reference=lambda a, v, w: (w * (a @ v)) @ a.conj(),
        dtypes=INEXACT,
        order=0,
        name="gram_product",
    )
]

FORMS = {
    "plain": lambda xp, a, v, w: (a @ v) @ a,
    "adjoint": lambda xp, a, v, w: a.conj().T @ (a @ v),
    "conjugate first": lambda xp, a, v, w: xp.einsum("ij,i->j", a, v @ a.conj().T * 2),
    "weighted": lambda xp, a, v, w: (a.T @ (w[:, None] * (a @ v[:, None])))[:, 0],
}
NARROW_FORMS = {"residual": lambda xp, a, v, w: a.T @ (xp.tanh((a @ v).real) - w)}


def steps(f, rows, width, dtype="float64"):
    specs = [Spec(shape, np.dtype(dtype)) for shape in [(rows, width), (width,), (rows,)]]
    program = schedule(pb.make_program(lambda *xs: f(pb, *xs), *specs), CUDA)
    return [
        e.op.name
        for e in program.equations
        if e.op.name != "reshape" and any(x.spec.size == rows * width for x in e.inputs)
    ]


def draw(rows, width, dtype):
    rng = np.random.default_rng(0)
    return [normal(*shape)(rng, np.dtype(dtype)) for shape in [(rows, width), (width,), (rows,)]]


def assert_close(actual, expected):
    actual = np.asarray(actual.to_device("cpu"))
    assert np.abs(actual - expected).max() <= 100 * np.finfo(actual.dtype).eps * np.abs(expected).max()


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_matrix_is_read_once(dtype):
    for f in FORMS.values():
        assert steps(f, 300, 20_001, dtype) == ["gram_product"]
    for f in (FORMS | NARROW_FORMS).values():
        assert steps(f, 5000, 300, dtype) == ["fused"]


@pytest.mark.parametrize(
    ("subscripts", "kernel"),
    [("ijk,k->ij", "fused"), ("i,ijk->jk", "fused"), ("ijk,ik->ij", "fused"), ("ijk,ijk->", "fused")]
    + [("ijk,k->ji", "contract"), ("ijk,j->ik", "contract"), ("ijk,kl->ijl", "contract")],
)
def test_a_large_weighted_sum_is_fused(subscripts, kernel, device):
    sizes, rng = {"i": 701, "j": 60, "k": 101, "l": 2}, np.random.default_rng(0)
    a, b = (rng.random([sizes[k] for k in term], "float32") for term in subscripts.split("->")[0].split(","))
    program = simplify(pb.make_program(lambda a, b: pb.einsum(subscripts, a, b), a, b))
    assert [e.op.name for e in schedule(program, CUDA).equations if e.op.name != "reshape"] == [kernel]
    (actual,) = open_products(program, CUDA).evaluate(pb.asarray(a), pb.asarray(b))
    assert_close(actual, np.einsum(subscripts, a, b, dtype=float))


def test_a_wide_product_that_is_needed_again_stays():
    assert steps(lambda xp, a, v, w: ((y := a @ v) @ a, y), 300, 20_001) == ["fused"] * 2
    assert steps(lambda xp, a, v, w: ((y := a @ v) / y.sum()) @ a, 300, 20_001) == ["fused"] * 2


@pytest.mark.parametrize(
    ("form", "rows", "width", "dtype"),
    [("plain", 129, 8200, "d"), ("adjoint", 67, 16_001, "F"), ("weighted", 131, 8201, "f")]
    + [("conjugate first", 70, 15_000, "F"), ("residual", 4001, 263, "f")],
)
def test_values(form, rows, width, dtype, device):
    f, arrays = (FORMS | NARROW_FORMS)[form], draw(rows, width, dtype)
    program = open_products(simplify(pb.make_program(lambda *xs: f(pb, *xs), *arrays)), CUDA)
    assert_close(program.evaluate(*map(pb.asarray, arrays))[0], f(np, *arrays))


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        pytest.param(form, dtype, marks=[] if (form, dtype) == ("weighted", "D") else pytest.mark.slow)
        for form in FORMS
        for dtype in "fdFD"
    ],
)
def test_native_values(form, dtype, monkeypatch):
    monkeypatch.setenv("PULLBACK_CPU_COMPILE", "always")
    f, arrays = FORMS[form], draw(331, 251, dtype)
    program = pb.prepare(pb.make_program(lambda *xs: [f(pb, *xs)], *arrays), "cpu")
    assert "kernel gram_product" in program.explain()
    expected = f(np, *(x.astype(np.result_type(x, float)) for x in arrays))
    assert_close(program.run(*map(pb.asarray, arrays))[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "rows", "width", "dtype"),
    [("plain", 300, 24_704, "d"), ("adjoint", 65, 32_768, "D"), ("weighted", 140, 60_001, "d")]
    + [("conjugate first", 333, 9002, "F"), ("weighted", 1000, 16_000, "f"), ("residual", 9001, 777, "d")]
    + [("weighted", 700, 5000, "d"), ("plain", 70, 64_000, "d"), ("weighted", 64, 100_002, "d")],
)
@pytest.mark.parametrize("clusters", [True, False])
def test_replayed_values(form, rows, width, dtype, clusters, monkeypatch):
    if not clusters:
        monkeypatch.setattr("pullback.gpu.ops.gram._CLUSTERS_SINCE", 1000)
        rows += 1  # so that it is planned anew
    f, arrays = (FORMS | NARROW_FORMS)[form], draw(rows, width, dtype)
    compiled, args = pb.jit(lambda *xs: f(pb, *xs)), [pb.asarray(x, device="cuda:0") for x in arrays]
    expected = f(np, *(x.astype(np.result_type(x, float)) for x in arrays))
    for _ in range(4):
        assert_close(compiled(*args), expected)


def test_gradients_of_each_example_are_joined_without_copies(device):
    def jacobian(w1, b1, w2, xs):
        def model(p, x):
            return pb.sum(pb.sin(p[2] @ pb.tanh(x @ p[0] + p[1])))

        parts = pb.vmap(lambda x: pb.grad(model)((w1, b1, w2), x))(xs)
        return pb.concatenate([part.reshape(len(xs), -1) for part in parts], axis=1)

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape) / 4 for shape in [(30, 50), (50,), (41, 50), (300, 30)]]
    arrays[3][7] = -0.0
    program = simplify(pb.make_program(jacobian, *arrays))
    large = [
        y
        for e in schedule(program, CUDA).equations
        if e.op.name != "reshape"
        for y in e.outputs
        if y.spec.size > 300_000
    ]
    assert [y.spec.shape for y in large] == [(300, 3600)]
    args = list(map(pb.asarray, arrays))
    (actual,) = open_products(program, CUDA).evaluate(*args)
    assert_close(actual, np.asarray(jacobian(*args).to_device("cpu")))
    assert not bool(pb.signbit(actual[7, :1500]).any())
