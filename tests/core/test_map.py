"""`Padded.map` is right for a function that treats each padded place by itself, and refuses any other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.harness import assert_same

pytestmark = pytest.mark.unoptimised

X = np.random.default_rng(0).uniform(0.5, 3, (5, 3)).astype(np.float32)
TABLE = jnp.linspace(0, 4, 9)

SEPARATE = {
    "gelu": jax.nn.gelu,
    "relu": jax.nn.relu,
    "where": lambda a: jnp.where(a > 1, a, 0) * X[0],
    "a table": lambda a: TABLE[a.astype(int)],
    "interp": lambda a: jnp.interp(a, TABLE, TABLE**2),
    "isin": lambda a: jnp.isin(a.astype(int), jnp.arange(2)),
    "polyval": lambda a: jnp.polyval(X[0], a),
    "gcd": lambda a: jnp.gcd((10 * a).astype(int), 12),
    "vectorize": jnp.vectorize(lambda a: lax.cond(a > 1, jnp.sin, jnp.cos, a)),
    "an unused sum": lambda a: (a.sum(), a)[1],
    "softmax within rows": jax.nn.softmax,
    "sorting within rows": lambda a: jnp.sort(a, 1)[:, ::-1].cumsum(1),
    "a matrix": lambda a: a @ X[:3],
    "setting a column": lambda a: a.at[:, 0].set(a[:, 1]),
    "an operator within rows": lambda a: jaxops.softmax(a, axis=1),
}
MIXING = {
    "mean": lambda a: a - a.mean(0),
    "max": lambda a: a / a.max(),
    "softmax": lambda a: jax.nn.softmax(a, 0),
    "an operator": lambda a: jaxops.softmax(a, axis=0),
    "sort": lambda a: jnp.sort(a, 0),
    "reverse": lambda a: a[::-1],
    "roll": lambda a: jnp.roll(a, 1, 0),
    "shift": lambda a: lax.pad(a, 0.0, [(-1, 1, 0), (0, 0, 0)]),
    "the last row": lambda a: a - a[-1],
    "cumsum": lambda a: lax.cumsum(a, 0, reverse=True),
    "gram": lambda a: a @ a.T @ a,
    "gather": lambda a: jnp.take_along_axis(a, a.astype(int), 0),
    "scatter": lambda a: a.at[a[:, 0].astype(int)].add(a),
    "fft": lambda a: jnp.fft.fft(a, axis=0).real,
    "window": lambda a: lax.reduce_window(a, 0.0, lax.add, (3, 1), (1, 1), "SAME"),
    "conv": lambda a: lax.conv(a.T[None], jnp.ones((3, 3, 3)), (1,), "SAME")[0].T,
    "scan": lambda a: lax.scan(lambda total, row: (total + row, total), X[0], a, reverse=True)[1],
    "reshape": lambda a: a.reshape(3, -1).T,
    "the length": lambda a: a / len(a),
    "the shape": lambda a: a / a.shape[0],
    "inside a jit and a branch": jax.jit(lambda a: lax.cond(True, lambda: a - a.min(0), lambda: a)),
}


def bucketed(function):
    return jaxops.bucketed(lambda x: x.map(function))(X)


@pytest.mark.parametrize("name", SEPARATE)
def test_a_function_that_keeps_rows_apart_is_right(name):
    assert_same(bucketed(SEPARATE[name]), jax.jit(SEPARATE[name])(X))


@pytest.mark.parametrize("name", MIXING)
def test_a_function_that_mixes_rows_is_refused(name):
    with pytest.raises(ValueError, match="must be elementwise"):
        bucketed(MIXING[name])
    with pytest.raises(ValueError, match="must be elementwise"):  # sizes that only the device knows
        jax.jit(lambda x: x.map(MIXING[name]))(jaxops.Padded(np.resize(X, (8, 3)), (np.int32(5), 3)))


def test_each_padded_axis_counts():
    square = np.float32(X @ X.T)
    assert_same(jaxops.bucketed(lambda x: x.map(SEPARATE["isin"]), ((0, 1),))(square), square < 2)
    for function in (jnp.transpose, jax.nn.softmax):
        with pytest.raises(ValueError, match="must be elementwise"):
            jaxops.bucketed(lambda x, function=function: x.map(function), ((0, 1),))(square)


def test_elementwise_checks_every_argument():
    with pytest.raises(ValueError, match="mixes elements along a padded axis, in reduce_sum"):
        jaxops.bucketed(lambda x: jaxops.elementwise(lambda w, a: w * a / a.sum(), X[0], x))(X)


def test_the_function_may_use_the_true_size():
    assert_same(jaxops.bucketed(lambda x: x.map(lambda a: a / jnp.asarray(x.shape[0])) * x.shape[0])(X), X)
