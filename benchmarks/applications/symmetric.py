"""Block-sparse tensors with a U(1) symmetry, through symmray (whose SVD needs quimb)."""

import quimb.tensor  # noqa: F401  (or symmray imports it, for seconds, in whichever first call is timed)
import symmray as sr


def index(sizes):
    return sr.BlockIndex({charge - len(sizes) // 2: size for charge, size in enumerate(sizes)}, dual=False)


def differentiated(L, loss, *legs):
    """The value and gradient of loss(*tensors), for a random tensor on each tuple of legs."""
    if L.xp.__name__ == "pullback":
        L.xp.interop.register_autoray()
    tensors = [sr.U1Array.random(indices, seed=seed) for seed, indices in enumerate(legs)]

    def of_blocks(blocks):
        rebuilt = [t.copy() for t in tensors]
        for t, own in zip(rebuilt, blocks):
            t.set_params(dict(zip(t.get_params(), own)))
        return loss(*rebuilt)

    return L.value_and_grad(of_blocks), [[list(t.get_params().values()) for t in tensors]]


def corner(L, bond, environment):
    """An iPEPS corner, enlarged by one site, and a moment of its singular values."""
    s, d, x = sr.BlockIndex({0: 1, 1: 1}, dual=False), index(bond), index(environment)

    def loss(c, top, left, a):
        m = sr.tensordot(sr.tensordot(left, c, ((0,), (0,))), top, ((3,), (0,)))  # l L down u U right
        m = sr.tensordot(m, a, ((3, 0), (1, 2)))  # L down U right s d r
        m = sr.tensordot(m, a.conj(), ((4, 2, 0), (0, 1, 2)))  # down right d r D R
        values = sr.linalg.svd(m.fuse((0, 2, 4), (1, 3, 5)))[1]
        return (values**3).sum() / (values**2).sum() ** 1.5

    edge = (x.conj(), d.conj(), d, x)
    return differentiated(L, loss, (x, x), edge, edge, (s, d, d, d.conj(), d.conj()))


def chain(L, bond, sites):
    """The logarithm of an MPS's norm, with every bond split by charge."""
    s, x = sr.BlockIndex({-1: 1, 0: 1, 1: 1}, dual=False), index(bond)

    def loss(left, *tensors):
        total = 0
        for a in tensors:
            left = sr.tensordot(sr.tensordot(left, a, ((0,), (0,))), a.conj(), ((0, 1), (0, 1)))
            size = left.norm()
            left, total = left / size, total + L.xp.log(size)
        return total

    return differentiated(L, loss, (x.conj(), x), *[(x, s, x.conj())] * sites)
