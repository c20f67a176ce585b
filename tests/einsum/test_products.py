import numpy as np
import pytest

import pullback as pb
from pullback.extend import ALL, NUMBER, contract
from pullback.testing import Case, normal

FEW = ["float64", "complex64"]


def product(name, left, right, dtypes=FEW, **params):
    def reference(a, b):
        return getattr(np, name)(a, b, **params)

    return Case(
        getattr(pb, name), normal(*left), normal(*right), reference=reference, dtypes=dtypes, **params
    )


def conjugated(conj):
    def reference(a, b):
        return np.einsum("bik,jkb->jbi", *(x.conj() if flag else x for x, flag in zip((a, b), conj)))

    samples, labels = (normal(2, 3, 4), normal(5, 4, 2)), ("bik", "jkb", "jbi")
    dtypes = ["complex128"] if any(conj) else NUMBER
    return Case(contract, *samples, reference=reference, dtypes=dtypes, labels=labels, conj=conj)


CASES = [
    *(conjugated((a, b)) for a in (False, True) for b in (False, True)),
    product("matmul", (3, 4), (4, 5), ALL),
    product("matmul", (4,), (4,)),
    product("matmul", (4,), (2, 4, 3)),
    product("matmul", (2, 3, 4), (4,)),
    product("matmul", (2, 1, 3, 4), (3, 4, 2)),
    product("matmul", (3, 0), (0, 2)),
    product("matmul", (0, 3, 2), (1, 2, 2)),
    product("vecdot", (2, 1, 4), (3, 4)),
    product("vecdot", (4, 3), (4, 1), axis=0),
    product("tensordot", (2, 3, 4), (3, 4, 2)),
    product("tensordot", (2, 3), (4,), axes=0),
    product("tensordot", (2, 3, 4), (4, 5, 2), axes=([0, -1], [2, 0])),
    product("tensordot", (2, 3), (2, 4), axes=(0, 0)),
    product("dot", (2, 3, 4), (2, 4, 3)),
    product("dot", (), (3,)),
    product("inner", (2, 4), (3, 4)),
    product("vdot", (2, 3), (3, 2)),
    product("outer", (2, 2), (3,)),
    product("kron", (2, 3), (2, 1, 2)),
]


def test_products(case, dtype, device):
    case.check(dtype, device)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pb.matmul(x, x), r"matmul: got shapes \(2, 3\) and \(2, 3\)"),
        (lambda x: pb.matmul(x, 2.0), "each needs an axis"),
        (lambda x: pb.dot(x, x), r"dot: .* sizes \(3,\), .* \(2,\)"),
        (lambda x: pb.vdot(x, x[0]), "as many elements"),
        (lambda x: pb.vecdot(x, x[:, :1]), "sizes 3 and 1"),
        (lambda x: pb.tensordot(x, x, axes=3), "out of range"),
        (lambda x: pb.tensordot(x, x, axes=-1), "a count"),
        (lambda x: pb.tensordot(x, x, axes=([0, 1], [0])), "must be equal"),
        (lambda x: pb.tensordot(x, x, axes=([0, 0], [0, 1])), "twice"),
    ],
)
def test_bad_shapes(call, message):
    with pytest.raises(pb.ShapeError, match=message):
        call(pb.ones((2, 3)))
