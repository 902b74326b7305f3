import jax
import numpy as np
import pytest

import jaxops


@pytest.mark.parametrize(
    ("first", "second", "axis"), [((1, 7, 1, 64), (96, 64), 3), ((3, 1, 96, 64), (3, 7, 1, 64), 0)]
)
@pytest.mark.parametrize(("ours", "numpys"), [(jaxops.reduce_sum, np.sum), (jaxops.reduce_mean, np.mean)])
def test_a_product_of_two_broadcast_arrays(rng, ours, numpys, first, second, axis):
    a, b = (rng.standard_normal(shape, np.float32) for shape in (first, second))
    np.testing.assert_allclose(jax.jit(lambda a, b: ours(a * b, axis))(a, b), numpys(a * b, axis), atol=2e-5)
