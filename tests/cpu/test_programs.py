"""Whole programs: which steps are native, when they are compiled, and how they share the machine."""

import concurrent.futures
import itertools
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import pullback as pb
from pullback.core.eager import params_key
from pullback.cpu import assembler, products
from pullback.extend import contract
from pullback.linalg.primitives import triangular_solve
from pullback.testing import assert_close, normal


def arrays(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [pb.asarray(normal(*shape)(rng, np.dtype(dtype))) for shape in shapes]


def check(f, *args, segments=1, python=0):
    prepared = pb.prepare(pb.make_program(f, *args))
    assert f"native segments {segments}\n" in prepared.explain()
    assert prepared.explain().count("python call") == python
    assert_close(prepared.run(*args), f(*args))
    return prepared


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int32"])
@pytest.mark.parametrize(
    "labels",
    [
        "ik,kj,ij",
        "ki,jk,ji",
        "ik,k,i",
        "k,ik,i",
        "ki,k,i",
        "k,kj,j",
        "k,k,",
        "i,j,ji",
        "bik,bkj,bij",
        "bik,bk,bi",
        "ibk,kjb,jib",
        "ikl,lkj,ij",
        "Bxy,Byz,Bxz",
        "Bik,kj,Bij",
        "iek,kj,iej",
    ],
)
def test_contractions(labels, dtype):
    sizes, terms = dict(zip("ijklbBxyze", (9, 7, 11, 2, 3, 300, 2, 3, 2, 1))), labels.split(",")
    a, b = arrays(dtype, *([sizes[label] for label in term] for term in terms[:2]))
    for conj in itertools.product((False, True), repeat=2) if dtype == "complex128" else [(False, False)]:
        check(lambda a, b, conj=conj: contract(a, b, terms, conj), a, b)


@pytest.mark.parametrize("dtype", ["float32", "complex128", "bool"])
def test_moves(dtype):
    x, y = arrays(dtype, (6, 5, 4), (3, 5, 4))
    rows, each = np.array([5, 0, 5]), np.random.default_rng(0).integers(0, 5, (6, 3, 4))
    check(lambda x, y: [pb.concat([x, y, x[:0]]), pb.concat([x, x[..., :1]], axis=2)], x, y)
    check(lambda x, y: [x.at[::-2].set(y), x.at[1:4].set(y), x.at[:3, :, 1].set(y[..., 0])], x, y)
    check(lambda x, y: [x[rows], x.at[rows].set(y), x.at[rows].add(y)], x, y)
    check(lambda x: [pb.take_along_axis(x, each, axis=1), pb.cumsum(x, axis=0), pb.cumsum(x, axis=2)], x)
    if dtype == "float32":
        check(pb.grad(lambda z: pb.sum(pb.diagonal(z, 0, 1, 2) ** 2)), *arrays(dtype, (512, 8, 8)))
        check(pb.grad(lambda x: pb.sum(pb.take_along_axis(x, each, axis=1) * x[:, ::2])), x)
        check(lambda x, y: [x.at[rows].max(y), x.at[rows].multiply(y), pb.cumprod(x, axis=1)], x, y)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_threads_share_one_product_or_solve(dtype, monkeypatch):
    for module in (assembler, products):
        monkeypatch.setattr(module, "thread_count", lambda: 3)  # shares are then cut, whatever runs them
    for (i, j, k), labels in itertools.product(
        [(301, 70, 150), (1, 900, 500)], ["ik,kj,ij", "ki,kj,ij", "ik,jk,ji", "ki,jk,ji", "bik,bkj,bji"]
    ):
        sizes, terms = {"i": i, "j": j, "k": k, "b": 2}, labels.split(",")
        a, b = arrays(dtype, *([sizes[label] for label in term] for term in terms[:2]))
        check(lambda a, b, terms=terms: contract(a, b, terms, (terms[0] == "ki", False)), a, b)
    a, b = arrays(dtype, (150, 150), (150, 150))
    for left, flipped in itertools.product((False, True), repeat=2):
        options = {"left": left, "lower": left, "adjoint": flipped, "unit": True}
        check(lambda a, b, options=options: triangular_solve(a / 150, b, **options), a, b)


def test_a_contraction_over_nothing():
    check(pb.matmul, *arrays("float64", (3, 0), (0, 4)))


@pytest.mark.parametrize(("size", "form"), [(9, "loop kernel"), (1100, "native loop")])
def test_loops_and_branches_are_native(size, form):
    def f(w, xs):
        def step(h, x):
            h = pb.cond(x[0] > 0, lambda: pb.tanh(w @ h + x), lambda: h)
            return h, pb.sum(h)

        h, sums = pb.scan(step, xs[0], xs, reverse=True)
        return sums, pb.while_loop(
            lambda c: pb.sum(abs(c[0])) < 100 * size, lambda c: (c[1] * 2, c[0]), (h, h + 1)
        )

    w, xs = arrays("float64", (size, size), (12, size))
    w = w / size  # or rounding errors grow from step to step
    assert check(f, w, xs).explain().count(form) == 2
    check(pb.grad(lambda w, xs: pb.sum(f(w, xs)[0])), w, xs)


def test_a_loop_updates_its_state_in_place():
    def f(x, y):
        def step(i, state):
            a, b, _, same = state
            return a.at[i].set(a[i - 1] + b[i]).at[0].add(1), b.at[i].add(a[i]), b, same

        return x, pb.fori_loop(1, 50, step, (x, y, y, x)), x.at[:2].set(0).at[np.array([3])].set(x[1])

    check(f, *arrays("float64", (50,), (50,)))

    def fill(x):
        return pb.fori_loop(1, 100, lambda i, x: x.at[i].set(x[i - 1] + 1), x)

    x = pb.zeros(100_000)
    assert (
        int(check(fill, x).explain().split()[-2]) < 1.1 * x.spec.nbytes
    )  # the peak memory has no second copy


def test_an_error_ends_a_native_loop():
    def forever(x):
        return pb.while_loop(lambda i: i >= 0, lambda i: x[i] + 1, 0)

    with pytest.raises(IndexError, match="5"):
        pb.jit(forever)(np.arange(5))


def test_python_steps_run_between_segments():
    def sort(x):
        return pb.pure_callback(np.sort, x, x)

    def f(x):
        return sort(x * x)[::-1] + x, pb.scan(lambda c, y: (sort(c + y), None), x[0], x)[0] * 3

    (x,) = arrays("float64", (4, 3000))
    prepared = check(lambda x: f(x)[0], x, segments=2, python=1)
    assert [label.split()[0] for label, _ in prepared.profile(x)] == ["kernel", "python", "kernel"]
    assert_close(pb.jit(f)(x), f(x))


def test_results_that_share_memory_or_need_no_work():
    def f(x):
        y = x + 1
        return y, y.reshape(6), y, x, x.reshape(3, 2), pb.asarray(2.5), x[:0], pb.sum(y.reshape(3, 2) @ x)

    (x,) = arrays("float64", (2, 3))
    prepared = check(f, x)
    first = prepared.run(x)
    prepared.run(x * 5)
    assert_close(first, f(x))


def compiles(f, *args):
    before = sum(assembler._library.cache_info()[:2])
    f(*args)
    return sum(assembler._library.cache_info()[:2]) > before


def test_small_programs_compile_once_hot(monkeypatch):
    monkeypatch.delenv("PULLBACK_CPU_COMPILE")
    small = pb.jit(lambda x: x * 1.25 + x)
    assert [compiles(small, np.ones(3)) for _ in range(2000)].count(True) == 1
    assert not compiles(small, np.ones(4))
    assert compiles(small, np.ones(1 << 22, np.float32))
    assert compiles(pb.prepare, pb.make_program(lambda x: x * 1.75, 1.0))


def test_the_switch(monkeypatch):
    monkeypatch.setenv("PULLBACK_CPU_COMPILE", "never")
    assert not compiles(lambda: pb.prepare(pb.make_program(lambda x: x * 2.75, 1.0)).run(2.0))
    assert not compiles(pb.linalg.cholesky, np.ones((41, 1, 1)))
    monkeypatch.setenv("PULLBACK_CPU_COMPILE", "sometimes")
    with pytest.raises(pb.ArgumentError, match="auto, always or never"):
        pb.jit(lambda x: x * 3.75)(1.0)


def test_threads_share_a_program():
    f, x = pb.jit(lambda x: (x @ x.T * 2) @ x), arrays("float64", (300, 20))[0]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for scale, got in enumerate(pool.map(f, [x * scale for scale in range(40)])):
            assert_close(got, np.asarray(f(x)) * scale**3)


def run_script(script, **environment):
    source = "import os, signal, threading, numpy as np, pullback as pb\n" + textwrap.dedent(script)
    command = [sys.executable, "-W", "ignore", "-c", source]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="counts two threads")
def test_the_pool_follows_its_setting_and_survives_fork():
    script = """
        x = np.random.default_rng(0).standard_normal(1 << 21)
        f = pb.jit(lambda x: pb.sum(pb.exp(x)))

        def report():
            before = len(os.listdir("/proc/self/task"))
            print(float(f(x)).hex(), len(os.listdir("/proc/self/task")) - before, flush=True)

        report()
        if not os.fork():
            report()
            os._exit(0)
        assert os.wait()[1] == 0
    """
    value, *rest = run_script(script, OMP_NUM_THREADS="1")
    assert rest == ["0", value, "0"]
    assert run_script(script, OMP_NUM_THREADS="2") == [value, "1", value, "1"]


def test_blas_gets_its_threads_back():
    script = """
        import ctypes
        from pullback.cpu.fortran import thread_controls

        count = ctypes.CFUNCTYPE(ctypes.c_int)(thread_controls()[0]) if thread_controls() else int
        before, x = count(), np.eye(200)
        y = pb.jit(lambda x: pb.linalg.solve(x, x @ x))(x)
        import scipy.linalg

        print(count() == before, (scipy.linalg.lapack.dpotrf(np.asarray(y))[0] == x).all())
    """
    assert run_script(script, OMP_NUM_THREADS="2") == ["True", "True"]


def test_a_native_loop_releases_the_gil_and_can_be_interrupted():
    script = """
        endless = pb.prepare(pb.make_program(lambda x: pb.while_loop(lambda y: y > 0, abs, x), 1.0))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        try:
            endless.run(1.0)
        except KeyboardInterrupt:
            print(float(endless.run(-1.0)))
    """
    assert run_script(script) == ["-1.0"]


def test_a_second_process_compiles_nothing(tmp_path):
    script = """
        from pullback.cpu import machine

        compile, modules = machine.object_code, []
        machine.object_code = lambda *given: modules.append(given) or compile(*given)
        print(float(pb.jit(pb.exp)(0.0)), len(modules))
    """
    assert run_script(script, PULLBACK_CACHE_DIR=str(tmp_path)) == ["1.0", "2"]
    assert run_script(script, PULLBACK_CACHE_DIR=str(tmp_path)) == ["1.0", "0"]


def test_keys_of_parameters_tell_equal_values_apart():
    values = [1, 1.0, True, np.int64(1), np.uint64(1), 0.0, -0.0, (1,), (True,), ((1.0,),), "1", b"1", None]
    for _ in range(2):  # once new, once known
        assert len({params_key({"p": value}) for value in values}) == len(values)
    assert params_key({"p": (np.nan, "a" * 2)}) == params_key({"p": (float("nan"), "".join("aa"))})
