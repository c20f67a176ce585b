"""Recover a complex image from the magnitudes of its masked Fourier transforms."""

import numpy as np
from options import check, run

import pullback as pb


def misfit(image, masks, magnitudes):
    return pb.sum((pb.abs(pb.fft.fft2(image * masks, norm="ortho")) - magnitudes) ** 2)


def main(options):
    rng, n = np.random.default_rng(0), 16 if options.small else 128
    u, v = np.meshgrid(*[np.linspace(-1, 1, n)] * 2)
    truth = (1 + 0.5 * np.cos(12 * np.hypot(u, v))) * np.exp(2j * np.sin(3 * u) * v)
    masks = np.exp(2j * np.pi * rng.random((8, n, n)))
    data = pb.asarray(masks), pb.asarray(np.abs(np.fft.fft2(truth * masks, norm="ortho")))

    fit = pb.optimize.minimize(
        misfit, pb.ones((n, n), pb.complex128), data, jit=True, progress=True, tol=1e-14
    )
    image = np.asarray(fit.x.to_device("cpu"))
    image = image * np.exp(1j * np.angle(np.vdot(image, truth)))  # magnitudes leave one overall phase open
    check("relative error of the image", np.linalg.norm(image - truth) / np.linalg.norm(truth), 0, 1e-5)

    if options.plot:
        import matplotlib.pyplot as plt

        panels = {"one measurement": np.abs(np.fft.fft2(truth * masks[0]))}
        panels |= {"recovered amplitude": np.abs(image), "recovered phase": np.angle(image)}
        for axes, (title, values) in zip(plt.subplots(1, 3, figsize=(9, 3.3))[1], panels.items()):
            axes.imshow(values)
            axes.set(title=title, xticks=[], yticks=[])
        plt.savefig(options.plot)


if __name__ == "__main__":
    run(main)
