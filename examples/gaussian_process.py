"""Fit a Gaussian process by its marginal likelihood, with error bars on the curve and on the fit itself."""

import numpy as np
import scipy.stats
from options import check, run

import pullback as pb


def kernel(theta, a, b):
    return pb.exp(2 * theta[0] - 0.5 * ((a[:, None] - b) / pb.exp(theta[1])) ** 2)


def factor(theta, x):
    return pb.linalg.cholesky(kernel(theta, x, x) + pb.exp(2 * theta[2]) * pb.eye(len(x)))


def surprise(theta, x, y):
    """Minus the log likelihood. `theta` has the logarithms of amplitude, length and noise."""
    lower = factor(theta, x)
    white = pb.linalg.solve_triangular(lower, y, lower=True)
    return 0.5 * white @ white + pb.sum(pb.log(pb.diagonal(lower))) + 0.5 * len(x) * np.log(2 * np.pi)


def predict(theta, x, y, grid):
    lower = factor(theta, x)
    reach = pb.linalg.solve_triangular(lower, kernel(theta, x, grid), lower=True)
    mean = reach.T @ pb.linalg.solve_triangular(lower, y, lower=True)
    return mean, pb.sqrt(pb.exp(2 * theta[0]) - pb.sum(reach**2, axis=0))


def main(options):
    rng, n, noise = np.random.default_rng(0), 60 if options.small else 300, 0.15
    x, grid = rng.uniform(-4, 4, n), np.linspace(-5, 5, 200)
    y = np.sinc(x) + 0.2 * x + noise * rng.standard_normal(n)
    data = pb.asarray(x), pb.asarray(y)

    fit = pb.optimize.minimize(surprise, pb.zeros(3), data, jit=True, progress=True)
    errors = pb.sqrt(pb.diagonal(pb.linalg.inv(pb.hessian(surprise)(fit.x, *data))))
    amplitude, length, found = pb.exp(fit.x).tolist()
    covariance = amplitude**2 * np.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + found**2 * np.eye(n)
    check("log likelihood", -fit.fun, scipy.stats.multivariate_normal(cov=covariance).logpdf(y), 1e-6)
    check("noise, within three standard errors", found, noise, 3 * found * float(errors[2]))

    if options.plot:
        import matplotlib.pyplot as plt

        mean, spread = (np.asarray(v.to_device("cpu")) for v in predict(fit.x, *data, pb.asarray(grid)))
        plt.plot(x, y, ".", color="gray", label="data")
        plt.plot(grid, np.sinc(grid) + 0.2 * grid, "k--", label="truth")
        plt.plot(grid, mean, label="posterior mean")
        plt.fill_between(
            grid, mean - 2 * spread, mean + 2 * spread, alpha=0.3, label="two standard deviations"
        )
        plt.legend()
        plt.savefig(options.plot)


if __name__ == "__main__":
    run(main)
