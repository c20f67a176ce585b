"""The ground state of the transverse-field Ising chain as a matrix product state, by gradient descent."""

import functools

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from options import check, run

import pullback as pb

ONE, X, Z, FIELD = np.eye(2), np.array([[0.0, 1], [1, 0]]), np.diag([1.0, -1]), 1.0
MPO = np.array([[ONE, -Z, -FIELD * X], [0 * ONE, 0 * ONE, Z], [0 * ONE, 0 * ONE, ONE]])


def energy(sites):
    """<H> / <1>. The first of the operator's three channels has met no term yet, so it holds the norm."""
    bond, mpo = sites.shape[1], pb.asarray(MPO)

    def absorb(left, site):
        left = pb.einsum("awb,asc,wvst,btd->cvd", left, site.conj(), mpo, site)
        return left / pb.linalg.norm(left), None

    right, _ = pb.scan(absorb, pb.zeros((bond, 3, bond), sites.dtype).at[0, 0, 0].set(1), sites)
    return pb.real(right[0, 2, 0] / right[0, 0, 0])


def exact(n):
    def term(at, *operators):
        factors = [
            scipy.sparse.identity(2**at),
            *operators,
            scipy.sparse.identity(2 ** (n - at - len(operators))),
        ]
        return functools.reduce(scipy.sparse.kron, factors)

    hamiltonian = -sum(term(i, Z, Z) for i in range(n - 1)) - FIELD * sum(term(i, X) for i in range(n))
    return scipy.sparse.linalg.eigsh(hamiltonian, k=1, which="SA")[0][0]


def main(options):
    n, bond = (6, 4) if options.small else (16, 8)
    noise = np.random.default_rng(0).standard_normal((2, n, bond, 2, bond))
    sites = pb.asarray(np.eye(bond)[:, None, :] + 0.1 * (noise[0] + 1j * noise[1]))
    fit = pb.optimize.minimize(energy, sites, jit=True, progress=True, tol=1e-13, options={"maxiter": 2000})
    check("ground-state energy", fit.fun, exact(n), 1e-4)


if __name__ == "__main__":
    run(main)
