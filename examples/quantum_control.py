"""Shape the pulses that make two coupled qubits perform a CNOT gate, by differentiating through expm."""

import numpy as np
import scipy.linalg
from options import check, run

import pullback as pb

ONE, X, Y, Z = np.eye(2), np.array([[0, 1], [1, 0]]), np.array([[0, -1j], [1j, 0]]), np.diag([1, -1])
DRIFT = np.kron(Z, Z)
CONTROLS = np.array([np.kron(X, ONE), np.kron(Y, ONE), np.kron(ONE, X), np.kron(ONE, Y)])
CNOT, DURATION = np.eye(4)[[0, 1, 3, 2]], 2.0


def infidelity(pulses):
    hamiltonians = pb.asarray(DRIFT) + pb.einsum("tc,cij->tij", pulses, pb.asarray(CONTROLS))
    steps = pb.linalg.expm(-1j * DURATION / len(pulses) * hamiltonians)
    gate, _ = pb.scan(lambda gate, step: (step @ gate, None), pb.eye(4, dtype=pb.complex128), steps)
    return 1 - pb.abs(pb.sum(pb.asarray(CNOT) * gate) / 4) ** 2


def main(options):
    slices = 12 if options.small else 60
    start = pb.asarray(0.3 * np.random.default_rng(0).standard_normal((slices, 4)))
    fit = pb.optimize.minimize(infidelity, start, jit=True, progress=True, tol=1e-13)

    pulses, gate = np.asarray(fit.x.to_device("cpu")), np.eye(4)
    for pulse in pulses:
        gate = scipy.linalg.expm(-1j * DURATION / slices * (DRIFT + np.tensordot(pulse, CONTROLS, 1))) @ gate
    check("fidelity, simulated with SciPy", abs(np.trace(CNOT.T @ gate) / 4) ** 2, 1, 1e-8)

    if options.plot:
        import matplotlib.pyplot as plt

        for pulse, label in zip(pulses.T, ["X1", "Y1", "X2", "Y2"]):
            plt.stairs(pulse, np.linspace(0, DURATION, slices + 1), baseline=None, label=label)
        plt.gca().set(xlabel="time", ylabel="amplitude")
        plt.legend()
        plt.savefig(options.plot)


if __name__ == "__main__":
    run(main)
