"""Small operators on one large state share passes over it."""

import numpy as np
import pytest

import pullback as pb
from pullback.compiler.gates import join_gates
from pullback.compiler.simplify import simplify
from pullback.core.dtypes import INEXACT
from pullback.gpu.target import TARGET as CUDA
from pullback.ops.contract import contract_op
from pullback.ops.gates import Kind, Stage, Wire, choose_tile, gate_chain
from pullback.testing import Case, normal


def one_gate(state, gate):
    wire = Wire(2, 4, 2, 1)
    stages, tile = (Stage(Kind.APPLY, (wire,)), Stage(Kind.KEEP)), choose_tile([wire], state.size, 4, 8, 8)
    return gate_chain(state, gate, stages=stages, tile=tile, results=(state.spec,))[0]


CASES = [Case(one_gate, normal(3, 2, 4), normal(2, 2), reference=lambda x, g: g @ x, dtypes=INEXACT, order=0)]


def circuit(xp, sites):
    """Applies each gate to its sites, in one of the ways that people write it."""

    def run(state, gates):
        for i, (gate, where) in enumerate(zip(gates, sites)):
            count, axes = len(where), list(range(state.ndim))
            gate, state = gate.conj() if i % 3 == 1 else gate, state.conj() if i % 5 == 2 else state
            if i % 2:
                moved = xp.tensordot(gate, state, (list(range(count, 2 * count)), list(where)))
                state = xp.moveaxis(moved, list(range(count)), list(where))
            else:
                new = [state.ndim + k for k in range(count)]
                out = [new[where.index(axis)] if axis in where else axis for axis in axes]
                state = xp.einsum(state, axes, gate, [*where, *new], out)
        return state

    return run


def draw(shape, sites, dtype, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    sides = [[shape[k] for k in where] for where in sites]
    gates = [normal(*side, *side)(rng, dtype) / int(np.prod(side)) ** 0.5 for side in sides]
    return normal(*shape)(rng, dtype), gates, normal(*shape)(rng, dtype)


def with_gradient(run):
    def f(state, gates, weights):
        result, pull = pb.vjp(run, state, gates)
        return result, pull(weights)

    return f


def chains(f, *args):
    return join_gates(simplify(pb.make_program(f, *args)), CUDA)


def assert_close(actual, expected, dtype):
    for x, y in zip(pb.tree.leaves(actual), pb.tree.leaves(expected), strict=True):
        x, y = (np.asarray(pb.asarray(v, device="cpu")) for v in (x, y))
        assert np.abs(x - y).max() <= 200 * np.finfo(dtype).eps * np.abs(y).max()


CIRCUITS = {
    "qubits": (
        (2,) * 13,
        [(0,), (1,), (12,), (11,), (5, 6), (7, 6), (0, 12), (9, 3), (2,), (4,), (8,), (10,)],
    ),
    "qutrits": ((3,) * 8, [(7,), (6, 7), (0,), (1, 0), (2,), (3, 5)]),
    "mixed": ((7, 5, 2, 2, 2, 3, 6), [(1,), (2, 3, 4), (5,), (6,), (0,), (4, 5)]),
    "batch of states": ((70, 4, 4, 4), [(1,), (2,), (3,), (1,)] * 5),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[] if (name, dtype) == ("qubits", "D") else pytest.mark.slow)
        for name in CIRCUITS
        for dtype in "fdFD"
    ],
)
def test_a_circuit_and_its_gradient(name, dtype, device, monkeypatch):
    monkeypatch.setenv("PULLBACK_CPU_COMPILE", "always")
    shape, sites = CIRCUITS[name]
    state, gates, weights = given = draw(shape, sites, dtype)
    f = with_gradient(circuit(pb, sites))
    with pb.default_device("cpu"):
        expected = f(*pb.tree.map(pb.asarray, given))
    assert_close(expected[0], circuit(np, sites)(state, gates), dtype)
    args = pb.tree.map(lambda x: pb.asarray(x, device=device), given)
    program = chains(f, state, gates, weights)
    ops = [equation.op for equation in program.equations]
    assert ops.count(gate_chain) + ops.count(contract_op) <= 1.5 * len(sites)  # of three times as many
    assert_close(program.evaluate(*pb.tree.leaves(args)), expected, dtype)
    compiled = pb.jit(f)
    for _ in range(4):
        assert_close(compiled(*args), expected, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed, device, monkeypatch):
    """Gates on any earlier state, in any grouping of its axes, with states and overlaps read on the way."""
    monkeypatch.setenv("PULLBACK_CPU_COMPILE", "always")

    def f(xp, state, gates):
        rng, states, results = np.random.default_rng(seed), [state], []
        for _ in range(14):
            x, side = states[-1 if rng.random() < 0.8 else rng.integers(len(states))], int(rng.integers(2, 5))
            before = int(
                rng.choice([n for n in (1, 2, 3, 4, 6, 16, 48, 256, 1152) if not x.size % (n * side)])
            )
            x, gate = x.reshape(before, side, -1), gates[side - 2]
            if rng.random() < 0.25:
                other = states[rng.integers(len(states))].reshape(x.shape)
                results.append(xp.einsum("asb,atb->ts", other.conj(), x))
            else:
                states.append(xp.einsum("ts,asb->atb", gate.T if rng.random() < 0.5 else gate, x))
                results += [states[-1][0, 1] * 2] * (rng.random() < 0.2)
        return states[-1].reshape(-1), results

    rng, dtype = np.random.default_rng(seed), np.dtype("dD"[seed % 2])
    given = normal(9 << 9)(rng, dtype), [normal(side, side)(rng, dtype) for side in (2, 3, 4)]
    assert gate_chain in [equation.op for equation in chains(lambda *xs: f(pb, *xs), *given).equations]
    assert_close(pb.jit(lambda *xs: f(pb, *xs))(*pb.tree.map(pb.asarray, given)), f(np, *given), dtype)


def test_a_gate_may_depend_on_an_earlier_state(device):
    def f(xp, state, gate):
        for axis in (1, 2, 1, 2):
            state = xp.moveaxis(xp.tensordot(gate, state, (1, axis)), 0, axis)
            gate = gate * state[0, 0, 0, 0] if axis == 2 else gate
        return state, xp.einsum("asbc,atbc->st", state, state)

    state, (gate,), _ = draw((64, 2, 2, 16), [(1,)], float)
    program = chains(lambda *xs: f(pb, *xs), state, gate)
    assert [equation.op for equation in program.equations].count(gate_chain) == 2
    assert_close(program.evaluate(pb.asarray(state), pb.asarray(gate)), f(np, state, gate), float)


def test_a_nan_reaches_only_its_fibres(device):
    shape, sites = (2,) * 12, [(3,), (11,), (5, 6)]
    state, gates, _ = draw(shape, sites, float)
    state.flat[1234] = np.nan
    program = chains(circuit(pb, sites), state, gates)
    (result,) = program.evaluate(*map(pb.asarray, [state, *gates]))
    assert int(pb.isnan(result).sum()) == 16


def test_tiles_cover_the_state_once():
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = rng.choice([2, 2, 3, 4, 5, 7], 6).tolist()
        strides = np.cumprod([1, *shape]).tolist()
        wires = [Wire(shape[k], strides[k], 0, 0) for k in rng.choice(6, 3)]
        if tile := choose_tile(wires, strides[-1], 4, 32, 256):
            inside, outside = (
                np.dot(
                    [s for _, (s,) in axes[::-1]],
                    np.indices([n for n, _ in axes[::-1]]).reshape(len(axes), -1),
                )
                for axes in (tile.inside, tile.outside or [(1, (0,))])
            )
            assert np.array_equal(np.sort(np.add.outer(inside, outside), None), np.arange(strides[-1]))
            assert inside.size <= 256 and inside[:4].tolist() == [0, 1, 2, 3]
            assert all(inside[tile.stride(wire)] == wire.stride for wire in wires)
