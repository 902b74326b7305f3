"""Gradients after an overflow, and with respect to a whole `Padded`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxops
from jaxops import Padded
from onnx_bridge import to_jax
from tests.harness import assert_same, parse

pytestmark = pytest.mark.unoptimised

FITS, OVERFLOWS = np.float32([1, -2, 3, -4]), np.float32([1, 2, 3, 4])


def kept(x):
    return jaxops.compress(x, x > 0, capacity=2)


def masked_sum(y):
    return jnp.sum(jnp.where(y.mask(), y.data, 0))


LOSSES = {
    "a reduction": lambda x, w: jaxops.reduce_sum(w * kept(x) ** 2),
    "the masked data": lambda x, w: masked_sum(w * kept(x) ** 2),
    "gathering what was found": lambda x, w: masked_sum(jaxops.gather(w * x**2, jaxops.nonzero(x > 0, capacity=2)[0])),
    "sizes that differ": lambda x, w: jaxops.reduce_sum(jaxops.compress(x, x > 0) ** 2 * (w * jnp.ones(2))),
    "selecting twice": lambda x, w: masked_sum(jaxops.compress(w * kept(x) ** 2, np.ones(2, bool))),
    "a size of one's own": lambda x, w: jaxops.reduce_sum(Padded(w * x[::2] ** 2 + 0 * x[1::2], (jnp.sum(x > 0),))),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_an_overflow_spoils_the_whole_gradient(name, differentiate):
    gradients = jax.jit(jax.vmap(differentiate(LOSSES[name], (0, 1)), (0, None)))(np.stack([FITS, OVERFLOWS]), 2.0)
    assert_same([each[0] for each in gradients], [np.float32([4, 0, 12, 0]), np.float32(10)])
    assert all(np.isnan(each[1]).all() for each in gradients)


def test_an_overflow_spoils_the_gradient_through_an_axis_of_size_zero():
    slope = jax.grad(lambda x: jaxops.reduce_sum(jaxops.compress(x, x > 9) + kept(x)))
    assert_same([slope(FITS), slope(-OVERFLOWS)], [np.float32([np.nan, 0, np.nan, 0]), np.zeros(4, np.float32)])


def test_an_overflow_on_one_device_spoils_that_device_s_gradient():
    mesh, rows = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,)), PartitionSpec("rows")
    losses = jax.shard_map(lambda x: LOSSES["a reduction"](x, 2.0)[None], mesh=mesh, in_specs=rows, out_specs=rows)
    slope = jax.jit(jax.grad(lambda x: losses(x).sum()))(np.concatenate([FITS, OVERFLOWS]))
    assert_same(slope, np.float32([4, 0, 12, 0, *[np.nan] * 4]))


@pytest.mark.parametrize("output", ["total", "squares"])
def test_an_overflow_spoils_the_gradient_under_to_jax(output):
    model = parse("""g (float[4] x) => (total, squares) <float nil = {0}, float w = {2}> {
        keep = Greater(x, nil)  rows = Compress(x, keep)  scaled = Mul(rows, w)
        squares = Mul(scaled, rows)  total = ReduceSum <keepdims = 0> (squares)
    }""")
    fn, params = to_jax(model, capacities={"rows": 2}, trainable=["w"])

    def loss(x, params):
        y = fn(params, {"x": x})[output]
        return masked_sum(y) if isinstance(y, Padded) else y

    slopes = jax.jit(jax.grad(loss, (0, 1)))
    assert_same(jax.tree.leaves(slopes(FITS, params)), [np.float32([4, 0, 12, 0]), np.float32(10)])
    assert all(np.isnan(each).all() for each in jax.tree.leaves(slopes(OVERFLOWS, params)))


def squares(x):
    return jaxops.reduce_sum(x * x)


def test_bucketed_returns_gradients_at_their_own_sizes():
    def loss(x, y, tokens):
        return squares(x) * jaxops.reduce_sum(y) + jaxops.reduce_sum(tokens)

    slopes = jaxops.bucketed(jax.grad(loss, (0, 1, 2), allow_int=True))
    for x, y in ((FITS[:3], OVERFLOWS), (FITS, OVERFLOWS[:2]), (FITS[:1], np.ones(8, np.float32))):
        *floats, integers = slopes(x, y, np.arange(5, dtype=np.int32))
        assert_same(floats, [2 * x * y.sum(), np.full_like(y, x @ x)])
        assert (integers.shape, integers.dtype) == ((5,), jax.dtypes.float0)


def test_a_gradient_is_a_padded_array_like_any_other():
    slope = jax.grad(squares, allow_int=True)
    assert_same(jaxops.bucketed(lambda x: x - 0.25 * slope(x))(FITS), FITS / 2)
    assert_same(jaxops.bucketed(lambda x: slope(jaxops.compress(x, x > 0)))(FITS), np.float32([2, 6]))
    x = kept(FITS)
    assert_same(slope(x).trim(), np.float32([2, 6]))
    assert [leaf.dtype for leaf in jax.tree.leaves(slope(x))] == [np.float32, *[jax.dtypes.float0] * 2]


def test_a_gradient_that_leaves_a_jit_never_gets_another_array_s_sizes():
    with pytest.raises(ValueError, match="lost its sizes"):
        jaxops.bucketed(jax.jit(jax.grad(squares, allow_int=True)))(FITS)
    assert_same(jaxops.bucketed(jax.grad(jax.jit(squares), allow_int=True))(FITS), 2 * FITS)
