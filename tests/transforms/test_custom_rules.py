"""`custom_jvp` and `custom_vjp`. Their rules here are wrong on purpose, so that a lost rule shows."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close

X = np.array([0.3, -0.8, 1.1])


def by_jvp(f, derivative):
    g = pb.custom_jvp(f)
    g.defjvp(lambda primals, tangents: (g(*primals), derivative(*primals) * tangents[0]))
    return g


def by_vjp(f, derivative):
    g = pb.custom_vjp(f)
    g.defvjp(lambda x: (g(x), x), lambda x, ct: (derivative(x) * ct,))
    return g


both_kinds = pytest.mark.parametrize("declare", [by_jvp, by_vjp])
WRAPPERS = {
    "plain": lambda f: f,
    "jit": pb.jit,
    "vmap": pb.vmap,
    "checkpoint": pb.checkpoint,
    "scan": lambda f: lambda x: pb.scan(lambda c, row: (c, f(row)), None, x)[1],
    "cond": lambda f: pb.jit(lambda x: pb.cond(pb.sum(x) < 9, f, lambda v: v, x)),
    "vmap_of_cond": lambda f: pb.vmap(lambda x: pb.cond(x < 9, f, lambda v: v, x)),
    "vmap_of_jit": lambda f: pb.vmap(pb.jit(f)),
    "jit_of_vmap": lambda f: pb.jit(pb.vmap(f)),
}


def slope(f):
    return pb.grad(lambda x: pb.sum(f(x)))


def push(f):
    return lambda x: pb.jvp(f, (x,), (pb.ones(x.shape),))[1]


@both_kinds
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_rules_survive_transforms_and_a_second_derivative(declare, wrap, device):
    f, x = wrap(declare(pb.sin, lambda x: x**3)), pb.asarray(X)
    assert_close(f(x), np.sin(X))
    for first in (slope, push):
        assert_close(first(f)(x), X**3)
        assert_close(pb.jit(first(f))(x), X**3)
        for second in (slope, push):
            assert_close(second(first(f))(x), 3 * X**2)
    assert_close(pb.jacrev(f)(x), np.diag(X**3))
    assert_close(pb.linearize(f, x)[1](x), X**4)
    leaf = pb.asarray(X, requires_grad=True)
    pb.sum(f(leaf)).backward()
    assert_close(leaf.grad, X**3)


@both_kinds
def test_a_rule_applies_again_to_the_result_that_it_computes(declare, device):
    f = declare(pb.sin, lambda x: 2 * f(x))
    assert_close(pb.grad(pb.grad(pb.grad(f)))(0.5), 8 * np.sin(0.5))


@both_kinds
def test_functions_and_rules_may_branch_on_values(declare, device):
    f = declare(lambda x: x if x > 0 else -x, lambda x: 2.0 if x > 0 else 5.0)
    assert [float(pb.grad(f)(x)) for x in (1.0, -1.0)] == [2, 5]
    assert [float(pb.jvp(f, (x,), (1.0,))[1]) for x in (1.0, -1.0)] == [2, 5]


def test_custom_vjp_may_call_numpy():
    f = by_vjp(lambda x: np.sin(np.asarray(x)), lambda x: np.cos(np.asarray(x)))
    assert_close(slope(f)(X), np.cos(X))


@both_kinds
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_captured_tracers_are_inputs(declare, wrap, device):
    """The rule gives the derivative in the argument, and the function that in what it captured."""

    def loss(a, b, x):
        return pb.sum(wrap(declare(lambda v: a * pb.sin(v), lambda v: b * v))(x))

    a, b, x = pb.asarray(2.0), pb.asarray(5.0), pb.asarray(X)
    expected = (np.sin(X).sum(), 0.0, 5 * X)
    assert_close(pb.grad(loss, (0, 1, 2))(a, b, x), expected)
    assert_close(pb.grad(pb.jit(loss), (0, 1, 2))(a, b, x), expected)
    assert_close(pb.jacfwd(loss, (0, 1, 2))(a, b, x), expected)
    assert_close(pb.grad(lambda b: pb.sum(pb.grad(loss, 2)(a, b, x)))(b), X.sum())
    over_b = pb.vmap(loss, (None, 0, None))
    assert_close(pb.grad(lambda x: pb.sum(over_b(a, pb.asarray([1.0, 3.0]), x)))(x), 4 * X)


@dataclass
class Scaled:
    factor: object

    def slope(self, x):
        return self.factor


@both_kinds
@pytest.mark.parametrize(
    "capture",
    [
        lambda a: Scaled(a).slope,
        lambda a: functools.partial(lambda d, x: d["a"][0], {"a": [a]}),
        lambda a: lambda x, a=a: a,
        lambda a: pb.jit(lambda x: a + 0 * x),
    ],
    ids=["method", "partial", "default", "jit"],
)
def test_a_rule_may_capture_the_row_of_a_scan(declare, capture, device):
    def total(x):
        return pb.scan(lambda c, a: (c + declare(pb.sin, capture(a))(x), None), 0.0, X)[0]

    assert_close(pb.grad(total)(1.0), X.sum())


def test_a_tracer_that_cannot_be_found_is_an_error():
    class Box:
        __slots__ = ("value",)

    def loss(x):
        box = Box()
        box.value = x
        return by_vjp(lambda v: v * box.value, lambda v: v)(x)

    with pytest.raises(pb.TracerError, match="pass that tensor as an argument"):
        pb.grad(loss)(1.0)


def test_residuals_may_be_a_vjp_function(device):
    f = pb.custom_vjp(pb.sin)
    f.defvjp(lambda x: pb.vjp(pb.sin, x), lambda pull, ct: (3 * pull(ct)[0],))
    x = pb.asarray(X)
    for g in (f, pb.vmap(f), pb.jit(pb.vmap(f))):
        assert_close(pb.jacrev(g)(x), np.diag(3 * np.cos(X)))
        assert_close(pb.jit(pb.vjp(g, x)[1])(x), 3 * X * np.cos(X))


def test_nondiff_argnums_pytrees_keywords_and_none(device):
    @functools.partial(pb.custom_vjp, nondiff_argnums=(1,))
    def f(params, act, gain=2.0):
        return {"y": act(params["w"]) * gain + params["b"], "n": 3}

    f.defvjp(
        lambda params, act, gain: (f(params, act, gain), gain),
        lambda act, gain, ct: ({"w": gain * ct["y"], "b": None}, None),
    )
    params = {"w": 1.0, "b": 1.0}
    assert_close(pb.grad(lambda p: f(p, pb.sin)["y"])(params), {"w": 2.0, "b": 0.0})
    assert_close(pb.jit(pb.grad(lambda p: f(p, gain=7.0, act=pb.cos)["y"]))(params), {"w": 7.0, "b": 0.0})

    power = pb.custom_jvp(lambda n, x: x**n, nondiff_argnums=(0,))
    power.defjvp(lambda n, p, t: (power(n, *p), n * t[0]))
    assert_close(pb.vmap(pb.grad(power, 1))(pb.asarray([2.0, 3.0]), pb.ones(2)), np.array([2.0, 3.0]))


def test_clipping_a_gradient_is_per_example_and_has_no_forward_mode(device):
    clipped = pb.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, ct: (pb.minimum(ct, 1.0),))
    weights = pb.asarray([0.5, 4.0, 3.0])
    shared = pb.grad(lambda x: pb.sum(pb.vmap(lambda w: w * clipped(x + 0 * w))(weights)))
    assert_close(shared(1.0), 2.5)
    with pytest.raises(pb.MissingRuleError, match="minimum has no transpose rule"):
        pb.jvp(clipped, (1.0,), (1.0,))


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_rules_may_use_transforms_on_their_tangents(wrap, device):
    f = pb.custom_jvp(pb.sin)
    f.defjvp(lambda p, t: pb.jvp(lambda x: wrap(pb.exp)(x) ** 2, p, t))
    assert_close(slope(f)(pb.asarray(X)), 2 * np.exp(2 * X))
    g = pb.custom_vjp(pb.sin)
    g.defvjp(lambda x: (pb.sin(x), x), lambda x, ct: pb.vjp(wrap(pb.exp), x)[1](ct))
    assert_close(push(g)(pb.asarray(X)), np.exp(X))


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_nonlinear_rule_is_refused_wherever_it_hides(wrap):
    f = pb.custom_vjp(pb.sin)
    f.defvjp(lambda x: (pb.sin(x), x), lambda x, ct: (wrap(pb.tanh)(ct),))
    with pytest.raises(pb.MissingRuleError, match="has no transpose rule"):
        push(f)(pb.asarray(X))


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda p, t: t[0], pb.DTypeError, r"must return \(result, tangent\)"),
        (lambda p, t: (p[0], pb.stack([t[0], t[0]])), pb.ShapeError, "tangent must be float64"),
        (lambda p, t: (p[0], t[0] * t[0]), pb.MissingRuleError, "multiply has no transpose rule"),
        (lambda p, t: (p[0] + t[0], t[0]), pb.TracerError, "result from its tangents"),
    ],
)
def test_bad_jvp_rules(rule, error, message):
    f = pb.custom_jvp(pb.sin)
    f.defjvp(rule)
    with pytest.raises(error, match=message):
        pb.grad(f)(1.0)


@pytest.mark.parametrize(
    ("fwd", "bwd", "message"),
    [
        (lambda x: x, None, r"fwd must return \(result, residuals\)"),
        (lambda x: (x, x), lambda x, ct: ct, "bwd must return a tuple of 1"),
        (lambda x: (x, x), lambda x, ct: (pb.ones(2),), "cotangent must be float64"),
        (lambda x: ((x, x), x), None, "fwd's result"),
    ],
)
def test_bad_vjp_rules(fwd, bwd, message):
    f = pb.custom_vjp(pb.sin)
    f.defvjp(fwd, bwd)
    with pytest.raises(pb.PullbackError, match=message):
        pb.grad(pb.jit(f))(1.0)


def test_a_function_without_its_rule_is_an_error():
    with pytest.raises(pb.MissingRuleError, match="defvjp"):
        pb.custom_vjp(pb.sin)(1.0)
