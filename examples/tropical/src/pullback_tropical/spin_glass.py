"""The ground state of an Ising spin glass, as the gradient of a max-plus contraction."""

import sys

import numpy as np

import pullback as pb
from pullback_tropical import contract


def ground_state(fields, bonds, couplings):
    """The least `-sum(h[i] * s[i]) - sum(J[b] * s[i] * s[j])` over spins of +1 and -1, and such spins.

    `bonds` lists the pair `(i, j)` of each coupling.
    """

    def highest(fields, couplings):
        spin = pb.asarray([1, -1], fields.dtype)
        terms = [(h * spin, (i,)) for i, h in enumerate(fields)]
        terms += [(j * pb.outer(spin, spin), bond) for j, bond in zip(couplings, bonds, strict=True)]
        return contract(*zip(*sorted(terms, key=lambda term: max(term[1]))))  # few spins are open at once

    value, spins = pb.value_and_grad(highest)(fields, couplings)
    return -value, spins


def square_lattice(side):
    """The bonds of an open square lattice whose sites are numbered row by row."""
    sites = range(side * side)
    return [(i, i + 1) for i in sites if (i + 1) % side] + [(i, i + side) for i in sites[:-side]]


def main(device="cpu", side=8):
    bonds = square_lattice(side)
    couplings = pb.asarray(np.random.default_rng(0).normal(size=len(bonds)), device=device)
    energy, spins = ground_state(pb.zeros(side * side, device=device), bonds, couplings)
    print(f"lowest energy of a {side} x {side} Gaussian spin glass: {float(energy):.6f}")
    for row in spins.reshape(side, side).tolist():
        print(" ".join("+" if spin > 0 else "-" for spin in row))


if __name__ == "__main__":
    main(*sys.argv[1:2])
