import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops


@pytest.mark.parametrize("pool", [jaxops.max_pool, jaxops.average_pool, jaxops.lp_pool])
def test_shifted_slices_agree_with_reduce_window(rng, pool):
    x = rng.normal(size=(1, 8, 9, 2)).astype(np.float32)

    def loss(x):
        y = pool(x, (3, 6), strides=(2, 3), pads=(1, 0, 2, 1), ceil_mode=True, channels_last=True)
        return jnp.sum(jnp.sin(y)), y

    results = []
    for platform in ("cpu", "gpu"):
        with jaxops.use_platform(platform):
            results.append(jax.jit(jax.grad(loss, has_aux=True))(x))
    for got, want in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kernel", [2, 5000])
def test_max_pool_keeps_nan(kernel):
    x = np.zeros((1, 1, 10000), np.float32)
    x[..., 1] = np.nan
    y = np.asarray(jaxops.max_pool(x, kernel, strides=kernel)).ravel()
    assert np.isnan(y[0])
    assert not y[1:].any()


def test_a_wide_dilated_max_pool_has_a_gradient():
    gradient = jax.jit(jax.grad(lambda x: jaxops.max_pool(x, 17, dilations=2).sum()))(np.arange(34.0).reshape(1, 1, -1))
    assert np.ravel(gradient).tolist() == [0] * 32 + [1, 1]


def test_a_window_of_zeros_has_a_finite_gradient():
    gradient = jax.jit(jax.grad(lambda x: jaxops.lp_pool(x, 2, strides=2).sum()))(np.array([[[3.0, -4, 0, 0]]]))
    np.testing.assert_allclose(gradient, [[[0.6, -0.8, 0, 0]]], rtol=1e-6)


def test_half_precision_means_do_not_overflow():
    y = jaxops.average_pool(np.full((1, 1, 2), 60000, np.float16), 2)
    assert (y.dtype, y.item()) == (np.float16, 60000)


def test_empty_results():
    assert jaxops.average_pool(np.ones((0, 2, 5)), 2, pads=1).shape == (0, 2, 6)
    assert jaxops.max_pool(np.ones((1, 2, 1)), 2, strides=2).shape == (1, 2, 0)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="kernel must be a whole number or 2 of them"):
        jaxops.max_pool(np.ones((1, 1, 4, 4)), (2, 2, 2))
    with pytest.raises(ValueError, match="p must be a positive number"):
        jaxops.lp_pool(np.ones((1, 1, 4)), 2, p=0)
    with pytest.raises(ValueError, match=r"mean must have the shape \(2,\), got \(3,\)"):
        jaxops.batch_norm(np.ones((1, 2)), np.ones(2), np.ones(2), np.ones(3), np.ones(2))
