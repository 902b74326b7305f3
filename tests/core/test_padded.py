import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import Padded
from tests.harness import assert_same

pytestmark = pytest.mark.unoptimised

X = np.arange(1, 13, dtype=np.float32).reshape(4, 3)


def holding(x, capacity=6):
    data = np.full((capacity, *x.shape[1:]), np.nan if x.dtype.kind == "f" else 0, x.dtype)
    data[: len(x)] = x
    return Padded(jnp.asarray(data), (np.int32(len(x)), *x.shape[1:]))


def exact(results):
    return [y.trim() if isinstance(y, Padded) else y for y in results]


def summary(rows, keep, bias, capacity=64):
    kept = jaxops.compress(rows, keep, axis=0, capacity=capacity)
    weights = jaxops.softmax(kept * 2 + bias, axis=0)
    return jaxops.reduce_mean(jaxops.matmul(weights.T, kept), axis=0)


def test_a_chain_of_operators_gives_the_exact_value_and_gradient(rng):
    rows, keep, bias = rng.normal(size=(100, 3)).astype(np.float32), rng.random(100) < 0.4, np.float32([1, 2, 3])
    rows[~keep] = np.nan

    def reference(rows, bias):
        return (jax.nn.softmax(rows[keep] * 2 + bias, axis=0).T @ rows[keep]).mean(0)

    def with_gradients(function):
        return jax.jit(lambda *xs: (function(*xs), *jax.grad(lambda *ys: function(*ys)[0], (0, 1))(*xs)))(rows, bias)

    assert_same(with_gradients(lambda x, b: summary(x, jnp.asarray(keep), b)), with_gradients(reference))


def test_an_overflow_travels_and_spoils_plain_results():
    @jax.jit
    @jax.vmap
    def run(keep):
        kept = jaxops.compress(X, keep, axis=0, capacity=2)
        again = jaxops.nonzero(kept.T[None] > 0)
        return again.overflowed, summary(X, keep, 0.0, capacity=2)[0], jaxops.argmax(kept)

    overflowed, mean, index = run(np.array([[1, 0, 1, 0], [1, 1, 1, 0]], bool))
    assert overflowed.tolist() == np.isnan(mean).tolist() == [False, True]
    assert index.tolist() == [5, np.iinfo(np.int32).min]


def test_sizes_that_do_not_fit_are_an_overflow():
    @jax.jit
    def run(a, b):
        return [y.overflowed for y in (a + b, a + a)], (a + X)[0, 0], b[3, 0], jaxops.top_k(b, 4, axis=0)[0][0, 0]

    flags, total, *beyond = run(holding(X), holding(X[:3]))
    assert [bool(each) for each in flags] == [True, False] and total == 2 and np.isnan(beyond).all()


def test_arithmetic_and_comparisons():
    names = "add sub mul truediv floordiv mod pow lt le gt ge eq ne".split()  # noqa: SIM905
    on_bits, row = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift], X[0]

    @jax.jit
    def run(x):
        whole = x.astype(int)
        results = [-x, +x, abs(-x), ~whole, (-x) ** 3, x @ X.T, X @ x.T, x / x.shape[0]]
        results += [getattr(operator, name)(*pair) for name in names for pair in ((x, 2), (row, x), (x, x))]
        return results + [each(*pair) for each in on_bits for pair in ((whole, 2), (3, whole))]

    assert_same(exact(run(holding(X))), run(X))


def test_indexing_agrees_with_numpy_at_every_size():
    bounds = [None, -5, -2, 1, 3]
    keys = [slice(*each) for each in itertools.product(bounds, bounds, [1, -2])]
    keys += [(None, ..., 1), (slice(1, None), None, slice(None, None, -1)), ...]
    run = jax.jit(lambda x: [x[key] for key in keys], compiler_options={"xla_backend_optimization_level": 0})
    x = np.arange(18, dtype=np.float32).reshape(6, 3)
    for size in range(7):
        for key, got in zip(keys, exact(run(holding(x[:size]))), strict=True):
            np.testing.assert_array_equal(got, x[:size][key], f"{key} of {size}")
    assert_same(exact(jax.jit(lambda x: (x[-1], x[1, 2], x[: x.shape[0] - 1]))(holding(X))), [X[-1], X[1, 2], X[:-1]])


def test_members():
    x = holding(X)
    assert (x.ndim, x.dtype, x.shape, x.T.shape, x.astype(int).dtype) == (2, np.float32, (4, 3), (3, 4), np.int32)
    assert_same(x.map(jnp.sqrt).trim(), np.sqrt(X))
    assert x in {x} and operator.ne(x, None)
    assert_same(jaxops.reduce_sum(Padded(x.data, (2, 3))), np.float32(21))


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (bool, TypeError, "no truth value"),
        (jnp.asarray, TypeError, "use an operator of jaxops"),
        (list, TypeError, "not iterable"),
        (lambda x: x[0, 0, 0], IndexError, "does not fit an array of 2 dimensions"),
        (lambda x: x[:, 3], IndexError, "outside an axis of 3"),
        (lambda x: x + np.ones(2), ValueError, "do not match"),
        (lambda x: jaxops.gather_nd(X, x.astype(int).T), ValueError, "gather_nd needs a static size"),
        (lambda x: -Padded(x.data[None], x.sizes), ValueError, "for a batch, use jax.vmap"),
    ],
)
def test_misuse_is_named(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(holding(X))


@pytest.mark.parametrize("size", [-1, 5])
def test_a_size_outside_the_capacity_is_never_taken_for_an_answer(size):
    x = Padded(jnp.ones(4), (jnp.array(size),))
    assert jnp.isnan(jaxops.reduce_sum(x)) and (x * 2).overflowed
    with pytest.raises(OverflowError, match="do not fit the capacity"):
        x.trim()
    with pytest.raises(ValueError, match="static sizes of a Padded must fit"):
        jaxops.reduce_mean(Padded(x.data, (size,)))


def test_only_integer_scalars_stand_for_sizes():
    with pytest.raises(ValueError, match="must be an integer scalar"):
        jaxops.local_response_norm(holding(X), 3, alpha=jnp.array(0.5))


def test_sizes_that_were_computed_on_the_device():
    @jax.jit
    def run(x):
        count = x.shape[0]
        flat = jaxops.reshape(x, count * 3)
        return flat, jaxops.reshape(flat, x.shape), jaxops.crop(X * 2, [0], [count]), *jaxops.split(x, (1, count - 1))

    assert_same(exact(run(holding(X[:3]))), [X[:3].ravel(), X[:3], X[:3] * 2, X[:1], X[1:3]])
    assert jaxops.reshape(holding(X), (jnp.array(5), 2)).overflowed


def test_size_length_and_matrix_transpose():
    x = holding(X)
    assert x.size == X.size and len(x.mT) == 3
    assert_same(x[None].mT.trim(), X[None].mT)
    with pytest.raises(TypeError, match=r"use \.shape\[0\]"):
        len(x)
