import jax
import numpy as np
import pytest

import jaxops

X = np.random.default_rng(0).standard_normal((2, 6, 5)).astype(np.float32)


def standardized(x, axis):
    x = x.astype(np.float64)
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def test_a_large_mean_does_not_cancel_the_variance():
    np.testing.assert_allclose(jaxops.layer_norm(X + 1000, axis=[0, 2]), standardized(X + 1000, (0, 2)), atol=1e-3)


def test_half_precision_squares_do_not_overflow():
    x = np.array([3000, -3000], np.float16)
    for function in (jaxops.layer_norm, jaxops.rms_norm):
        np.testing.assert_array_equal(function(x), np.array([1, -1], np.float16), strict=True)


@pytest.mark.parametrize("channels_last", [False, True])
def test_group_norm(channels_last):
    scale, bias = X[0, :, 0], X[1, :, 0]
    expected = standardized(X.reshape(2, 3, -1), -1).reshape(X.shape) * scale[:, None] + bias[:, None]
    x, expected = (X.mT, expected.mT) if channels_last else (X, expected)
    actual = jaxops.group_norm(x, scale, bias, groups=3, channels_last=channels_last)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("function", [jaxops.layer_norm, jaxops.rms_norm, jaxops.instance_norm])
def test_where_hides_nan_from_values_and_gradients(function):
    def loss(x, where):
        return (function(x, where=where)[..., :3] * X[..., 2:]).sum()

    where = np.arange(5) < 3
    value, gradient = jax.jit(jax.value_and_grad(loss))(np.where(where, X, np.nan), where)
    exact_value, exact_gradient = jax.jit(jax.value_and_grad(loss))(X[..., :3], None)
    np.testing.assert_allclose(value, exact_value, rtol=1e-4)
    np.testing.assert_allclose(gradient, np.pad(exact_gradient, [(0, 0), (0, 0), (0, 2)]), atol=1e-4)


def test_bad_arguments():
    with pytest.raises(ValueError, match="divide the 6 channels, got 4"):
        jaxops.group_norm(X, groups=4)
    with pytest.raises(ValueError, match=r"scale must broadcast to .*\(2, 6, 5\), got \(6,\)"):
        jaxops.layer_norm(X, np.ones(6))
    with pytest.raises(ValueError, match="floating-point"):
        jaxops.rms_norm(np.arange(3))
