"""`scan`, `while_loop`, `fori_loop`, `cond`, `checkpoint` and `fixed_point`, at their edges."""

import re

import numpy as np
import pytest

import pullback as pb
from pullback.extend import Failure, guard
from pullback.testing import assert_close, check_grads

RNG = np.random.default_rng(0)
X = np.array([0.3, -0.8, 1.1])


def positive(x):
    return guard(x, x <= 0, Failure(pb.ArgumentError, "positive: it is not"))


def peak_memory(f, *args):
    text = pb.prepare(pb.make_program(f, *args), args[0].device).explain()
    return int(re.search(r"peak memory:? ([\d,]+)", text)[1].replace(",", ""))


# scan


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 2, 7, 1500, 1501])
def test_scan_of_any_length_with_rows_of_odd_sizes(length, reverse, device):
    xs = {
        "wide": RNG.normal(size=(length, 4)),
        "odd": RNG.normal(size=(length, 3)).astype("float32"),
        "bytes": RNG.integers(0, 9, (length, 5)).astype("int8"),
        "empty": np.zeros((length, 0)),
    }

    def step(carry, x):
        carry = {name: carry[name] + x[name] for name in x}
        return carry, carry

    order = slice(None, None, -1 if reverse else 1)
    init = {name: np.zeros(x.shape[1:], x.dtype) for name, x in xs.items()}
    run = pb.jit(lambda init, xs: pb.scan(step, init, xs, reverse=reverse))
    for sign in (1, -1, 1):
        given = {name: sign * x for name, x in xs.items()}
        last, ys = run(init, given)
        assert_close(ys, {name: np.cumsum(x[order], 0, x.dtype)[order] for name, x in given.items()})
        assert_close(last, {name: x.sum(0, x.dtype) for name, x in given.items()}, 1e-4)


def test_long_scans_nest_and_differentiate(device):
    def decay(a):
        inner = lambda _, x: pb.fori_loop(0, 2000, lambda _, y: y * a, x)  # noqa: E731
        return pb.fori_loop(0, 3, inner, 1.0)

    assert_close(pb.jit(pb.value_and_grad(decay))(0.9999), (0.9999**6000, 6000 * 0.9999**5999), 1e-10)


def test_a_program_does_not_grow_with_the_length():
    def lines(length):
        f = pb.grad(lambda x: pb.scan(lambda c, _: (pb.sin(c), None), x, length=length)[0])
        return len(str(pb.make_program(f, 1.0)).splitlines())

    assert lines(10_000) == lines(10)


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit, pb.checkpoint], ids=["plain", "jit", "checkpoint"])
def test_what_no_step_changes_is_not_stacked(wrap):
    def loss(w, v, xs):
        def step(carry, x):
            h, v = carry
            return (pb.tanh(pb.exp(w).T @ h + pb.sin(v) @ x), v), None

        return pb.sum(pb.scan(wrap(step), (xs[0], v), xs)[0][0])

    args = RNG.normal(size=(5, 5)) - 2, RNG.normal(size=(5, 5)), RNG.normal(size=(17, 5))
    program = str(pb.make_program(pb.grad(loss, (0, 1, 2)), *args))
    assert "[17,5]" in program
    assert "[17,5,5]" not in program
    check_grads(loss, args, order=1)


def test_outputs_that_nothing_reads_are_not_stacked(device):
    def last(x):
        def step(carry, _):
            a, b, unread = carry
            return (b, a + b, pb.sin(unread)), a

        return pb.scan(step, (x, x, x), length=40)[0][0]

    x = pb.ones(1000)
    assert peak_memory(last, x) < 20 * 8000
    assert_close(pb.jit(last)(x), np.full(1000, 165580141.0))


def test_python_numbers_take_the_dtype_of_the_step(device):
    xs = pb.asarray(X, "float32")
    total, scaled = pb.scan(lambda c, x: (c + x, x * c), 0, xs)
    assert total.dtype == scaled.dtype == pb.float32
    assert_close(total, X.sum())
    assert pb.scan(lambda c, x: (0.0, None), xs[0], xs)[0].dtype == pb.float32
    assert pb.fori_loop(0, 3, lambda i, x: x + i, xs).dtype == pb.float32
    assert float(pb.while_loop(lambda x: x < 4, lambda x: x + 1.5, 0)) == 4.5
    chosen = pb.jit(lambda x: pb.cond(x[0] > 9, lambda: x[0], lambda: 1))(xs)
    assert chosen.dtype == pb.float32
    assert float(chosen) == 1


def test_eager_loops_see_their_closures_as_they_are_now(device):
    held = {"number": 1.0, "tensor": pb.asarray(1.0), "slope": 1.0}
    scaled = pb.custom_jvp(lambda x: x * held["number"] * held["tensor"])
    scaled.defjvps(lambda t, y, x: t * held["slope"])

    def step(c, _):
        return scaled(c), None

    def run(x):
        return pb.scan(step, x, length=2)[0]

    for name, value, expected in (("slope", 1.0, (1, 1)), ("number", 2.0, (4, 1)), ("slope", 3.0, (4, 9))):
        held[name] = value
        assert_close(pb.value_and_grad(run)(1.0), expected)
    held["tensor"] = pb.asarray(0.5)
    assert float(run(1.0)) == 1


def test_loops_follow_the_device_of_what_they_capture(device):
    w = pb.asarray(X)
    with pb.default_device("cpu"):
        results = [
            pb.scan(lambda c, _: (c + pb.sum(w), None), 0.0, length=2)[0],
            pb.while_loop(lambda c: c < 1, lambda c: c + pb.sum(w), 0.0),
            pb.cond(True, lambda: 2 * pb.sum(w), lambda: 0.0),
            pb.fixed_point(lambda _, x: x / 2 + pb.sum(w), None, 0.0),
            pb.checkpoint(lambda: 2 * pb.sum(w))(),
        ]
    for result in results:
        assert result.device == device
        assert_close(result, 2 * X.sum(), 1e-11)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pb.scan(lambda c, x: (c, x), 0.0), "length"),
        (lambda: pb.scan(lambda c, x: (c, x), 0.0, X, length=2), "first axes of one size"),
        (lambda: pb.scan(lambda c, x: (c, x), 0.0, length=2.5), "length: .* integer"),
        (lambda: pb.scan(lambda c, x: (c, x), 0.0, 1.0), "first axes"),
        (lambda: pb.scan(lambda c, x: c, 0.0, X), r"pair \(carry, y\)"),
        (lambda: pb.scan(lambda c, x: ((c, c), x), 0.0, X), "structure"),
        (lambda: pb.scan(lambda c, x: (c + X, x), 0.0, X), r"must be float64\[\]; got float64\[3\]"),
        (lambda: pb.scan(lambda c, x: (c + x, x), np.float32(0), X), "must be float32"),
        (lambda: pb.while_loop(lambda x: x > 0, lambda x: x, X), "boolean scalar"),
        (lambda: pb.cond(X > 0, lambda: 1, lambda: 2), "boolean scalar"),
        (lambda: pb.cond(True, lambda: X, lambda: (X, X)), "one structure"),
        (lambda: pb.cond(True, lambda: X, lambda: X[:2]), "each branch must be"),
        (lambda: pb.fori_loop(0, 2.5, lambda i, x: x, X), "integer scalars"),
        (lambda: pb.scan(lambda c, x: (c if x else -c, x), 0.0, X), r"test_loops.py:\d+: bool.*pb.cond"),
        (lambda: pb.fixed_point(lambda p, x: x, 1.0, 1.0, solver="newton"), "'iteration' or 'gmres'"),
        (lambda: pb.fixed_point(lambda p, x: x, 1.0, 1), "floating or complex"),
    ],
)
def test_errors_say_what_is_wrong(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()


# while_loop and cond


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
def test_while_and_fori_take_any_number_of_steps(steps, device):
    powers = pb.jit(lambda n, x: pb.fori_loop(0, n, lambda i, c: (c[0] * x, c[1] + i), (x, 0)))
    assert_close(powers(steps, X), (X ** (steps + 1), sum(range(steps))))


def test_reverse_mode_through_while_loop_is_an_error_only_if_it_is_needed(device):
    def doubled(x):
        return pb.while_loop(lambda v: v < 10, lambda v: 2 * v, x)

    for f in (doubled, pb.jit(doubled)):
        with pytest.raises(pb.MissingRuleError, match="use scan, fixed_point"):
            pb.grad(f)(1.0)
    assert float(pb.grad(lambda x: x * pb.stop_gradient(doubled(x)))(1.0)) == 16
    assert_close(pb.grad(pb.jit(lambda x: (x * x, doubled(x))), has_aux=True)(1.0), (2.0, 16.0))

    def counted(x):
        return x * pb.while_loop(lambda s: s[1] < 10, lambda s: (s[0] + 1, 2 * s[1]), (0.0, x))[0]

    assert float(pb.grad(counted)(1.0)) == 4
    assert float(pb.linearize(doubled, 1.0)[1](2.0)) == 32


def test_each_lane_of_a_while_loop_stops_by_itself(device):
    def countdown(x, by):
        return pb.while_loop(lambda s: s[0] > 0, lambda s: (positive(s[0]) - by, s[1] + 1), (x, 0))

    starts = pb.asarray([2.5, -1.0, 0.5])
    assert_close(
        pb.vmap(countdown, (0, None))(starts, 1.0), (np.array([-0.5, -1, -0.5]), np.array([3, 0, 1]))
    )
    table = pb.jit(pb.vmap(pb.vmap(countdown, (0, None)), (None, 0)))(starts, pb.asarray([1.0, 2.0]))
    assert table[1].tolist() == [[3, 0, 1], [2, 0, 1]]
    assert pb.vmap(countdown, (0, None))(starts[:0], 1.0)[0].shape == (0,)


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("values", [[4.0, -1.0, 0.0], [-4.0, -1.0, 0.0], [4.0, 1.0, 9.0]])
def test_inactive_lanes_of_cond_neither_raise_nor_leak_nan(values, wrap, device):
    def root(w, x):
        return pb.cond(x > 0, lambda: pb.sum(w @ pb.sqrt(positive(x) * pb.ones(2))), lambda: -x)

    def loss(w, xs):
        return pb.sum(pb.vmap(root, (None, 0))(w, xs))

    xs = np.array(values)
    roots = np.sqrt(np.maximum(xs, 0))
    value, (dw, dxs) = wrap(pb.value_and_grad(loss, (0, 1)))(np.ones((2, 2)), xs)
    assert_close(value, np.where(xs > 0, 4 * roots, -xs).sum())
    assert_close((dw, dxs), (np.full((2, 2), roots.sum()), np.where(xs > 0, 2 / np.maximum(roots, 1), -1)))
    plain = pb.vmap(pb.grad(lambda x: pb.cond(x > 0, pb.sqrt, lambda v: -v, x)))
    assert_close(wrap(plain)(xs), np.where(xs > 0, 0.5 / np.maximum(roots, 1), -1))


def test_an_inactive_lane_does_not_loop_for_ever(device):
    def grown(x):
        return pb.cond(x > 0, lambda: pb.while_loop(lambda v: v < 8, lambda v: 2 * v, x), lambda: x)

    assert pb.vmap(grown)(pb.asarray([0.0, 3.0])).tolist() == [0, 12]


@pytest.mark.parametrize(
    "f",
    [
        pb.vmap(lambda x: pb.cond(x < 1, positive, lambda v: v, x)),
        lambda xs: pb.scan(lambda c, x: (c + positive(x), None), 0.0, xs)[0],
        lambda xs: pb.while_loop(lambda v: v > -1, lambda v: positive(v) - 1, xs[0]),
    ],
    ids=["cond", "scan", "while_loop"],
)
def test_active_lanes_and_steps_still_raise(f, device):
    with pytest.raises(pb.ArgumentError, match="positive"):
        pb.jit(f)(X).tolist()


# checkpoint


def test_checkpoint_saves_memory_under_jit(device):
    def block(x, w):
        for _ in range(8):
            x = pb.sin(x @ w)
        return x

    def loss(wrap):
        def run(w, x):
            for _ in range(8):
                x = wrap(block)(x, w)
            return pb.sum(x)

        return pb.grad(run)

    def scanned(wrap):
        return pb.grad(lambda w, x: pb.sum(pb.fori_loop(0, 32, lambda _, x: wrap(block)(x, w), x)))

    args = pb.asarray(RNG.normal(size=(16, 16)) / 4), pb.asarray(RNG.normal(size=(4096, 16)))
    for f in (loss, scanned):
        assert peak_memory(f(pb.checkpoint), *args) < peak_memory(f(lambda g: g), *args) / 2
    assert_close(pb.jit(loss(pb.checkpoint))(*args), loss(lambda g: g)(*args), 1e-10)


def test_checkpoint_takes_static_arguments_and_pytrees(device):
    f = pb.checkpoint(lambda name, p, *, gain: {"y": getattr(pb, name)(p[0]) * gain}, static_argnums=0)
    assert_close(pb.grad(lambda x: f("sin", [x], gain=x)["y"])(0.5), np.sin(0.5) + 0.5 * np.cos(0.5))


# fixed_point


@pytest.mark.parametrize("solver", ["iteration", "gmres"])
def test_fixed_point_under_every_transform(solver, device):
    def root(a):
        return pb.fixed_point(lambda a, x: (x + a / x) / 2, a, 1.0, solver=solver)

    a = np.array([2.0, 9.0, 0.25])
    assert_close(pb.vmap(root)(a), a**0.5, 1e-10)
    assert_close(pb.grad(lambda a: pb.sum(pb.vmap(root)(a)))(a), 0.5 * a**-0.5, 1e-10)
    assert_close(pb.jit(pb.vmap(pb.grad(pb.grad(root))))(a), -0.25 * a**-1.5, 1e-10)
    assert_close(pb.hessian(pb.jit(root))(4.0), -1 / 32, 1e-10)
    assert_close(pb.grad(lambda a: pb.fori_loop(0, 2, lambda _, x: root(x), a))(16.0), 1 / 32, 1e-10)
    assert_close(pb.grad(lambda a: 1e-30 * root(a))(4.0), 0.25e-30, 1e-10)
    assert float(pb.grad(lambda a: 0 * root(a))(4.0)) == 0


def test_fixed_point_takes_pytrees_and_closures_and_ignores_its_start(device):
    def solve(a, start):
        found = pb.fixed_point(lambda _, s: {"x": s["y"] / 2 + a, "y": s["x"] / 2}, None, start)
        return found["x"]

    start = {"x": np.float32(0), "y": np.float32(1)}
    assert_close(pb.grad(solve, (0, 1))(np.float32(3), start), (4 / 3, {"x": 0, "y": 0}))


def test_gmres_solves_what_iteration_cannot(device):
    a = RNG.normal(size=(60, 60)) / 10 + 3 * np.eye(60)  # needs restarts, and repels from the solution at 0
    expected = np.linalg.solve((np.eye(60) - a).T, np.ones(60))

    def gradient(solver):
        return pb.grad(
            lambda a, b: pb.sum(pb.fixed_point(lambda b, x: pb.asarray(a) @ x + b, b, 0 * b, solver=solver)),
            1,
        )

    assert_close(gradient("gmres")(a, np.zeros(60)), expected, 1e-10)
    with pytest.raises(pb.ConvergenceError, match=r"derivative's iteration.*solver='gmres'"):
        gradient("iteration")(a, np.zeros(60)).tolist()
    with pytest.raises(pb.ConvergenceError, match="derivative's gmres"):
        gradient("gmres")(np.eye(60), np.zeros(60)).tolist()


@pytest.mark.parametrize("wrap", [lambda f: f, pb.jit, pb.grad], ids=["eager", "jit", "grad"])
@pytest.mark.parametrize("step", [lambda a, x: a - x, lambda a, x: a + x * x], ids=["cycles", "overflows"])
def test_fixed_point_raises_if_it_does_not_converge(step, wrap, device):
    f = wrap(lambda a: pb.fixed_point(step, a, 0.0, max_iter=50))
    with pytest.raises(
        pb.ConvergenceError, match=r"fixed_point: the iteration did not reach .* after \d+ steps"
    ):
        float(f(1.0))
    with pb.on_error("nan"):
        assert np.isnan(float(f(1.0)))
