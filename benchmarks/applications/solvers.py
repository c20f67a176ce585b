"""Adaptive ODEs, iterative solvers and sparse products. Each contestant uses its own solver."""

import numpy as np
import scipy.sparse

rng = np.random.default_rng(0)  # each application has a process of its own


def lorenz(L, n, tol=1e-9):
    """n adaptive trajectories of the Lorenz system, by Dormand and Prince's method. JAX uses diffrax."""

    def field(t, y, p):
        return L.xp.stack([p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]])

    def by_diffrax(p, y0):
        import diffrax

        term, control = diffrax.ODETerm(field), diffrax.PIDController(rtol=tol, atol=tol)
        adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=32)
        options = {"stepsize_controller": control, "adjoint": adjoint, "max_steps": 512}
        return diffrax.diffeqsolve(term, diffrax.Dopri5(), 0.0, 1.0, None, y0, p, **options).ys[0]

    def by_pullback(p, y0):
        return L.pb.integrate.solve_ivp(field, (0.0, 1.0), y0, args=(p,), rtol=tol, atol=tol).y[:, -1]

    def loss(params):
        end = by_pullback if hasattr(L, "pb") else by_diffrax
        return L.xp.mean(L.vmap(lambda y0: end(params[0], y0))(params[1]) ** 2)

    return L.value_and_grad(loss), [[np.array([10, 28, 8 / 3]), [-5, -7, 20] + rng.standard_normal((n, 3))]]


def poisson(L, n, tol=1e-8):
    """-div(k grad u) = 1 on an n by n grid, by conjugate gradients, and the gradient of a misfit in log k."""

    def loss(log_k, target):
        k = L.xp.exp(log_k)
        across, down = (k[1:-1, 1:] + k[1:-1, :-1]) / 2, (k[1:, 1:-1] + k[:-1, 1:-1]) / 2

        def operator(u):
            v = L.xp.pad(u, 1)
            sideways = across[:, :-1] * (u - v[1:-1, :-2]) + across[:, 1:] * (u - v[1:-1, 2:])
            return sideways + down[:-1] * (u - v[:-2, 1:-1]) + down[1:] * (u - v[2:, 1:-1])

        source = L.xp.ones_like(target) / n**2
        if hasattr(L, "pb"):
            u, _ = L.pb.sparse.linalg.cg(operator, source, rtol=tol)
        else:
            u, _ = L.jax.scipy.sparse.linalg.cg(operator, source, tol=tol)
        return L.xp.mean((u - target) ** 2)

    x = np.linspace(0, 1, n + 2)
    log_k = 0.5 * np.sin(7 * x[:, None]) * np.cos(5 * x) + 0.1 * rng.standard_normal((n + 2, n + 2))
    return L.value_and_grad(loss), [log_k, 0.1 * np.outer(x, x)[1:-1, 1:-1]]


_RING_KERNEL = """
double sum = 0;
for (int site = 0; site < sites; ++site) {
  const int pair = 1 << site | 1 << (site + 1) % sites, up = i & pair;
  sum += couplings[site] * (up == 0 || up == pair ? v[i] / 4 : v[i ^ pair] / 2 - v[i] / 4);
}
image = sum;
"""


def _bonds(sites):
    """For each bond, the states in which its spins are opposed, and the states with those exchanged."""
    states = np.arange(1 << sites)
    for site in range(sites):
        pair = 1 << site | 1 << (site + 1) % sites
        yield ((states & pair) != 0) & ((states & pair) != pair), states ^ pair


def _ground_state(L, sites):
    """A function from the couplings and a start to the lowest energy and its vector."""
    size = 1 << sites
    if hasattr(L, "pb"):
        pb = L.pb

        def hamiltonian(couplings, v):  # the product of two spins is half their exchange, less a quarter
            v = v.reshape((2,) * sites)
            exchanged = sum(j * v.swapaxes(-1 - i, -1 - (i + 1) % sites) for i, j in enumerate(couplings))
            return (exchanged / 2 - pb.sum(couplings) / 4 * v).reshape(-1)

        return lambda j, v0: pb.sparse.linalg.eigsh(lambda v: hamiltonian(j, v), 1, which="SA", v0=v0)

    if L.on_cuda:  # the product is one kernel, written by hand
        kernel = L.xp.ElementwiseKernel(
            "raw float64 v, raw float64 couplings, int32 sites", "float64 image", _RING_KERNEL
        )

        def operator(j):
            return L.sparse_linalg.LinearOperator(
                (size, size), lambda v: kernel(v.ravel(), j, sites, size=size), dtype=float
            )
    else:  # SciPy is far faster with a stored matrix than with NumPy's indexing, so it gets one for nothing
        stored = []

        def operator(j):
            if not stored:
                terms = (
                    scipy.sparse.csr_array((opposed / 2, (np.arange(size), other)))
                    + scipy.sparse.diags_array(0.25 - opposed / 2)
                    for opposed, other in _bonds(sites)
                )
                stored.append(sum(weight * term for weight, term in zip(j, terms)))
                stored[0].eliminate_zeros()
            return stored[0]

    return lambda j, v0: L.sparse_linalg.eigsh(operator(j), 1, which="SA", v0=v0)


def heisenberg(L, sites, gradient=False):
    """The ground state of a Heisenberg ring, with no stored matrix.

    The gradient is that of the energy plus the correlation of two spins, so it needs the vector's derivative.
    """
    solve, states = _ground_state(L, sites), np.arange(1 << sites)

    def observed(couplings, v0, correlation):
        w, v = solve(couplings, v0)
        return w[0], L.xp.sum(correlation * v[:, 0] ** 2)

    args = [
        1 + 0.1 * rng.random(sites),
        rng.standard_normal(1 << sites),
        0.25 - (states ^ states >> 2) % 2 / 2,
    ]
    return L.value_and_grad(lambda *xs: sum(observed(*xs))) if gradient else observed, args


def sparse_products(L, side, rows):
    """A five-point Laplacian on a grid, and a matrix with 32 random entries a row, times vectors from either
    side; and the second times 16 columns."""
    size, count = side * side, 32 * rows
    along = np.where(np.arange(1, size) % side, -1.0, 0)
    laplacian = scipy.sparse.diags_array(
        [-1.0, along, 4, along, -1], offsets=[-side, -1, 0, 1, side], shape=(size, size)
    )
    columns = np.sort(rng.integers(rows, size=(rows, 32))).ravel()
    scattered = scipy.sparse.csr_array(
        (rng.random(count), columns, np.arange(0, count + 1, 32)), (rows, rows)
    )
    scattered.sum_duplicates()
    matrices = [scipy.sparse.csr_matrix(m) for m in (laplacian, scattered)]
    grid, other = (
        L.pb.sparse.csr_array(m, device=L.device) if hasattr(L, "pb") else L.sparse.csr_matrix(m)
        for m in matrices
    )

    def products(u, v, block):
        return grid @ u, grid.T @ u, other @ v, other.T @ v, other @ block

    return products, [rng.standard_normal(shape) for shape in (size, rows, (rows, 16))]
