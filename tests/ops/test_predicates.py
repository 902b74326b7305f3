import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

FLOATS = [jnp.float8_e4m3fn, jnp.float8_e4m3fnuz, jnp.float8_e5m2, jnp.float8_e5m2fnuz, jnp.float8_e8m0fnu]
FLOATS += [jnp.float4_e2m1fn, jnp.float16, jnp.bfloat16]


@jax.jit
def classify(x):
    signs = [(True, True), (True, False), (False, True), (False, False)]
    infinite = [jaxops.isinf(x, detect_negative=negative, detect_positive=positive) for negative, positive in signs]
    return jnp.stack([jaxops.isfinite(x), jaxops.isnan(x), *infinite])


def expected_classes(x):
    return [np.isfinite(x), np.isnan(x), np.isinf(x), np.isneginf(x), np.isposinf(x), np.zeros(x.shape, bool)]


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_value_of_a_narrow_float_is_classified(dtype):
    x = np.arange(2 ** jnp.finfo(dtype).bits).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(classify(x), expected_classes(x.astype(np.float32)))


@pytest.mark.parametrize(
    "x", [np.array([1e308, -np.inf, np.nan]), np.int32([2**31 - 1]), np.array(True), np.zeros((0, 2), np.float32)]
)
def test_other_types_and_shapes(x):
    with jax.enable_x64(True):
        np.testing.assert_array_equal(classify(x), expected_classes(x.astype(np.float64)))


def test_where_keeps_what_is_not_chosen_out_of_the_gradient():
    def total(x):
        return jaxops.where(jaxops.isfinite(x), x, jnp.zeros((3, 1))).sum()

    gradient = jax.vmap(jax.grad(total))(jnp.array([[1.0, np.nan], [np.inf, 2.0]]))
    np.testing.assert_array_equal(gradient, [[3, 0], [0, 3]])


def test_where_names_shapes_that_do_not_broadcast():
    with pytest.raises(ValueError, match=r"\[\(3,\), \(2,\), \(\)\]"):
        jaxops.where(jnp.ones(3, bool), jnp.ones(2), 0.0)
