import itertools
import os

import numpy as np
import pullback_tropical as tropical
import pytest
from pullback_tropical.spin_glass import ground_state, square_lattice

import pullback as pb
from pullback.testing import Case, assert_close, check_family, normal


@pytest.fixture(params=["cpu", "cuda:0"])
def device(request):
    if request.param != "cpu" and not (
        os.environ.get("PULLBACK_REQUIRE_GPU") == "1" or pb.gpu.is_available()
    ):
        pytest.skip("no CUDA device")
    with pb.default_device(request.param):
        yield request.param


def product(a, b):
    return (a[..., :, :, None] + b[..., None, :, :]).max(-2)


CASES = [
    Case(tropical.matmul, normal(3, 4), normal(4, 2), reference=product, dtypes=["float32", "float64"]),
    Case(tropical.matmul, normal(2, 19, 35), normal(35, 17), reference=product, dtypes=["float64"], order=1),
    Case(
        tropical.contract,
        normal(2, 3, 4),
        reference=lambda xs: (xs[0][:, :, None] + xs[1][:, None, :]).max(1).T,
        labels=["ij", "ik"],
        output="ki",
        dtypes=["float64"],
    ),
]


def test_the_entry_point_registers_the_family():
    rows = {
        (row["op"], row["backend"], row["status"]) for row in pb.capabilities() if row["family"] == "tropical"
    }
    assert rows == {
        (op, backend, status)
        for op, status in (("maxplus", "native"), ("contract", "composed"))
        for backend in ("cpu", "cuda")
    }


def test_the_family_conforms(device):
    check_family(tropical.family, CASES, device)


def test_the_kernel_compiles():
    try:
        pb.gpu.catalogue.check("tropical.")
    except pb.BackendUnavailableError:
        pytest.skip("no NVRTC")


def test_infinities_and_nan(device):
    a = np.array([[-np.inf, -np.inf], [np.nan, 1], [1, np.nan], [np.inf, 0]])
    assert_close(tropical.matmul(pb.asarray(a), pb.zeros((2, 1))), product(a, np.zeros((2, 1))))


@pytest.mark.parametrize("labels", [["ij", "jk"], ["ii", "ij"], ["i", "ij"]])
def test_labels_must_fit(labels):
    with pytest.raises(pb.ShapeError, match="do not fit"):
        tropical.contract([np.ones((2, 3)), np.ones((2, 3))], labels)


@pytest.mark.parametrize("degenerate", [False, True])
def test_the_gradient_is_a_ground_state(degenerate, device):
    rng, bonds = np.random.default_rng(1), square_lattice(3)
    fields, couplings = rng.normal(size=9), rng.normal(size=len(bonds))
    if degenerate:
        fields, couplings = 0 * fields, np.sign(couplings)

    def energy(s):
        return -fields @ s - sum(j * s[a] * s[b] for j, (a, b) in zip(couplings, bonds))

    least = min(map(energy, itertools.product([1, -1], repeat=9)))
    for solve in (ground_state, pb.jit(ground_state, static_argnums=1)):
        found, spins = solve(pb.asarray(fields), tuple(bonds), pb.asarray(couplings))
        assert set(spins.tolist()) <= {1, -1}
        assert_close((found, energy(spins.tolist())), (least, least))
