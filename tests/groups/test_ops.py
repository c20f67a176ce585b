"""The two ops of grouping, in each of their dtypes."""

import numpy as np
import pytest

import pullback as pb
from pullback.core.dtypes import ALL
from pullback.testing import Case, assert_close, normal


def products(x):
    return [x[:n] @ x[: n + 1].T for n in range(2, 6)]


def shuffled(x, xp=pb):
    return [xp.concatenate([x[i:, ::step] for i in range(6) for _ in range(2)]) for step in (2, -1)]


CASES = [
    Case(pb.jit(products), normal(6, 4), reference=products, dtypes=ALL, order=0, name="grouped"),
    Case(pb.jit(shuffled), normal(6, 4), reference=lambda x: shuffled(x, np), order=0, name="copies"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "dtype"), [(case, dtype) for case in CASES for dtype in case.dtypes], ids=lambda x: x.name
)
def test_case(case, dtype, run):
    x = case.samples[0](np.random.default_rng(0), dtype)
    got, steps = run(case, x)
    for y, wanted in zip(got, case.reference(x), strict=True):
        assert_close(y, wanted)
    assert case.name[:3] in steps
