"""`solve_ivp` does not step over a pulse, even from rest."""

import math

import numpy as np
import pytest
import scipy.integrate

import pullback as pb
from pullback.testing import assert_close

SPAN, CENTRE, WIDTH = (0.0, 100.0), 61.3, 0.01


def gaussian(t, centre=CENTRE, width=WIDTH):
    return pb.exp(-((t - centre) ** 2) / (2 * width**2)) / (width * math.sqrt(2 * math.pi))


# Each has area 1.
PULSES = {
    "gaussian": gaussian,
    "box": lambda t: pb.where(abs(t - CENTRE) < WIDTH, 0.5 / WIDTH, 0),
    "wide box": lambda t: pb.where(abs(t - 50) < 10, 0.05, 0),
    "edges": lambda t: ((t > CENTRE) & (t <= CENTRE + WIDTH)) / WIDTH,
    "smooth edges": lambda t: (pb.tanh((t - 40) / 0.002) - pb.tanh((t - 40.02) / 0.002)) / 0.04,
    "sech": lambda t: 1 / pb.cosh(t / WIDTH - CENTRE / WIDTH) / (math.pi * WIDTH),
    "triangle": lambda t: pb.maximum(1 - abs(t - CENTRE) / WIDTH, 0) / WIDTH,
    "clipped": lambda t: pb.sin(math.pi * pb.clip((t - 40) / 0.1, 0, 1)) ** 2 * 20,
    "table": lambda t: pb.interp(t, pb.asarray([0, 40, 40.1, 40.2, 100]), pb.asarray([0, 0, 10.0, 0, 0])),
    "train": lambda t: pb.mean(gaussian(t, pb.asarray([7.0, 33.3, 90.0]))),
    "very narrow": lambda t: gaussian(t, width=1e-6),
    "zero at its centre": lambda t: gaussian(t) * ((t - CENTRE) / WIDTH) ** 2,
    "on a slope": lambda t: gaussian(t) + 1e-3 * (t - 50),
    "in jit": pb.jit(gaussian),
    "in a branch": lambda t: pb.cond(abs(t - CENTRE) < WIDTH, lambda: 0.5 / WIDTH, lambda: 0.0),
}


def excited(pulse, area=1.0, span=SPAN, **options):
    """The amplitude of a qubit's upper level, which is `sin(area)`."""

    def field(t, y):
        return -1j * area * pulse(t) * y[::-1]

    solution = pb.integrate.solve_ivp(field, span, [1.0, 0.0], rtol=1e-7, atol=1e-9, **options)
    return -solution.y[1, -1].imag


@pytest.mark.parametrize(
    "name", [name if name == "gaussian" else pytest.param(name, marks=pytest.mark.slow) for name in PULSES]
)
def test_a_narrow_pulse_is_seen(name, device):
    assert_close(excited(PULSES[name]), math.sin(1), 1e-4)


@pytest.mark.slow
def test_a_pulse_is_seen_backwards_at_time_zero_and_by_radau(device):
    assert_close(excited(gaussian, span=SPAN[::-1]), -math.sin(1), 1e-5)
    assert_close(excited(lambda t: pb.exp(-t * t) / math.pi**0.5, span=(-300, 500)), math.sin(1), 1e-5)
    assert_close(excited(gaussian, method="Radau", t_eval=np.linspace(*SPAN, 4)), math.sin(1), 1e-5)


@pytest.mark.slow
def test_each_example_has_its_own_pulse_and_derivatives(device):
    def f(area, centre):
        return excited(lambda t: pb.where(abs(t - centre) < WIDTH, 0.5 / WIDTH, 0), area)

    areas = np.array([0.0, 1.0])
    slopes = pb.jit(pb.vmap(pb.grad(f, (0, 1))))(areas, np.array([20.0, 70.0]))
    assert_close(slopes[0], np.cos(areas), 1e-4)
    assert pb.all(abs(slopes[1]) < 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "drive",
    [
        lambda xp, t: xp.exp(-t) * xp.cos(3 * (t - 2)),
        lambda xp, t: xp.sqrt(1 + (t - 1) ** 2),
        lambda xp, t: xp.tanh(t - 4) + abs(t - 5),
        lambda xp, t: xp.where(t < 3, 1.0, -1.0),
    ],
)
def test_other_drives_keep_the_steps_of_scipy(drive, device):
    ours = pb.integrate.solve_ivp(lambda t, y: drive(pb, t) - y, (0, 10), [1.0])
    theirs = scipy.integrate.solve_ivp(lambda t, y: drive(np, t) - y, (0, 10), [1.0])
    assert ours.nfev == theirs.nfev
    assert_close(ours.y[:, -1], theirs.y[:, -1], 1e-10)
