import numpy as np
import pytest

import pullback as pb
from pullback.testing import assert_close

TARGET = {"z": np.array([1 + 2j, -0.5j]), "w": (np.array([[3.0]], np.float32), np.array(-1.0))}


def distance(x, target):
    return sum(pb.sum(pb.real(d * d.conj())) for d in pb.tree.leaves(pb.tree.map(pb.subtract, x, target)))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG", "trust-constr", "trust-exact", "Powell"])
def test_minimize_keeps_the_tree_its_dtypes_and_its_device(method, jit, device):
    target, seen = pb.tree.map(pb.asarray, TARGET), []
    start = pb.tree.map(pb.zeros_like, target)
    result = pb.optimize.minimize(distance, start, (target,), method, jit=jit, callback=seen.append)
    assert_close(result.x, TARGET, 1e-4)
    assert pb.tree.map(lambda x: (x.dtype, x.device), result.x) == pb.tree.map(
        lambda x: (x.dtype, device), TARGET
    )
    assert seen[-1].keys() == TARGET.keys()


def test_progress_goes_to_standard_error(capsys):
    pb.optimize.minimize(lambda x: (x - 2) ** 2, 0.0, progress=True)
    assert "loss" in capsys.readouterr().err
    pb.optimize.minimize(lambda x: (x - 2) ** 2, 0.0)
    assert capsys.readouterr() == ("", "")


def test_an_integer_start_is_an_error():
    with pytest.raises(pb.DTypeError, match="floating or complex"):
        pb.optimize.minimize(lambda x: x * x, 1)


def test_ravel_and_back(device):
    vector, unravel = pb.tree.ravel(TARGET)
    assert vector.tolist() == [3, -1, 1 + 2j, -0.5j]
    assert_close(unravel(vector), TARGET, 0)
    with pytest.raises(pb.ShapeError, match="unravel"):
        unravel(vector[1:])
    with pytest.raises(pb.ShapeError, match="structure"):
        pb.tree.map(pb.add, TARGET, {"z": 1})
