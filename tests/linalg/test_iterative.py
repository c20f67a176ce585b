"""Truncations by iteration give what the full decomposition gives, derivatives included."""

from functools import partial

import numpy as np
import pytest

import pullback as pb
from pullback import linalg as la
from pullback.linalg.leading import Iteration, leading
from pullback.testing import assert_close, check_grads, to_numpy

N, RANK = 72, 6
STEPS = np.arange(N)
SPECTRA = {
    "decaying": 0.8**STEPS,
    "steep": 0.02**STEPS,
    "low rank": 0.5**STEPS * (STEPS < RANK),
    "multiplets": 0.5 ** (STEPS // 3),
    "gap, then flat": np.where(STEPS < RANK, 2 + STEPS[::-1] / N, 0.1),
    "nearly flat": 1 - STEPS / 1e3,
    "huge": 1e150 * 0.8**STEPS,
    "tiny": 1e-150 * 0.8**STEPS,
}


def with_values(draw, values, hermitian):
    right = draw.isometry(N, N)
    left = right * (-1) ** (STEPS // 3) if hermitian else draw.isometry(N + 9, N)
    return left * values @ right.conj().T


def product(a, hermitian, method, **options):
    if hermitian:
        w, v, discarded, rank = la.eigh_truncated(a, RANK, method=method, **options)
        return v * w[..., None, :] @ v.mH, abs(w), discarded, rank
    u, s, vh, discarded, rank = la.svd_truncated(a, RANK, method=method, **options)
    return u * s[..., None, :] @ vh, s, discarded, rank


def iterated(a, kind, method="iterative", rank=RANK):
    iteration = Iteration.choose("test", method, kind, min(a.shape[-2:]), rank)
    return iteration is not None and not to_numpy(leading("test", a, kind, iteration).complete).any()


each_kind = pytest.mark.parametrize("hermitian", [True, False], ids=["eigh", "svd"])


@each_kind
def test_values_and_gradients_agree_with_the_full_method(hermitian, draw, device):
    weights = pb.asarray(draw(N, N))

    def loss(a, unit, method):
        """It is blind to turns within a multiplet."""
        if hermitian:
            values, v, discarded, _ = la.eigh_truncated(a, RANK, method=method)
            pairing = v @ v.mH
        else:
            u, values, vh, discarded, _ = la.svd_truncated(a, RANK, method=method)
            pairing = u[:N] @ vh
        return pb.sum(weights * pairing).real + pb.sum((values / unit) ** 4) + discarded / unit**2, abs(
            values
        )

    both = pb.jit(lambda *xs: [pb.value_and_grad(loss, has_aux=True)(*xs, m) for m in ("iterative", "full")])
    for name, values in SPECTRA.items():
        a = pb.asarray(with_values(draw, values, hermitian))
        assert iterated(a, "magnitude" if hermitian else "singular") == (name != "nearly flat"), name
        ((got, got_values), got_slope), ((want, want_values), want_slope) = both(a, values[0])
        conditioning = values[0] / (values[RANK - 1] - values[RANK])
        assert_close(got_values, want_values)
        assert_close((got, got_slope), (want, want_slope), 1e-13 * conditioning)


@each_kind
@pytest.mark.slow
def test_second_derivatives_in_both_modes(hermitian, draw, device):
    a, weights = with_values(draw, 0.6**STEPS, hermitian), pb.asarray(draw(N))
    check_grads(lambda a: product(a, hermitian, "iterative")[0] @ weights, [pb.asarray(a)])


@each_kind
def test_cuts_batches_and_repeats(hermitian, draw, device):
    a = pb.asarray(
        np.stack([with_values(draw, values, hermitian) for values in (0.8**STEPS, 0.5 ** (STEPS // 4))])
    )
    for options, ranks in (({"multiplet_rtol": 1e-6}, [6, 4]), ({"discarded_rtol": 0.2}, [4, 6])):
        got = pb.vmap(lambda a, options=options: product(a, hermitian, "iterative", **options))(a)
        assert got[-1].tolist() == ranks
        assert_close(got[2], product(a, hermitian, "full", **options)[2], 1e-13)
    first, again = (to_numpy(product(a[0], hermitian, "iterative")[0]) for _ in range(2))
    assert (first == again).all()


@each_kind
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_plain_matrices(hermitian, dtype, device):
    blocks = np.kron(np.diag([4.0, 3, 2, 1]), np.ones((N // 4, N // 4)))
    for a in (np.zeros((N, N)), np.ones((N, N)), np.eye(N), blocks, np.diag(0.7 ** STEPS[::-1])):
        a = pb.asarray(a, dtype)
        f = la.eigh_truncated if hermitian else la.svd_truncated
        got, want = (f(a, RANK, method=method) for method in ("iterative", "full"))
        values, vectors = (0, 1) if hermitian else (1, 0)
        assert_close(got[values], want[values])
        assert_close(got[vectors].T @ got[vectors], np.eye(RANK))
        assert_close(a @ got[vectors], got[vectors] * got[values])
    with pytest.raises(pb.LinAlgError, match="truncated: the matrix is not finite"):
        to_numpy(f(a * np.nan, RANK, method="iterative")[0])


@pytest.mark.slow
def test_low_rank_and_projectors(draw, device):
    v = draw.isometry(N, N)
    a, weights = pb.asarray(v * 0.7**STEPS @ v.conj().T), pb.asarray(draw(N, N))
    assert iterated(a, "signed")
    assert not iterated(-a, "signed")  # whose largest values have the smallest magnitudes
    for f in (
        lambda a, method: la.low_rank(a, RANK, method=method),
        lambda a, method: la.spectral_projector(a, subset_by_index=(N - RANK, N - 2), method=method),
        lambda a, method: la.spectral_projector(-a, subset_by_index=(0, RANK - 1), method=method),
    ):
        run = pb.value_and_grad(lambda a, method, f=f: pb.sum(weights * f(a, method)).real)
        assert_close(run(a, "iterative"), run(a, "full"), 1e-11)


@each_kind
def test_a_cut_through_a_tie_warns(hermitian, draw, device):
    a = pb.asarray(with_values(draw, 0.3 ** ((STEPS + 1) // 2), False))
    a = a.mH @ a if hermitian else a
    with pytest.warns(pb.DegenerateSpectrumWarning, match="multiplet"):
        to_numpy(pb.grad(lambda a: pb.sum(product(a, hermitian, "iterative")[0]).real)(a))


def test_the_default_iterates_only_where_it_can_pay(device):
    decaying, flat = (pb.asarray(np.diag(base ** np.arange(400.0))) for base in (0.8, 0.9999))
    for kind in ("magnitude", "singular"):
        assert iterated(decaying, kind, "auto", 10)
        assert not iterated(flat, kind, "auto", 10)
        assert not iterated(decaying, kind, "auto", 200)
    with pytest.raises(pb.ArgumentError, match="svd_truncated: method"):
        la.svd_truncated(flat, 3, method="lanczos")


def test_truncation_by_discarded_weight(device):
    a = pb.asarray(np.diag([4.0, 2, 2, 1]))  # the squares sum to 25
    for unit in (1, 1e-200):
        ranks = [
            int(la.svd_truncated(a * unit, discarded_rtol=x).rank) for x in (0, 0.039, 0.041, 0.21, 0.99)
        ]
        assert ranks == [4, 4, 3, 2, 1]
    assert float(la.eigh_truncated(a, discarded_rtol=0.21, multiplet_rtol=0).discarded) == 9


@each_kind
@pytest.mark.parametrize("staged", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "jit"])
def test_results_keep_their_bits_however_often_they_are_computed(hermitian, staged, device):
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((41, 41)))[0]
    a = pb.asarray(basis * 0.8 ** np.arange(41) @ basis.T)
    truncated = la.eigh_truncated if hermitian else la.svd_truncated
    f = partial(truncated, rank=5, method="iterative")
    f = pb.jit(f) if staged else f
    first, *later = ([to_numpy(x).tobytes() for x in f(a)] for _ in range(50))
    assert later == [first] * len(later)


def test_a_derivative_that_needs_no_refinement(device):
    """Along this direction, the first guess of the solve on the complement is exact."""
    a, direction = np.diag(0.8 ** np.arange(60)), np.zeros((60, 60))
    direction[0, 3] = direction[3, 0] = 1

    def slope(method):
        return pb.jvp(lambda a: pb.linalg.low_rank(a, 2, method=method), (a,), (direction,))[1]

    assert_close(slope("iterative"), slope("full"), 1e-10)


def gradients(a, hermitian, weights, **options):
    def loss(a, method):
        kept, _, discarded, _ = product(a, hermitian, method, **options)
        return pb.sum(weights * kept).real + discarded

    return [pb.value_and_grad(loss)(pb.asarray(a), method) for method in ("iterative", "full")]


@each_kind
def test_broadening_is_that_of_the_full_method(hermitian, draw, device):
    a = with_values(draw, 0.5**STEPS, hermitian)
    assert_close(*gradients(a, hermitian, pb.asarray(draw(*a.shape)), broadening=1e-2), 1e-11)


@each_kind
def test_a_cut_through_a_tie_that_outlasts_the_block_warns(hermitian, draw, device):
    v = draw.isometry(N, 3)
    with pytest.warns(pb.DegenerateSpectrumWarning):
        (_, slope), _ = gradients(np.eye(N) + v @ v.conj().T, hermitian, pb.asarray(draw(N, N)))
        assert np.isfinite(to_numpy(slope)).all()


def test_values_of_both_signs_at_the_edge_of_the_block(device):
    """The block's last vector mixes them, and would make the solve on the complement diverge."""
    rng = np.random.default_rng(0)
    v = np.linalg.qr(rng.standard_normal((N, N)))[0]
    a = v * 0.97 ** np.minimum(STEPS, 13) * 0.5 ** (STEPS > 40) * (-1) ** STEPS @ v.T
    assert iterated(pb.asarray(a), "magnitude")
    assert_close(*gradients(a, True, pb.asarray(rng.standard_normal((N, N)))), 1e-10)
