import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.harness import assert_same, onnxruntime_outputs, single

X = np.arange(30, dtype=np.float32).reshape(10, 3)
HUGE = np.iinfo(np.int64).max


def test_a_run_time_slice_picks_what_its_shape_function_and_onnx_runtime_say(rng):
    bounds = [*range(-12, 13), HUGE - 1, -HUGE]
    sliced = jax.jit(lambda *each: jaxops.dynamic_strided_slice(X, *each, axes=[-2]))
    for _ in range(60):
        each = rng.choice(bounds, 1), rng.choice(bounds, 1), rng.choice([-11, -3, -1, 1, 2, 99], 1)
        (expected,) = onnxruntime_outputs(*single("Slice", X, each[0], each[1], [0], each[2]))
        assert jaxops.dynamic_strided_slice_shape(X.shape, *each) == expected.shape
        assert_same(jaxops.dynamic_strided_slice(X, *each).trim(), expected)
        piece = sliced(*(bound.clip(-99, 99) for bound in each))
        assert_same(piece.trim(), expected)
    assert type(piece.sizes[1]) is int


def test_slice_capacities_follow_the_axes():
    piece = jaxops.dynamic_strided_slice(X, [1, 0], [HUGE, 9], [1, 2], axes=[1, 0], capacity=[2, 6])
    assert piece.data.shape == (6, 2)
    assert_same(piece.trim(), X[0:9:2, 1:])


def test_a_zero_step_is_an_error_or_an_overflow():
    with pytest.raises(ValueError, match="step cannot be zero"):
        jax.jit(lambda begin: jaxops.dynamic_strided_slice(X, [begin], [5], [0]))(1)
    assert jax.jit(lambda step: jaxops.dynamic_strided_slice(X, [1], [5], [step]))(0).overflowed
    assert jax.jit(lambda step: jaxops.arange(1, 5, step, capacity=8))(0).overflowed


def test_eager_calls_use_few_capacities(rng):
    capacities = set()
    for share in np.linspace(0, 1.01, 30):
        mask = rng.random((3, 15)) < share
        hits = jaxops.nonzero(mask)
        assert_same(hits.trim(), np.array(np.nonzero(mask), np.int32))
        capacities.add(hits.data.shape[1])
    assert capacities == {8, 16, 32, 45}


def test_nothing_is_cut_off_silently():
    hits = jax.jit(jax.vmap(lambda x: jaxops.nonzero(x, capacity=2)))(jnp.array([[0, 1, 1], [1, 1, 1]]))
    assert hits.overflowed.tolist() == [False, True]
    assert hits.data.tolist() == [[[1, 2]], [[0, 1]]]
    with pytest.raises(OverflowError, match="larger capacity"):
        jax.tree.map(lambda x: x[1], hits).trim()
    with pytest.raises(ValueError, match="arange cannot know the size of its result: pass capacity="):
        jax.jit(jaxops.arange)(3)


def test_nonzero_corner_cases():
    assert jaxops.nonzero(np.array([2**32, 0])).trim().tolist() == [[0]]
    assert jaxops.nonzero(jnp.array([-0.0, np.nan])).trim().tolist() == [[1]]
    assert jaxops.nonzero(np.zeros((2, 0))).trim().shape == (2, 0)


@pytest.mark.parametrize(
    "bounds", [(5, -4, -2), (3, 3, 1), (-(2**31), 2**31 - 1, 2**30), (0.5, 2, 0.25), (0.0, 82.0, 41.0)]
)
def test_arange(bounds):
    expected = np.arange(*bounds)
    assert_same(jaxops.arange(*bounds).trim(), expected.astype(jax.dtypes.canonicalize_dtype(expected.dtype)))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_gradients_ignore_what_is_not_selected(transform):
    def total(x):
        kept = jaxops.compress(x, ~jnp.isnan(x))
        return jnp.where(kept.mask(), kept.data**2, 0).sum()

    assert_same(transform(jax.grad(total))(jnp.array([np.nan, 2, 3])), np.array([0, 4, 6], np.float32))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 40), (np.float32, 3001), (np.int32, 3001), (np.uint32, 40)])
def test_top_k_ranks_as_a_stable_sort(rng, dtype, size, largest):
    if dtype == np.float32:
        ladder = np.array([-np.inf, -1, -0.0, 0.0, 1e-40, np.inf, np.nan, -np.nan], dtype)
        ranks = np.array([0, 1, 2, 2, 3, 4, 5, 5])
    else:
        ladder, ranks = np.array([np.iinfo(dtype).min, 1, 2, np.iinfo(dtype).max], dtype), np.arange(4)
    picks = rng.integers(len(ladder), size=(size, 1)).repeat(len(ladder), 1)
    rare = rng.random(picks.shape) < 4 / size
    picks = np.where(rare, picks, np.arange(len(ladder)))
    expected = np.argsort(-ranks[picks] if largest else ranks[picks], 0, kind="stable")[:7]
    values, indices = jaxops.top_k(ladder[picks], 7, axis=0, largest=largest)
    assert_same(indices, expected.astype(np.int32))
    assert np.asarray(values).tobytes() == np.take_along_axis(ladder[picks], expected, 0).tobytes()


def test_top_k_with_a_traced_k():
    best = jax.jit(lambda k: jaxops.top_k(X, k, axis=0)[0])
    assert_same(best(2).trim(), X[:-3:-1])
    assert best(11).overflowed and best(-1).overflowed
    with pytest.raises(ValueError, match="between 0 and the 3 elements"):
        jaxops.top_k(X, 4)


@pytest.mark.parametrize("columns", [2, 6])
def test_unique_rows_agree_with_numpy(rng, columns):
    x = rng.integers(-1, 1, (40, columns), np.int32)
    found, expected = jaxops.unique(x, axis=0), np.unique(x, True, True, True, axis=0)
    actual = found.values.trim(), found.indices.trim(), found.inverse_indices, found.counts.trim()
    assert_same(actual, [each.astype(np.int32) for each in expected])


def test_unique_in_order_of_appearance_joins_zeros_and_nans():
    found = jax.jit(lambda x: jaxops.unique(x, sorted=False))(jnp.array([np.nan, 0, 5, -0.0, -np.nan]))
    assert_same(found.values.trim(), np.array([np.nan, 0, 5], np.float32))
    assert found.inverse_indices.tolist() == [0, 1, 2, 1, 0]


def test_suppression_agrees_with_onnx_runtime_across_tiles(rng):
    corner = rng.uniform(0, 10, (2, 300, 2))
    boxes = np.concatenate([corner, corner + rng.uniform(-3, 3, corner.shape)], -1).astype(np.float32)
    scores = rng.integers(0, 50, (2, 3, 300)).astype(np.float32)
    names = "max_per_class", "iou_threshold", "score_threshold"
    suppress = jax.jit(
        lambda *values: jaxops.non_max_suppression(boxes, scores, **dict(zip(names, values, strict=True)))
    )
    for values in [(300, 0.3, -1.0), (70, 0.5, 10.0), (300, 0.0, 40.0), (5, 0.5, 99.0)]:
        model = single("NonMaxSuppression", boxes, scores, [values[0]], *np.float32(values[1:])[:, None])
        assert_same(suppress(*values).trim(), onnxruntime_outputs(*model)[0].astype(np.int32))


def test_a_suppressed_box_suppresses_nothing():
    left = np.arange(100.0)
    chain = np.stack([left, left * 0, left + 2, left * 0 + 1], -1)
    assert jaxops.non_max_suppression(chain, -left, iou_threshold=0.3).trim().tolist() == list(range(0, 100, 2))


def test_top_k_takes_a_symbolic_count(rng):
    def best(x, like):
        return jaxops.top_k(x, jax.core.min_dim(len(x), like.shape[0]))

    x, like = rng.standard_normal(600, np.float32), jax.ShapeDtypeStruct(jax.export.symbolic_shape("k"), np.float32)
    values, indices = jax.export.export(jax.jit(best))(x, like).call(x, np.zeros(3, np.float32))
    np.testing.assert_array_equal(indices, np.argsort(-x)[:3])
    np.testing.assert_array_equal(values, x[indices])
