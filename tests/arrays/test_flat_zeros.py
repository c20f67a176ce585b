"""A root at a zero that moves only at second order warns, however its operand was made."""

import itertools

import numpy as np
import pytest

import pullback as pb
from pullback.compiler.simplify import simplify
from pullback.integrate import solve_ivp
from pullback.ops import scalar
from pullback.sparse.linalg import cg, eigsh
from pullback.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error::pullback.DerivativeWarning")

MODES = list(itertools.product([pb.jacfwd, pb.jacrev], repeat=2))


def hessians(f):
    """In each nesting of modes, and with `jit` on either side."""
    return [*(outer(inner(f)) for outer, inner in MODES), pb.hessian(pb.jit(f)), pb.jit(pb.hessian(f))]


def squares(x):
    return pb.sum(x * x)


@pb.custom_jvp
def with_own_rule(x):
    return squares(x)


with_own_rule.defjvp(lambda xs, ts: (with_own_rule(*xs), 2 * pb.sum(xs[0] * ts[0])))

FLAT = {
    "jit": pb.jit(squares),
    "jit of a cosine": pb.jit(lambda x: pb.sum(2 - 2 * pb.cos(x))),
    "checkpoint": pb.checkpoint(squares),
    "scan": lambda x: pb.scan(lambda total, v: (total + v * v, None), 0.0, x)[0],
    "cond": lambda x: pb.cond(x[0] < 1, squares, pb.sum, x),
    "custom rule": with_own_rule,
    "determinant": lambda x: pb.linalg.det(pb.eye(2) * x[0]),
    "product": lambda x: pb.prod(pb.stack([x[0], x[0]])),
    "negated cosine": lambda x: 2 + -2 * pb.cos(x[0]),
    "square that cancels": lambda x: 1 + -(pb.cos(x[0]) ** 2),
    "beside a visible square": lambda x: (0 * x[1]) ** 2 + pb.checkpoint(squares)(x),
    "masked": lambda x: pb.where(x[0] < 1, pb.maximum(pb.checkpoint(squares)(x), 0), 0),
    "matrix product": lambda x: (x[None] @ pb.eye(2) @ x[:, None])[0, 0],
}


@pytest.mark.parametrize(
    "name", ["jit", *(pytest.param(name, marks=pytest.mark.slow) for name in FLAT if name != "jit")]
)
def test_a_flat_zero_warns(name, device):
    for hessian in hessians(lambda x: pb.cos(pb.sqrt(FLAT[name](x)))):
        with pytest.warns(pb.DerivativeWarning):
            hessian(pb.zeros(2)).tolist()


@pytest.mark.parametrize(
    "root",
    [
        pb.jit(pb.sqrt),
        pb.checkpoint(pb.sqrt),
        lambda u: pb.vmap(pb.sqrt)(u[None])[0],
        lambda u: u ** np.float64(0.5),
        lambda u: u**0.25,
        lambda u: u ** pb.asarray(0.5),
        lambda u: pb.acos(1 - u),
        lambda u: pb.acosh(1 + u),
        lambda u: pb.asin(u - 1),
        pb.abs,
        pb.jit(pb.abs),
        lambda u: pb.vmap(pb.abs)(u[None])[0],
        lambda u: pb.hypot(u, 0.0),
        lambda u: pb.linalg.norm(u[None]),
    ],
)
@pytest.mark.parametrize("flat", [squares, pb.jit(squares), lambda x: 1 - pb.cos(x[0])])
def test_any_root_of_a_flat_zero_warns(root, flat, device):
    with pytest.warns(pb.DerivativeWarning):
        pb.hessian(lambda x: pb.exp(root(flat(x))))(pb.zeros(2)).tolist()


@pytest.mark.parametrize(
    "flat",
    [
        lambda x, y: 2 - 2 * pb.cos(x[0] + y[0]),
        lambda x, y: x[0] * y[0],
        lambda x, y: x @ y,
        lambda x, y: x @ x + y @ y + (x + 1) @ (y + 1) + -pb.sum(x + y + 1),
    ],
)
def test_a_mixed_derivative_at_a_flat_zero_warns(flat, device):
    for outer, inner in MODES:
        mixed = outer(inner(lambda x, y: pb.cos(pb.sqrt(flat(x, y)))), 1)
        with pytest.warns(pb.DerivativeWarning):
            pb.jit(mixed)(pb.zeros(2), pb.zeros(2)).tolist()


@pytest.mark.parametrize("name", ["jit", "jit of a cosine", "checkpoint", "scan", "cond", "custom rule"])
def test_abs_of_a_flat_zero_from_another_program_warns(name, device):
    for hessian in hessians(lambda x: abs(FLAT[name](x)))[3:]:
        with pytest.warns(pb.DerivativeWarning):
            hessian(pb.zeros(2)).tolist()


def in_a_branch(g, u):
    return pb.cond(u[0] < 5, g, pb.sum, u)


def counted(g, u):
    def step(s):
        return s[0] + 1, s[1] + g(u * s[0])

    return pb.while_loop(lambda s: s[0] < 2, step, (0, 0.0), max_steps=3)[1]


def operator(g, u):
    return lambda v: v * (pb.arange(1.0, 5) + g(u))


HOLDERS = {
    "constant of a scan": lambda g, u: pb.scan(lambda c, w: (c + g(u * w), None), 0.0, pb.ones(2))[0],
    "checkpoint": lambda g, u: pb.checkpoint(g)(u),
    "mapped checkpoint": lambda g, u: pb.vmap(pb.checkpoint(g))(u[None]).sum(),
    "branch": in_a_branch,
    "mapped branch": lambda g, u: pb.vmap(lambda u: in_a_branch(g, u))(u[None]).sum(),
    "branch in a checkpoint": lambda g, u: pb.checkpoint(lambda u: in_a_branch(g, 2 * u))(u),
    "row of a scan": lambda g, u: pb.map(g, pb.stack([u, u])).sum(),
    "while_loop": counted,
    "jit": lambda g, u: pb.jit(g)(u),
    "fixed_point": lambda g, u: pb.fixed_point(lambda u, z: z / 2 + g(u), u, pb.ones(())),
    "custom_root": lambda g, u: pb.custom_root(lambda z: z - 1 - g(u), 1.0, lambda f, z: z, lambda f, y: y),
    "custom_linear_solve": lambda g, u: pb.custom_linear_solve(
        lambda v: v * (1 + g(u)), pb.ones(()), lambda f, b: b / f(1.0), symmetric=True
    ),
    "cg": lambda g, u: cg(operator(g, u), pb.ones(4))[0].sum(),
    "eigsh": lambda g, u: eigsh(operator(g, u), 1, v0=pb.ones(4))[0].sum(),
    "solve_ivp": lambda g, u: solve_ivp(lambda t, y: g(u) - y, (0, 1), pb.ones(1)).y[0, -1],
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (i > 1)) for i, name in enumerate(HOLDERS)]
)
def test_abs_in_a_program_warns_of_a_zero_that_was_curved_outside(name, device):
    for hessian in hessians(lambda x: HOLDERS[name](lambda u: abs(pb.eye(2) @ u).sum(), 1 - pb.cos(x))):
        with pytest.warns(pb.DerivativeWarning):
            hessian(pb.zeros(2)).tolist()


def test_abs_in_a_loop_warns_of_a_zero_that_an_earlier_step_curved(device):
    def f(x):
        return pb.scan(lambda u, w: (1 - pb.cos(x * w), abs(u).sum()), pb.ones(2), pb.ones(2))[1].sum()

    for hessian in hessians(f):
        with pytest.warns(pb.DerivativeWarning):
            hessian(pb.zeros(2)).tolist()


def test_distances_within_a_loops_state_stay_quiet(device):
    def step(x, _):
        return pb.sin(x), pb.sum(pb.exp(-abs(differences(x))))

    want = pb.hessian(lambda x: step(x * x, 0)[1] + step(pb.sin(x * x), 0)[1])(x := pb.asarray([0.5, 1]))
    for hessian in hessians(lambda x: pb.scan(step, x * x, length=2)[1].sum()):
        assert_close(hessian(x), want)


def test_a_number_keeps_its_trail_when_it_is_given_a_device(device):
    with pytest.warns(pb.DerivativeWarning):
        pb.grad(pb.grad(lambda x: abs(pb.asarray(x * x))))(0.0).item()


def test_a_flat_zero_in_what_all_examples_share_warns(device):
    def f(w):
        return pb.sum(pb.vmap(lambda x: pb.cos(pb.sqrt(pb.sum(w * w) * x)))(pb.asarray([1.0, 2.0])))

    for hessian in hessians(f):
        assert pb.all(pb.isfinite(hessian(pb.ones(2))))
        with pytest.warns(pb.DerivativeWarning):
            hessian(pb.zeros(2)).tolist()


@pytest.mark.parametrize("root", [pb.sqrt, pb.abs])
def test_a_root_in_a_branch_watches_what_it_captured_and_no_more(root, device):
    def f(x):
        u = squares(x)
        return pb.cond(x[0] < 1, lambda: pb.exp(root(u)), lambda: u)

    (branching,) = [e for e in pb.make_program(f, np.zeros(2)).equations if e.op.name == "cond"]
    assert len(branching.inputs) == 2
    for hessian in hessians(f)[3:]:
        with pytest.warns(pb.DerivativeWarning):
            hessian(pb.zeros(2)).tolist()


def test_roots_stay_quiet_away_from_their_steep_points(device):
    def f(x):
        return pb.sum(pb.acos(x) + (x + 1) ** 0.25 + x ** pb.asarray([2.0, 0.5]))

    want = pb.jacfwd(lambda x: -((1 - x * x) ** -0.5) + 0.25 * (x + 1) ** -0.75)(x := pb.asarray([0, 0.25]))
    assert_close(pb.hessian(f)(x), want + pb.diag(pb.asarray([2.0, -2.0])))


def differences(x):
    return x[:, None] - x


def squared_distances(x):
    return pb.sum(differences(x) ** 2, -1)


DISTANCES = {
    "squares in jit": lambda x: pb.sqrt(pb.jit(squared_distances)(x)),
    "root in jit": lambda x: pb.jit(pb.sqrt)(squared_distances(x)),
    "each in jit": lambda x: pb.jit(pb.sqrt)(pb.jit(squared_distances)(x)),
    "squares in vmap": lambda x: pb.sqrt(pb.vmap(pb.vmap(squares))(differences(x))),
    "root in vmap": lambda x: pb.vmap(pb.sqrt)(squared_distances(x)),
    "weighted": lambda x: pb.sqrt(differences(x) ** 2 @ pb.ones(2)),
    "scaled by a variable": lambda x: pb.sqrt(squared_distances(x) * pb.exp(x[0, 0]) / pb.exp(x[0, 0])),
    "root of a norm": lambda x: pb.sqrt(pb.linalg.norm(differences(x), axis=-1)) ** 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTANCES)
def test_the_diagonal_of_distances_is_exact_and_quiet(name, device):
    x = pb.asarray([[0.5, 1], [3, 4]])
    want = pb.hessian(lambda x: 2 * pb.exp(-pb.hypot(*(x[0] - x[1]))))(x)
    for hessian in hessians(lambda x: pb.sum(pb.exp(-DISTANCES[name](x)))):
        assert_close(hessian(x), want)


@pytest.mark.parametrize(
    "first_alone",
    [
        pb.nn.relu,
        lambda x: pb.clip(x, 0, 9),
        lambda x: pb.where(x > 0, x, 0),
        lambda x: x * pb.asarray([1.0, 0]),
        lambda x: pb.pad(x[:1], (0, 1)),
        lambda x: x.at[1].set(0),
        lambda x: pb.zeros(2).at[pb.asarray([0])].add(x[:1]),
    ],
)
def test_a_zero_that_is_held_there_is_quiet(first_alone, device):
    for hessian in hessians(lambda x: pb.sum(pb.sqrt(first_alone(x)))):
        assert_close(hessian(pb.asarray([1.0, -1])), np.array([[-0.25, 0], [0, 0]]))


def test_a_direction_that_leaves_an_argument_at_zero_is_quiet(device):
    slope = pb.grad(lambda x: pb.sum(pb.sqrt(2 * x[::-1])))
    assert_close(pb.jvp(slope, (pb.asarray([0.0, 0.5]),), (pb.asarray([0.0, 1]),))[1], np.array([0, -1.0]))


def test_running_a_program_again_adds_no_kinks():
    def normalized(x):
        for _ in range(6):
            x = x / pb.sum(pb.sin(x) ** 2) ** 0.5
        return pb.sum(x)

    program = pb.make_program(pb.grad(normalized), np.ones(3))
    again = pb.make_program(program.evaluate, np.ones(3))
    assert len(again.equations) <= len(program.equations) < 500


@pytest.mark.parametrize(
    "operand", [lambda x, w: x * w, lambda x, w: 2 - 2 * pb.cos(x + w), lambda x, w: x / (1 + w * w)]
)
def test_a_first_derivative_pays_nothing_for_the_watches(operand):
    def steps(root):
        gradient = pb.grad(lambda x, w: pb.sum(pb.sin(root(operand(x, w)))), (0, 1))
        return len(
            simplify(pb.make_program(gradient, np.ones((5, 3)), np.ones(3)), pb.BackendKind.CPU).equations
        )

    assert (steps(pb.sqrt), steps(pb.abs)) == (steps(scalar.sqrt), steps(scalar.abs))


@pytest.mark.parametrize("stop", [pb.stop_gradient, pb.floor, pb.sign])
def test_a_trail_ends_where_derivatives_do(stop):
    def f(x):
        opaque = pb.pure_callback(np.sin, x, x)  # it has no derivative
        return pb.sum(x * x * pb.cos(pb.sqrt(stop(opaque * opaque))))

    assert_close(pb.jacrev(pb.grad(pb.jit(f)))(pb.zeros(2)), 2 * np.eye(2))


def test_a_search_does_not_repeat_a_programs_effects(capsys):
    noisy = pb.jit(lambda x: (pb.debug.print("ran"), squares(x))[1])
    pb.jvp(pb.grad(lambda x: pb.sqrt(noisy(x))), (pb.ones(2),), (pb.ones(2),))
    assert capsys.readouterr().out == "ran\n"
