import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.harness import assert_same

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("axis", [0, -1])
def test_gathers_agree_with_numpy(rng, axis):
    size = X.shape[axis]
    indices = rng.integers(-size, size, (2, 2, 3))
    assert_same(jaxops.gather(X, indices, axis=axis), np.take(X, indices, axis))
    window = [slice(each) for each in indices.shape]
    window[axis] = slice(None)
    assert_same(jaxops.gather_elements(X, indices, axis=axis), np.take_along_axis(X[tuple(window)], indices, axis))


def test_gather_nd_with_a_batch():
    assert_same(jaxops.gather_nd(X, [[[-1], [0]], [[1], [-3]]], batch_dims=1), X[[[0], [1]], [[2, 0], [1, 0]]])


@pytest.mark.parametrize(("dtype", "index", "expected"), [(np.int8, -1, 299), (np.uint8, 255, 255)])
def test_narrow_indices_reach_a_long_axis(dtype, index, expected):
    assert jaxops.gather(np.arange(300.0), np.array(index, dtype)) == expected


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "indices", [np.array([2**32 + 1, 1 - 2**32, -(2**63), 3, -4]), np.full(5, 2**64 - 1, np.uint64)], ids=str
)
def test_an_index_out_of_range_never_wraps_into_it(indices, x64):
    data, ones = X[0].T[:2], np.ones(5, np.float32)
    pairs = np.stack([np.zeros_like(indices), indices], -1)
    with jax.enable_x64(x64):
        assert np.isnan(jaxops.gather(data, indices, axis=1)).all()
        assert np.isnan(jaxops.gather_elements(data, indices[None], axis=1)).all()
        assert np.isnan(jaxops.gather_nd(data, pairs)).all()
        assert_same(jaxops.scatter_nd(data, pairs, ones), data)


def test_empty_arrays():
    assert jaxops.gather(X, [], axis=1).shape == (2, 0, 4)
    assert_same(jaxops.gather(np.zeros(0, np.int32), [0]), np.zeros(1, np.int32))
    assert_same(jaxops.scatter_nd(X, np.zeros((0, 3), int), np.zeros(0, np.float32)), X)


def test_gather_under_vmap_and_grad():
    gradient = jax.vmap(jax.grad(lambda x, at: jnp.nansum(jaxops.gather(x, at))))
    actual = gradient(jnp.ones((2, 3)), jnp.array([[0, -3], [-1, 9]]))
    assert_same(actual, np.array([[2, 0, 0], [0, 0, 1]], np.float32))


def test_a_scattered_product_has_a_gradient_with_repeats_and_zeros():
    def total(data, updates):
        return jaxops.scatter_elements(data, [0, 0, 1, 1, 2, 2, 7], updates, reduction="mul").sum()

    of_data, of_updates = jax.grad(total, (0, 1))(jnp.array([2.0, 3, 4, 5]), jnp.array([5.0, 7, 0, 6, 0, 0, 9]))
    assert_same(of_data, np.array([35, 0, 0, 1], np.float32))
    assert_same(of_updates, np.array([14, 10, 18, 0, 0, 0, 0], np.float32))


@pytest.mark.parametrize(
    ("dtype", "data", "updates", "expected"),
    [
        (np.int32, 2**31 - 1, [2**31 - 1, 2**31 - 2], 2**31 - 2),
        (np.int8, -128, [-128, 0], -86),
        (np.float32, 3e38, [3e38, 3e38], 3e38),
    ],
)
def test_a_scattered_mean_does_not_overflow(dtype, data, updates, expected):
    actual = jaxops.scatter_elements(np.array([data, 1], dtype), [0, 0], np.array(updates, dtype), reduction="mean")
    assert_same(actual, np.array([expected, 1], dtype))


def test_half_precision_updates_add_up_in_float32():
    ones = np.ones(3000, np.float16)
    assert jaxops.scatter_elements(ones[:1] * 0, np.zeros(3000, int), ones, reduction="add")[0] == 3000


@pytest.mark.parametrize("loss", [jaxops.nll_loss, jaxops.softmax_cross_entropy])
@pytest.mark.parametrize("ignored", [-100, 1])
def test_an_ignored_row_adds_nothing(loss, ignored):
    x, weight = np.log(np.array([[0.5, 0.25, 0.25], [1, 1, 1], [0.1, 0.1, 0.8]], np.float32)), jnp.array([1.0, 9, 3])
    x[1] = [np.nan, np.inf, -np.inf]
    both = jax.value_and_grad(lambda x, weight: loss(x, [0, ignored, -1], weight, ignore_index=ignored), (0, 1))
    value, (of_x, of_weight) = jax.jit(both)(x, weight)
    assert_same(value, np.float32(-(np.log(0.5) + 3 * np.log(0.8)) / 4))
    assert np.isfinite(of_x).all() and np.isfinite(of_weight).all()
    assert not of_x[1].any() and of_x[0].any() and of_weight[1] == 0


def test_loss_corner_cases():
    assert jaxops.nll_loss(-np.arange(200.0), np.uint8(156), ignore_index=-100) == 156
    assert np.isnan(jaxops.nll_loss(X[0], [0, 4, 0], np.ones(4)))
    assert jaxops.softmax_cross_entropy(X[0, :0], [], reduction="sum") == 0
    assert_same(jaxops.softmax_cross_entropy(np.array([30.0, 0]), 0), np.float32(np.exp(-30)), atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxops.gather(X, [0.5]), "must be integers"),
        (lambda: jaxops.gather_elements(X, np.zeros((1, 4, 1), int)), r"no larger except on axis 0, got \(1, 4, 1\)"),
        (lambda: jaxops.gather_nd(X, [[0, 0, 0, 0]]), "at most 3 elements"),
        (lambda: jaxops.scatter_nd(X, [[0]], X), r"must have shape \(1, 3, 4\)"),
        (lambda: jaxops.scatter_nd(X, [0], X[0], reduction="sum"), "one of none, add"),
        (lambda: jaxops.nll_loss(X, [0, 0]), r"must have shape \(2, 4\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
