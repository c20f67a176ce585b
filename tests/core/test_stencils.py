"""Concatenations and written slices inside fused kernels."""

import numpy as np
import pytest

import pullback as pb
from pullback.compiler.schedule import schedule
from pullback.cpu.interior import find_interior
from pullback.cpu.target import TARGET as CPU
from pullback.extend import Spec
from pullback.gpu.emit import emit
from pullback.gpu.target import TARGET as CUDA
from pullback.testing import assert_close, normal


def updated(xp, x, index, part):
    if xp is not np:
        return x.at[index].set(part)
    x = x.copy()
    x[index] = part
    return x


def random_stencil(xp, seed, x):
    """A few moves that keep the shape, mixed with arithmetic."""
    rng, values = np.random.default_rng(seed), [x]
    for _ in range(5):
        a, b = (values[i] for i in rng.integers(max(len(values) - 2, 0), len(values), 2))
        axis = int(rng.integers(x.ndim))
        cut = int(rng.integers(1, x.shape[axis]))

        def along(*bounds, axis=axis):
            return (slice(None),) * axis + (slice(*bounds),)

        match rng.integers(7):
            case 0:
                y = xp.roll(a, cut, axis) - b
            case 1:
                y = xp.concatenate([xp.sin(a[along(cut, None)]), 2 * b[along(cut)]], axis)
            case 2:
                widths = [(cut, 0) if i == axis else (0, 0) for i in range(x.ndim)]
                y = xp.pad(a[along(cut, None)], widths) + b
            case 3:
                step = int(rng.choice([-2, -1, 1, 3]))
                y = updated(xp, a, along(cut, None, step), b[along(cut, None, step)] / 2) * b
            case 4:
                y = xp.sum(xp.stack([a, xp.flip(b, axis)], axis), axis=axis) / 2
            case 5:
                wide = xp.pad(
                    a, [(1, 2) if i == axis else (0, 0) for i in range(x.ndim)], constant_values=0.5
                )
                y = wide[along(-3)] - wide[along(3, None)] * wide[along(1, -2)]
            case _:
                y = xp.roll(a, -cut) + xp.mean(xp.roll(b, 1, axis), axis=-1, keepdims=True)
        values.append(y)
    return values[-1]


@pytest.mark.parametrize("seed", range(24))
def test_random_stencils_and_their_gradients(seed, device):
    shape = [(5,), (3, 9), (2, 37, 12), (150, 131)][seed % 4]
    dtype = np.dtype(["float64", "complex128", "float32"][seed % 3])
    x = normal(*shape)(np.random.default_rng(seed), dtype) / 2

    def f(x):
        y, pull = pb.vjp(lambda x: random_stencil(pb, seed, x), x)
        return y, pull(x)

    with pb.default_device("cpu"):
        gradient = f(pb.asarray(x))[1]
    compiled = pb.prepare(pb.make_program(f, x), device)
    for _ in range(4):
        assert_close(compiled.run(x), (random_stencil(np, seed, x), gradient))


@pytest.mark.parametrize("shape", [(300_001,), (600, 512), (2100, 131), (3, 300, 301), (90_001, 3)])
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_large_stencils_are_right_inside_and_at_their_edges(shape, dtype, device):
    def f(xp, x):
        for axis in range(x.ndim):
            widths = [(2, 1) if i == axis else (0, 0) for i in range(x.ndim)]
            inner = xp.pad(x[(slice(None),) * axis + (slice(3, None),)], widths, constant_values=0.5)
            x = xp.roll(x, 1, axis) * inner - xp.roll(x, -5, axis) + xp.roll(x, x.shape[axis] // 2, axis)
        return x, xp.sum(xp.roll(x, 1, -1) * x.conj(), axis=-1)

    x = normal(*shape)(np.random.default_rng(0), np.dtype(dtype)) / 2
    compiled = pb.prepare(pb.make_program(lambda x: f(pb, x), x), device)
    for _ in range(4):
        assert_close(compiled.run(x), f(np, x))


def test_a_kernel_leaves_out_only_the_tests_that_change_near_an_edge():
    def f(x):
        return pb.roll(x, 1, 1) + pb.roll(x, -6, 1) * pb.roll(x, 200, 1)

    (kernel,) = schedule(pb.make_program(f, np.ones((600, 500))), CPU).equations
    verdicts, start, stop = find_interior(kernel.params["region"], kernel.params["space"], 1, 4)
    assert (sorted(value for _, value in verdicts), start, stop) == ([False, True], 4, 492)


def test_a_guard_does_not_see_what_a_concatenation_leaves_out(device):
    table, index = np.arange(5.0), np.array([[4, 9], [0, 9], [1, 9]])

    def f(table, index):
        return 2 * pb.concat([table[index[:, :1]], pb.ones((3, 1))], axis=1)

    assert pb.prepare(pb.make_program(f, table, index), device).run(table, index).tolist() == [
        [8, 2],
        [0, 2],
        [2, 2],
    ]


def laplacian(u):
    return sum(pb.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u


def halo(u):
    v = pb.pad(u, 1)
    return v[2:, 1:-1] + v[:-2, 1:-1] + v[1:-1, 2:] + v[1:-1, :-2] - 4 * u


def padded_difference(u):
    wide = pb.pad(u[:-1], ((1, 0), (0, 0)))
    return u - wide


@pytest.mark.parametrize("target", [CPU, CUDA], ids=["cpu", "cuda"])
@pytest.mark.parametrize("f", [laplacian, padded_difference, halo])
def test_a_stencil_and_its_transpose_are_one_kernel_each(f, target):
    u = Spec((256, 300), "float64")
    for g in (f, lambda u: pb.vjp(f, u)[1](u)):
        assert [e.op.name for e in schedule(pb.make_program(g, u), target).equations] == ["fused"]


INTERIOR = np.s_[1:-1, 1:-1]


def smoothed(u):
    return (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4


INTERIOR_STEPS = {
    "set": lambda xp, u: updated(xp, u, INTERIOR, smoothed(u)),
    "pointwise": lambda xp, u: updated(xp, u, INTERIOR, xp.sin(u[INTERIOR])),
    "shifted": lambda xp, u: updated(xp, u, np.s_[1:], xp.sin(u[:-1])),
    "pad": lambda xp, u: xp.pad(smoothed(u), 1),
    "concatenate": lambda xp, u: xp.concatenate([u[:1], xp.sin(u[1:]) - u[:-1] / 2]),
}


@pytest.mark.parametrize("target", [CPU, CUDA], ids=["cpu", "cuda"])
@pytest.mark.parametrize("name", INTERIOR_STEPS)
def test_the_interior_of_a_large_grid_is_updated_in_one_kernel(name, target):
    program = pb.make_program(lambda u: INTERIOR_STEPS[name](pb, u), Spec((256, 300), "float64"))
    assert [e.op.name for e in schedule(program, target).equations] == ["fused"]


@pytest.mark.parametrize("name", INTERIOR_STEPS)
def test_a_loop_updates_the_interior_of_its_carry(name, device):
    step, u = INTERIOR_STEPS[name], normal(301, 263)(np.random.default_rng(0), np.dtype("complex128")) / 4

    def looped(u):
        y, pull = pb.vjp(lambda u: pb.fori_loop(0, 3, lambda _, u: step(pb, u), u), u)
        return y, pull(u)

    with pb.default_device("cpu"):
        gradient = pb.vjp(lambda u: step(pb, step(pb, step(pb, u))), pb.asarray(u))[1](pb.asarray(u))
    compiled = pb.prepare(pb.make_program(looped, u), device)
    for _ in range(4):
        assert_close(compiled.run(u), (step(np, step(np, step(np, u))), gradient))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_loop_reads_before_the_start_of_a_long_vector(dtype, device):
    def step(xp, u):
        wide = xp.pad(u, 1)
        return (wide[2:] + wide[:-2] * u) / 2

    u = np.random.default_rng(0).random(1 << 20).astype(dtype)  # whole blocks, so few positions need a clamp
    compiled = pb.prepare(
        pb.make_program(lambda u: pb.fori_loop(0, 2, lambda _, u: step(pb, u), u), u), device
    )
    for _ in range(4):
        assert_close(compiled.run(u), step(np, step(np, u)))


@pytest.mark.nvrtc
def test_stencils_compile_for_cuda():
    for seed in range(3):
        f = pb.grad(lambda x, seed=seed: pb.sum(random_stencil(pb, seed, x) ** 2))
        for equation in schedule(pb.make_program(f, Spec((150, 132), "float32")), CUDA).equations:
            if equation.op.name == "fused":
                sizes = [atom.spec.size for atom in equation.inputs + equation.outputs]
                emit(equation.params["region"], equation.params["space"], sizes, 132).first.check("sm_90")
