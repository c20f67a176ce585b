"""`x[index]` and `x.at[index]`, against NumPy."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import pullback as pb
from pullback.core.dtypes import ALL
from pullback.ops import assemble, gather
from pullback.testing import Case, assert_close, check_grads, fixed, normal, to_numpy

UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}
FEW = ["float64", "complex64"]


def updated(method, x, index, values):
    out = x.copy()
    if method == "set":
        out[index] = values
    else:
        # `ufunc.at` is unreliable with slices and None among index arrays, so give it flat positions.
        positions = np.asarray(np.arange(x.size).reshape(x.shape)[index])
        UFUNCS[method].at(
            out.reshape(-1), positions.ravel(), np.broadcast_to(values, positions.shape).ravel()
        )
    return out


def read(name, index, *samples, **more):
    def take(x, *arrays):
        return x[index(*arrays)]

    return Case(take, *samples, reference=take, name=name, **more)


def write(method, name, index, *samples, **more):
    return Case(
        lambda x, values, *arrays: getattr(x.at[index(*arrays)], method)(values),
        *samples,
        reference=lambda x, values, *arrays: updated(method, x, index(*arrays), values),
        name=f"{method}-{name}",
        **more,
    )


def indices(size, *shape):
    return lambda rng, dtype: rng.integers(-size, size, shape)


MASK = [True, False, True, True]
PLACES, PRIMITIVE = fixed([3, 0, 3, 1, 3, 0]), {"dtypes": ALL, "order": 0, "axis": 0, "unique": False}
CASES = [
    read("rows", lambda i: i, normal(4, 3), indices(4, 7), dtypes=FEW),
    read(
        "apart",
        lambda i, j: (i, slice(None, None, -1), j),
        normal(3, 2, 4),
        indices(3, 2, 1),
        indices(4, 3),
        dtypes=FEW,
    ),
    read("scalar", lambda i: (..., i), normal(2, 4), indices(4), dtypes=["float64"]),
    read("listed-mask", lambda: (1, MASK), normal(2, 4), dtypes=["float64"]),
    *(
        write(method, "rows", lambda i: i, normal(4, 3), normal(7, 3), indices(4, 7), dtypes=dtypes)
        for method, dtypes in {
            "set": FEW,
            "add": FEW,
            "multiply": FEW[:1],
            "min": FEW[:1],
            "max": FEW[:1],
        }.items()
    ),
    Case(gather.gather, normal(4), PLACES, reference=lambda x, i: x[i], **PRIMITIVE),
    *(
        Case(
            op,
            PLACES,
            normal(4),
            normal(6),
            reference=lambda i, x, values, method=method: updated(method, x, i, values),
            **PRIMITIVE | {"dtypes": op.dtypes},
        )
        for method in ("set", *UFUNCS)
        for op in [getattr(gather, f"scatter_{method}")]
    ),
    Case(
        assemble.update_slice,
        normal(4),
        normal(2),
        reference=lambda x, values: updated("set", x, slice(3, 0, -2), values),
        dtypes=ALL,
        order=0,
        starts=(3,),
        steps=(-2,),
    ),
    write("set", "slice", lambda: (slice(3, 0, -2), 1), normal(4, 3), normal(2), dtypes=FEW),
    write("add", "slice", lambda: (..., slice(1, None)), normal(4, 3), normal(2), dtypes=["float64"]),
    write(
        "set", "scalar", lambda i: (slice(1, 3), i), normal(4, 3), normal(), indices(3), dtypes=["float64"]
    ),
    write("set", "mask", lambda m: m, normal(4, 3), normal(3), fixed(MASK), dtypes=["float64"]),
    write("multiply", "listed-mask", lambda: MASK, normal(4), normal(3), dtypes=["float64"]),
    Case(
        pb.take, normal(3, 4), indices(4, 2, 2), reference=lambda x, i: np.take(x, i, 1), dtypes=FEW, axis=1
    ),
    *(
        Case(
            pb.take,
            normal(2, 3),
            indices(20, 9),
            reference=lambda x, i, mode=mode: np.take(x, i, mode=mode),
            dtypes=["float32"],
            mode=mode,
        )
        for mode in ("wrap", "clip")
    ),
    Case(
        pb.take_along_axis,
        normal(1, 4, 3, 2),
        indices(4, 2, 5, 3, 1),
        reference=lambda x, i: np.take_along_axis(x, i, 1),
        dtypes=FEW,
        axis=1,
    ),
]


def test_case(case, dtype, device):
    case.check(dtype, device)


@st.composite
def indexed(draw):
    """A shape, and an index into it that mixes every kind of part."""
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    common, parts, axis = draw(hnp.array_shapes(min_dims=0, max_dims=2, max_side=3)), [], 0
    kinds = ["slice", "int", "array", "array", "mask", "none", "rest", "true"]
    for kind in draw(st.lists(st.sampled_from(kinds), max_size=5)):
        if kind in ("none", "true"):
            parts.append(None if kind == "none" else True)
        elif axis == len(shape):
            break
        elif kind == "rest" and not any(part is ... for part in parts):
            parts.append(...)
            axis = draw(st.integers(axis, len(shape)))
        elif kind == "mask":
            covered = shape[axis : axis + draw(st.integers(1, 2))]
            parts.append(draw(hnp.arrays(bool, covered)))
            axis += len(covered)
        else:
            size, axis = shape[axis], axis + 1
            if kind == "slice" or not size:
                parts.append(draw(st.slices(size)))
                continue
            values = st.integers(-size, size - 1)
            form = common[draw(st.integers(0, len(common))) :]
            parts.append(draw(values if kind == "int" else hnp.arrays(np.int32, form, elements=values)))
    if any(part is ... for part in parts):
        parts += [slice(None)] * (len(shape) - axis)
    return shape, tuple(parts)


@pytest.mark.parametrize("method", ["get", "set", *UFUNCS])
def test_any_index_matches_numpy(method, device):
    @settings(
        max_examples=150 if device == "cpu" else 15,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(indexed(), st.booleans(), st.booleans())
    def check(drawn, as_tensors, scalar):
        (shape, index), rng = drawn, np.random.default_rng(0)
        a = np.asarray(rng.standard_normal(shape))
        listed = not as_tensors and all(np.size(p) for p in index if isinstance(p, np.ndarray))
        ours = tuple(
            (p.tolist() if listed else pb.asarray(p)) if isinstance(p, np.ndarray) else p for p in index
        )
        try:
            expected = a[index]
        except IndexError:
            with pytest.raises(pb.IndexingError):
                pb.asarray(a)[ours]
            return
        if method == "get":
            assert_close(pb.asarray(a)[ours], expected)
        else:
            values = np.asarray(rng.standard_normal(() if scalar else expected.shape))
            result = getattr(pb.asarray(a).at[ours], method)(pb.asarray(values))
            assert_close(result, updated(method, a, index, values))

    check()


def test_only_the_last_write_wins_and_gets_gradient(device):
    rng = np.random.default_rng(0)
    index, values = rng.integers(0, 7, 50_000), rng.standard_normal(50_000)
    last = np.array([np.flatnonzero(index == place)[-1] for place in range(7)])
    result, pull = pb.vjp(lambda x, v: x.at[pb.asarray(index)].set(v), pb.zeros(8), pb.asarray(values))
    assert result.tolist() == [*values[last], 0]
    dx, dv = pull(pb.ones(8))
    assert dx.tolist() == [0] * 7 + [1]
    np.testing.assert_array_equal(to_numpy(dv), np.isin(np.arange(50_000), last))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(("count", "width"), [(1_000_000, 1), (30_001, 70)])
def test_many_single_precision_duplicates_do_not_drift(count, width, dtype, device):
    index = np.random.default_rng(0).choice([0, 2, 2, 2], count)
    term = np.array(0.1 if dtype == "float32" else 0.1 + 0.3j, dtype)
    total = pb.zeros((3, width), dtype).at[pb.asarray(index)].add(term[()])
    assert_close(total, np.outer(np.bincount(index), np.full(width, term.item())), 2e-6)


@pytest.mark.parametrize("method", ["set", *UFUNCS])
@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_many_wide_rows(method, dtype, device):
    rng = np.random.default_rng(0)
    a, values = (normal(2, rows, 300)(rng, np.dtype(dtype)) for rows in (90, 200))
    index = rng.integers(0, 90, 200)
    result = getattr(pb.asarray(a).at[:, pb.asarray(index)], method)(pb.asarray(values))
    assert_close(result, updated(method, a, (slice(None), index), values))


def test_subnormals_add_up(device):
    tiny = np.float32(1e-44)
    assert pb.zeros(2, pb.float32).at[[0, 0, 0]].add(tiny).tolist() == [3 * tiny, 0]


def test_multiply_has_exact_derivatives_at_zeros(device):
    x, values = pb.asarray([2.0, 0.0, 3.0]), pb.asarray([0.0, 5.0, 0.0, 7.0, 4.0, 0.0])
    check_grads(lambda x, v: x.at[[0, 1, 0, 2, 0, 2]].multiply(v), (x, values))


def test_ties_of_max_share_equally(device):
    f = lambda x, v: pb.sum(x.at[[0, 0, 0, 1]].max(v))  # noqa: E731
    dx, dv = pb.grad(f, (0, 1))(pb.asarray([2.0, 1.0]), pb.asarray([2.0, 1.0, 2.0, 0.0]))
    assert_close((dx, dv), (np.array([1 / 3, 1]), np.array([1 / 3, 0, 1 / 3, 0])))


@pytest.mark.parametrize("method", ["min", "max"])
def test_nan_wins_an_extreme(method, device):
    result = getattr(pb.asarray([1.0, np.nan, 2.0]).at[[0, 0, 1]], method)([np.nan, 5.0, 3.0])
    np.testing.assert_array_equal(to_numpy(result), [np.nan, np.nan, 2])


USES = {
    "read": lambda x, i: x[1, i],
    "take": lambda x, i: pb.take(x, i, axis=1),
    "along": lambda x, i: pb.take_along_axis(x, i[None]),
    "set": lambda x, i: x.at[:, i].set(1.0),
    "add": lambda x, i: x.at[0, i].add(1.0),
    "grad": pb.grad(lambda x, i: pb.sum(x[:, i])),
    "grad-set": pb.grad(lambda x, i: pb.sum(x.at[:, i].set(1.0))),
    "vmap": pb.vmap(lambda x, i: x[i]),
}


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("use", USES)
def test_an_index_out_of_range_raises(use, staged, device):
    f, x = pb.jit(USES[use]) if staged else USES[use], pb.ones((2, 3))
    for bad in (3, -4, 2**40):
        with pytest.raises(IndexError, match=f"index {bad} is out of range for axis . of size 3"):
            f(x, pb.asarray([0, bad])).tolist()
    assert np.isfinite(to_numpy(f(x, pb.asarray([-3, 2])))).all()


def test_an_index_out_of_range_can_give_nan(device):
    with pb.on_error("nan"):
        np.testing.assert_array_equal(to_numpy(pb.ones(3)[pb.asarray([1, 9])]), [1, np.nan])


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (2, IndexError, "index 2 is out of range for axis 0 of size 2"),
        ((0, [0, -4]), IndexError, "index -4 is out of range for axis 1"),
        ((0, 0, 0), IndexError, "at most 2 indices"),
        ((..., ...), IndexError, "one '...'"),
        (1.0, IndexError, "must be an integer"),
        ("a", IndexError, "must be an integer"),
        ([[0], [0, 1]], IndexError, "ragged"),
        ([True, False, True], IndexError, "mask of shape"),
        (([0, 1], [0, 1, 2]), IndexError, "do not broadcast"),
        (slice(None, None, 0), ValueError, "step"),
        (slice(0.5), TypeError, "needs integers"),
    ],
)
def test_a_malformed_index_raises(index, error, message, device):
    with pytest.raises(error, match=message) as caught:
        pb.ones((2, 3))[index]
    assert isinstance(caught.value, pb.PullbackError)


def test_values_must_fit(device):
    with pytest.raises(pb.ShapeError, match="do not broadcast"):
        pb.ones(4).at[[0, 1]].set(pb.ones(3))
    with pytest.raises(pb.DTypeError, match="do not fit"):
        pb.ones(4).at[0].set(1j)
    with pytest.raises(pb.DTypeError, match="do not fit"):
        pb.ones(4, pb.int32).at[0].add(0.5)
    assert pb.ones(2, pb.int32).at[0].set(2.7).tolist() == [2, 1]
    assert pb.ones(2, pb.float32).at[0].add(pb.asarray(2.0)).dtype == pb.float32
    assert pb.ones(()).at[...].set(3).device is pb.ones(()).device


def test_masks_work_under_eager_differentiation_but_not_under_jit(device):
    f, x = lambda x: pb.sum(x[x > 0] ** 2), pb.asarray([1.0, -2.0, 3.0])
    assert pb.grad(f)(x).tolist() == [2, 0, 6]
    for transform in (pb.jit, lambda f: lambda x: pb.vmap(f)(x[None])):
        with pytest.raises(pb.TracerError, match=r"test_index.py:\d+.*pb.where"):
            transform(f)(x)
    assert pb.jit(lambda x: x.at[x < 0].set(0))(x).tolist() == [1, 0, 3]
    captured = x > 0
    assert pb.jit(lambda x: x[captured])(x).tolist() == [1, 3]
    with pytest.raises(pb.TracerError, match="dynamic_slice"):
        pb.jit(lambda x, i: x[i:])(x, 1)


def test_a_later_write_to_the_index_changes_nothing():
    index = np.array([0, 0, 2])
    _, pull = pb.vjp(lambda x: x[index], pb.ones(3))
    index[:] = 1
    assert pull(pb.ones(3))[0].tolist() == [2, 0, 1]


@pytest.mark.gpu
def test_a_numpy_index_does_not_move_to_the_gpu():
    with pytest.raises(pb.DeviceError, match="to_device"):
        pb.ones(3, device="cuda")[np.array([0, 1])]


@pytest.mark.parametrize("rank", [12, 64])
def test_high_rank(rank, device):
    rng = np.random.default_rng(0)
    shape = (2,) * 6 + (1,) * (rank - 12) + (2,) * 6
    a, order = rng.standard_normal(shape), rng.integers(0, 2, shape)
    expected = np.where(order, a[:, :, 1:], a[:, :, :1])
    result, pull = pb.vjp(lambda x: pb.take_along_axis(x, pb.asarray(order), 2), pb.asarray(a))
    assert_close(result, expected)
    counts = np.concatenate([(order == k).sum(2, keepdims=True) for k in range(2)], 2)
    assert_close(pull(pb.ones(shape))[0], counts)
    assert_close(pb.asarray(a)[:, [1, 1], ..., ::-1], a[:, [1, 1], ..., ::-1])


@pytest.mark.gpu
def test_more_than_2_to_the_32_elements():
    size = 2**32 + 7
    with pb.gpu.CudaEngine.open(0) as engine, pb.default_device(engine):
        if engine.info.memory < 32 << 30:
            pytest.skip("needs 32 GiB of device memory")
        far = pb.asarray([size - 3, 2**31 + 1])
        x = pb.zeros(size, pb.int8).at[far].add(pb.asarray([5, 2], pb.int8), unique_indices=True)
        assert x[far].tolist() == [5, 2]
        assert pb.argmax(x).item() == size - 3
        x = pb.cumsum(x, dtype=pb.int8)
        assert x[far - 1].tolist() == [2, 0]
        assert pb.searchsorted(x, pb.asarray([7, 2], pb.int8)).tolist() == far.tolist()
        assert pb.concat([x[:1]] * 4 + [x])[far + 4].tolist() == [7, 2]
