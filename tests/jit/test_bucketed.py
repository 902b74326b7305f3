import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.extend import ShapePass, SizeTrace, apply
from tests.harness import assert_same, compilations

pytestmark = pytest.mark.unoptimised

W = np.linspace(-1, 1, 6, dtype=np.float32).reshape(3, 2)


def rows(count):
    return np.cos(np.arange(count * 3, dtype=np.float32)).reshape(count, 3)


def test_any_length_with_few_compilations():
    def my_function(x):
        hidden = (x @ W).map(jnp.tanh)
        return (
            hidden[1:].map(jnp.abs) * x.shape[0],
            jaxops.reduce_sum(hidden, axis=0) / (x.shape[0] + 1),
            x.shape[0] * 2,
        )

    encode = jaxops.bucketed(my_function, in_axes=0)
    with compilations() as events:
        for count in [1, *range(33)]:
            hidden = np.tanh(rows(count) @ W)
            expected = abs(hidden[1:]) * count, hidden.sum(0) / np.float32(count + 1), np.int32(count * 2)
            assert_same(encode(rows(count)), expected)
    assert len(events) == 3


def test_branches_on_sizes_are_guarded_and_plain_ints_compile_exactly():
    def function(x, y):
        return (x if x.shape[0] > 3 else -x), jnp.ones(int(y.shape[0]))

    run = jaxops.bucketed(function)
    with compilations() as events:
        for count, other in [(2, 2), (3, 2), (4, 2), (5, 2), (5, 3)]:
            expected = rows(count) if count > 3 else -rows(count), np.ones(other, np.float32)
            assert_same(run(rows(count), rows(other)), expected)
    assert len(events) == 3


def test_in_axes_are_a_prefix_of_the_arguments():
    def function(batch, mode, *, shift):
        assert mode == "sum" and isinstance(batch["w"], jax.Array)
        return jaxops.reduce_sum(batch["x"] * batch["w"], axis=1) + shift

    run = jaxops.bucketed(function, ({"x": (0, -1), "w": None}, None))
    for x in (rows(2), rows(4).T):
        assert_same(run({"x": x, "w": 2.0}, "sum", shift=1.0), 2 * x.sum(1) + 1)
    with pytest.raises(ValueError, match="does not match an argument"):
        run({"x": x}, "sum", shift=1.0)
    with pytest.raises(ValueError, match="axis 0 of a scalar"):
        jaxops.bucketed(jnp.add)(x, 1.0)


def test_sizes_that_must_agree_are_checked_on_the_host():
    add = jaxops.bucketed(lambda x, y: x + y)
    assert_same(add(rows(4), rows(4)), 2 * rows(4))
    assert_same(add(rows(4), rows(1)), rows(4) + rows(1))
    with pytest.raises(ValueError, match="sizes 4 and 5 do not match"):
        add(rows(4), rows(5))


def test_a_size_reaches_jax_numpy_as_an_array():
    assert jaxops.bucketed(lambda x: jnp.sqrt(jnp.asarray(x.shape[0])))(rows(4)) == 2
    with pytest.raises(TypeError, match="use an operator of jaxops"):
        jaxops.bucketed(jnp.tanh)(rows(4))


def test_gradients_inside_and_outside():
    def loss(w, x):
        return jaxops.reduce_mean(jax.jit(jaxops.log_softmax)(x @ w) / jaxops.reduce_sum(x * x, 1, keepdims=True))

    expected = jax.jit(jax.grad(loss))(W, rows(5))
    assert_same(jaxops.bucketed(jax.grad(loss), (None, 0))(W, rows(5)), expected)
    assert_same(jax.jit(jax.grad(jaxops.bucketed(loss, (None, 0))))(W, rows(5)), expected)


def test_sizes_that_depend_on_data():
    def function(x):
        return jaxops.compress(jaxops.arange(x.shape[0]), x[:, 0] > 0, capacity=3)

    run = jaxops.bucketed(function)
    assert run(rows(5)).tolist() == [0, 2, 4]
    with pytest.raises(OverflowError):
        run(rows(7))


def test_a_shape_pass_survives_json():
    trace = SizeTrace()
    size = trace.root(jnp.array(6), 6, 8)
    scaled = apply("mul", apply("cast", size, np.dtype(np.float32)), np.float32(0.7))
    result = apply("cast", apply("floor", apply("min", scaled, np.float32(np.inf))), np.dtype(np.int64))
    assert size and size % 2 == 0
    stored = json.dumps(ShapePass.recorded(trace.tape, [size], [result, size]).to_json(), allow_nan=False)
    replay = ShapePass.from_json(json.loads(stored))
    assert [replay([each]) for each in (10, 4, 3, 0)] == [[7, 10], [2, 4], None, None]
    for broken in ({"version": 2}, {"results": [99]}, {"instructions": [["eval", [0], None]]}):
        with pytest.raises(ValueError, match="not a shape pass"):
            ShapePass.from_json(json.loads(stored) | broken)


@jaxops.bucketed
def centred(x):
    return x - jaxops.reduce_mean(x, 0)


def test_one_calls_another_without_compiling_more():
    outer = jaxops.bucketed(lambda x: centred(x) * 2)
    outer(rows(3))
    with compilations() as events:
        assert_same(outer(rows(7)), (rows(7) - rows(7).mean(0)) * 2)
    assert not events
    kept = jax.jit(lambda x: centred(jaxops.compress(x, jnp.arange(5) < 2, axis=0)))(rows(5))
    assert_same(kept.trim(), rows(2) - rows(2).mean(0))


def test_it_can_be_pickled_and_be_a_method():
    class Model:
        scale = 3.0

        @jaxops.bucketed
        def total(self, x):
            return jaxops.reduce_sum(x, 1) * self.scale

    assert pickle.loads(pickle.dumps(centred)) is centred
    copy = pickle.loads(pickle.dumps(jaxops.bucketed(jaxops.reduce_max, in_axes=1)))
    assert_same(copy(rows(5)), rows(5).max())
    assert_same(Model().total(rows(5)), rows(5).sum(1) * 3)
