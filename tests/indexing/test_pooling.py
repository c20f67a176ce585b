"""The extremes and sums of windows, with ties, NaN and overhangs."""

import numpy as np
import pytest

import pullback as pb

# The shape, and the arguments of `reduce_window`.
WINDOWS = {
    "2x2": ((2, 3, 8, 6), {"window_shape": (2, 2), "axis": (2, 3), "step": 2}),
    "overlapping": ((2, 9, 8), {"window_shape": (3, 3), "axis": (1, 2), "step": 2, "padding": 1}),
    "channels last": (
        (2, 7, 6, 2, 2),
        {"window_shape": (2, 3), "axis": (2, 1), "step": (1, 3), "padding": (0, 2)},
    ),
    "gaps and empty windows": ((11, 3), {"window_shape": 2, "axis": 0, "step": 3, "padding": 4}),
    "33 taps": ((2, 40), {"window_shape": 33, "axis": 1, "padding": 2}),
}


def reference(x, reducer, window_shape, axis, step=1, padding=0):
    """The results, and the matrix of their derivative."""
    margins = np.zeros((x.ndim, 2), int)
    margins[np.atleast_1d(axis)] = padding
    places = np.pad(np.arange(x.size).reshape(x.shape), margins, constant_values=-1)
    places = np.lib.stride_tricks.sliding_window_view(places, window_shape, axis)
    for a, k in zip(*np.broadcast_arrays(np.atleast_1d(axis), step)):
        places = places[(slice(None),) * a + (slice(None, None, k),)]
    y, slope = np.zeros(places.shape[: x.ndim]), np.zeros((*places.shape[: x.ndim], x.size))
    for window in np.ndindex(y.shape):
        inside = places[window][places[window] >= 0]
        if reducer in ("sum", "mean"):
            slope[window][inside] = 1 / max(len(inside), 1) if reducer == "mean" else 1
            y[window] = np.nan if reducer == "mean" and not inside.size else slope[window] @ x.ravel()
            continue
        y[window] = getattr(np, reducer)(x.ravel()[inside], initial=-np.inf if reducer == "max" else np.inf)
        winners = inside[(x.ravel()[inside] == y[window]) | np.isnan(y[window])]
        slope[window][winners] = 1 / max(len(winners), 1)
    return y, slope


@pytest.mark.parametrize(
    ("reducer", "name"),
    [
        *((reducer, name) for reducer in ("max", "min", "sum") for name in WINDOWS),
        *(("mean", name) for name in ("2x2", "overlapping")),
    ],
)
def test_ties_share_and_overhangs_take_no_part(name, reducer, device):
    (shape, options), rng = WINDOWS[name], np.random.default_rng(0)
    x = rng.choice([0, 1, 2, np.inf, -np.inf, np.nan], shape, p=[0.2, 0.2, 0.2, 0.195, 0.195, 0.01])
    x = rng.normal(size=shape) if reducer in ("sum", "mean") else x
    want, slope = reference(x, reducer, **options)
    tangent, cotangent = rng.normal(size=shape), rng.normal(size=want.shape)

    def all_modes(x, tangent, cotangent):
        y, push = pb.linearize(lambda x: pb.reduce_window(x, reducer, **options), x)
        return y, push(tangent), pb.vjp(push, tangent)[1](cotangent)[0]

    given = [pb.asarray(a, device=device) for a in (x, tangent, cotangent)]
    wanted = want, slope @ tangent.ravel(), np.tensordot(cotangent, slope, want.ndim).reshape(shape)
    for f, calls in [(all_modes, 1)] if device == "cpu" else [(all_modes, 10), (pb.jit(all_modes), 5)]:
        for got, right in zip([f(*given) for _ in range(calls)][-1], wanted):
            np.testing.assert_allclose(got.to_device("cpu"), right, atol=1e-14)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64"])
def test_integers(dtype, device):
    x = np.array([1, 0, 0, 0, 5, 3]).astype(dtype)
    for reducer, want in ("max", [1, 0, 5, 3]), ("min", [1, 0, 0, 3]):
        got = pb.reduce_window(pb.asarray(x, device=device), reducer, 2, step=2, padding=1)
        assert got.dtype == dtype and got.tolist() == np.array(want, dtype).tolist()
