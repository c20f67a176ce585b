"""The energy and specific heat of the 2D Ising model, as derivatives of its free energy.

The corner transfer matrix renormalization group (CTMRG) contracts the infinite lattice. Its corner has a
spectrum full of ties and zeros, and both derivatives go straight through `eigh_truncated`.

    python examples/ising.py [--device cuda] [--small] [--plot ising.png]
"""

import warnings

import numpy as np
from options import check, run
from scipy.special import ellipe, ellipk

import pullback as pb

CRITICAL_TEMPERATURE = 2 / np.log(1 + np.sqrt(2))


def log_partition(beta, bond, steps):
    """ln Z per site, from an environment of dimension `bond` that has grown `steps` times."""
    # Each spin takes the square root of the Boltzmann matrix of each of its four bonds.
    root = pb.linalg.sqrtm(pb.exp(beta * pb.asarray([[1.0, -1], [-1, 1]])))
    site = pb.einsum("su,sl,sd,sr->uldr", root, root, root, root)

    def enlarged(corner, edge):
        return pb.einsum("ab,aui,blj,uldr->irjd", corner, edge, edge, site).reshape(2 * bond, 2 * bond)

    def grow(environment, _):
        corner, edge = enlarged(*environment), environment[1]
        basis = pb.linalg.eigh_truncated(corner, bond, rtol=1e-6, multiplet_rtol=1e-4).eigenvectors
        corner, basis = basis.T @ corner @ basis, basis.reshape(bond, 2, bond)
        edge = pb.einsum("aub,uldr,ali,brj->idj", edge, site, basis, basis)
        return (corner / pb.linalg.norm(corner), edge / pb.linalg.norm(edge)), None

    first = pb.eye(bond)[0]  # the boundary's spins all point up
    start = pb.outer(first, first), pb.einsum("a,u,b->aub", first, root[0], first)
    (corner, edge), _ = pb.scan(grow, start, length=steps)

    # Take the lattice with a site, row and column added, and divide the row and the column out again.
    half = pb.einsum("ab,buc,cd->aud", corner, edge, corner)
    with_site = pb.einsum("aub,alc,uldr,bre,cde->", half, edge, site, edge, half)
    return pb.log(with_site * pb.sum((corner @ corner) ** 2) / pb.sum(half * half) ** 2)


def onsager(beta):
    """The exact energy and specific heat per site."""
    t = np.tanh(2 * beta)
    m, q = (2 * t / np.cosh(2 * beta)) ** 2, 2 * t * t - 1
    energy = -(1 + 2 / np.pi * q * ellipk(m)) / t
    heat = 2 * (ellipk(m) - ellipe(m)) - (1 - q) * (np.pi / 2 + q * ellipk(m))
    return energy, 2 / np.pi * (beta / t) ** 2 * heat


def plot(path, temperatures, results):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    fine = np.linspace(min(temperatures), max(temperatures), 1000)
    for ax, label, exact, ours in zip(axes, ("energy", "specific heat"), onsager(1 / fine), zip(*results)):
        ax.axvline(CRITICAL_TEMPERATURE, color="0.8", linestyle=":")
        ax.plot(fine, exact, color="0.3", label="Onsager")
        ax.plot(temperatures, ours, "o", label="derivative of CTMRG")
        ax.set(xlabel="temperature", ylabel=f"{label} per site")
    axes[0].legend()
    figure.savefig(path, dpi=150)


def main(options):
    bond, steps = (10, 60) if options.small else (20, 300)
    temperatures = [1.8, 3.0] if options.small else [1.5, 1.8, 2.0, 2.1, 2.2, 2.35, 2.45, 2.6, 2.8, 3.1, 3.5]

    # A second derivative is exact only along directions that keep the ties. Changing the temperature is one.
    warnings.simplefilter("ignore", pb.DegenerateSpectrumWarning)

    @pb.jit
    def observables(beta):
        energy, slope = pb.value_and_grad(pb.grad(lambda b: -log_partition(b, bond, steps)))(beta)
        return energy, -beta * beta * slope

    print(f"CTMRG with bond dimension {bond}, {steps} steps. Errors are against Onsager.")
    print(f"{'T':>5} {'energy':>13} {'error':>8} {'specific heat':>14} {'error':>8}", flush=True)
    results, worst = [], np.zeros(2)
    for temperature in temperatures:
        energy, heat = map(float, observables(pb.asarray(1 / temperature)))
        errors = abs(np.subtract((energy, heat), onsager(1 / temperature)))
        print(f"{temperature:5.2f} {energy:13.9f} {errors[0]:8.0e} {heat:14.9f} {errors[1]:8.0e}", flush=True)
        results.append((energy, heat))
        worst = np.maximum(worst, errors)
    if options.plot:
        plot(options.plot, temperatures, results)
    check("largest error of the energy", worst[0], 0, 1e-6)
    check("largest error of the specific heat", worst[1], 0, 1e-4)


if __name__ == "__main__":
    run(main)
