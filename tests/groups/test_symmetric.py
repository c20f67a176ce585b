"""symmray's block-sparse arrays and quimb's networks of them, against the same code on NumPy's arrays."""

import numpy as np
import pytest
from groups.blocks import random_blocks

import pullback as pb

sr = pytest.importorskip("symmray")
qtn = pytest.importorskip("quimb.tensor")

pytestmark = pytest.mark.slow

KINDS = "U1Array", "Z2Array", "U1FermionicArray", "Z2FermionicArray"
ARRAYS = [(kind, dtype) for kind in KINDS for dtype in ("float64", "complex128")]


def check(loss, arrays, run):
    """The value, and the gradient along a random direction by differences, all from NumPy."""
    pb.interop.register_autoray()

    def of_blocks(blocks):
        rebuilt = [array.copy() for array in arrays]
        for array, own in zip(rebuilt, blocks):
            array.set_params(dict(zip(array.get_params(), own)))
        return loss(*rebuilt)

    blocks = [list(array.get_params().values()) for array in arrays]
    (value, *gradient), steps = run(pb.value_and_grad(of_blocks), blocks)
    assert value == pytest.approx(of_blocks(blocks), rel=1e-11)
    leaves, structure = pb.tree.flatten(blocks)
    direction, step = random_blocks([x.shape for x in leaves], leaves[0].dtype), 1e-6
    up, down = (
        of_blocks(pb.tree.unflatten(structure, [x + t * d for x, d in zip(leaves, direction)]))
        for t in (step, -step)
    )
    slope = sum(np.vdot(g, d).real for g, d in zip(gradient, direction, strict=True))
    assert slope == pytest.approx((up - down) / (2 * step), rel=1e-6)
    assert "group" in steps


def index(kind, *sizes):
    charges = range(-1, 2) if kind.startswith("U1") else range(2)
    return sr.BlockIndex(dict(zip(charges, sizes)), dual=False)


@pytest.mark.parametrize(("kind", "dtype"), ARRAYS)
def test_a_two_site_tensor_is_split(kind, dtype, run):
    x, s = index(kind, 3, 5, 2), index(kind, 1, 2, 1)
    sites = [getattr(sr, kind).random((x, s, x.conj()), seed=seed, dtype=dtype) for seed in range(2)]

    def loss(a, b):
        theta = sr.tensordot(a, b, ((2,), (0,))).transpose((0, 2, 1, 3))
        matrix = theta.fuse((0, 1), (2, 3))
        if matrix.backend == "numpy":  # quimb would first compile its drivers, for half a minute
            values = np.concatenate([np.linalg.svdvals(block) for block in matrix.blocks.values()])
        else:
            q, r = sr.linalg.qr(matrix)
            matrix, values = q @ r, sr.linalg.svd(r)[1]
        return (values**3).sum() / (values**2).sum() ** 1.5 + abs(matrix.sum()) / theta.norm()

    check(loss, sites, run)


@pytest.mark.parametrize(("kind", "dtype"), ARRAYS)
def test_a_quimb_ring_is_contracted(kind, dtype, run):
    x, s = index(kind, 2, 4, 3), index(kind, 1, 2, 1)
    sites = [getattr(sr, kind).random((x, s, x.conj()), seed=seed, dtype=dtype) for seed in range(3)]

    def loss(*arrays):
        ket = qtn.TensorNetwork(
            qtn.Tensor(a, (f"b{i}", f"k{i}", f"b{(i + 1) % 3}")) for i, a in enumerate(arrays)
        )
        bra = ket.H.reindex({f"b{i}": f"c{i}" for i in range(3)})
        return abs((bra & ket).contract(optimize="greedy"))

    check(loss, sites, run)
