"""A weight is stored in 16 bits only if that changes none of its elements."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._kernels.cpu.dense import half_type


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (2.0**100, "bfloat16"),
        (1 + 2**-10, "float16"),
        (1 + 2**-11, None),
        (2**20 * (1 + 2**-10), None),
        (2**-20 + 2**-30, None),
    ],
)
def test_one_element_decides(last, expected, transposed):
    weights = np.ones((512, 256), np.float32)
    weights[-1, -1] = last
    assert half_type(weights.T if transposed else weights) == expected


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_a_weight_of_16_bits_fits_its_own_type(dtype, rng):
    assert half_type(rng.standard_normal((512, 256)).astype(dtype)) == np.dtype(dtype).name
