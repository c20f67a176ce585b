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


PERIOD = 10.0
# Each has area 1 in every period.
TRAINS = {
    "kicks": lambda t: pb.where((t - 3) % PERIOD < WIDTH, 1 / WIDTH, 0),
    "between edges": lambda t: ((t % PERIOD > 7) & (t % PERIOD < 7 + WIDTH)) / WIDTH,
    "before the end": lambda t: (pb.fmod(t, PERIOD) > PERIOD - WIDTH) / WIDTH,
    "gaussians": lambda t: gaussian(t % PERIOD, centre=6.1),
    "by floor": lambda t: gaussian(t - PERIOD * pb.floor(t / PERIOD), centre=6.1),
    "by rounding": lambda t: gaussian(t - 1 - PERIOD * pb.round((t - 1) / PERIOD), centre=0),
    "triangles": lambda t: pb.maximum(1 - abs(t % PERIOD - 4) / WIDTH, 0) / WIDTH,
    "table": lambda t: pb.interp(
        t % PERIOD, pb.asarray([0, 4, 4.1, 4.2, 10]), pb.asarray([0, 0, 10.0, 0, 0])
    ),
    "two trains": lambda t: pb.mean(gaussian(t % pb.asarray([10, 5.0]), centre=2.2) / pb.asarray([1, 2.0])),
    "a power of a wave": lambda t: (
        pb.sin(math.pi * t / PERIOD) ** 2000 / (math.comb(2000, 1000) / 4**1000 * PERIOD)
    ),
    "the crests of a wave": lambda t: (
        (pb.cos(2 * math.pi * (t - 2) / PERIOD) > math.cos(math.pi / 1000)) / WIDTH
    ),
    "a square wave": lambda t: pb.where(t % PERIOD > 7, 1 / 3, 0),
}


@pytest.mark.parametrize(
    "name", [name if name == "kicks" else pytest.param(name, marks=pytest.mark.slow) for name in TRAINS]
)
@pytest.mark.parametrize("span", [(0, 100), (100, 0), (20, 30)], ids=str)
def test_every_pulse_of_a_train_is_seen(name, span, device):
    solution = pb.integrate.solve_ivp(lambda t, y: TRAINS[name](t) + 0 * y, span, 0.0, rtol=1e-9, atol=1e-9)
    assert_close(solution.y[-1], (span[1] - span[0]) / PERIOD, 1e-4)


@pytest.mark.slow
def test_each_example_has_its_own_train_and_derivatives(device):
    def f(area, period):
        return excited(lambda t: gaussian(t % period, centre=3.0), area)

    slopes = pb.jit(pb.vmap(pb.grad(f), (None, 0)))(0.1, np.array([10.0, 25.0]))
    assert_close(slopes, np.array([10 * math.cos(1), 4 * math.cos(0.4)]), 1e-4)


@pytest.mark.slow
def test_a_table_with_computed_indices_is_read_only_within_its_bounds(device):
    table = pb.asarray([1.0, 2.0, 3.0])
    solution = pb.integrate.solve_ivp(
        lambda t, y: table[pb.floor(t % 3).astype(int)] + 0 * y, (0, 30), 0.0, rtol=1e-8, max_step=0.5
    )
    assert_close(solution.y[-1], 60.0, 1e-4)
