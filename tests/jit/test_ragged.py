"""`ragged_map` gives each example the answer that it would get alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.jit.checks import assert_alike, programs

pytestmark = pytest.mark.unoptimised

W = np.random.default_rng(0).standard_normal((3, 3), np.float32)


def examples(*sizes):
    return [np.random.default_rng(at).standard_normal((n, 3), np.float32) for at, n in enumerate(sizes)]


def encode(x, w=W):
    hidden = jax.nn.softmax(x @ w @ x.T) @ x
    last, states = lax.scan(lambda h, row: (jnp.tanh(h @ w + row), h), jnp.ones(3), hidden, reverse=True)
    return {"pooled": hidden.mean(0) + last, "states": jnp.sort(states, 0)[::2]}


@pytest.mark.parametrize("symbolic", [False, True])
def test_one_program_serves_lists_of_any_sizes(symbolic):
    ours = jaxops.ragged_map(encode, symbolic=symbolic)
    for given in (examples(5, 17, 9), examples(20, 4, 4, 11), examples(7, 7)):
        assert_alike(ours(given), list(map(jax.jit(encode), given)))
    assert programs(ours) == ["padded to [32, 3] in batches of 4, 3 calls"]


def test_python_sees_the_size_of_each_example():
    def function(x):
        return -x if len(x) == 5 else x.T * np.arange(len(x), dtype="f") / max(len(x), 1)

    given = examples(9, 5, 0, 12, 1, 5)
    assert_alike(jaxops.ragged_map(function)(given), list(map(jax.jit(function), given)))


def test_pytrees_further_lists_and_shared_arguments():
    def noisy(example, key, w, *, scale):
        return (example["x"] @ w + jax.random.normal(key, example["x"].shape))[example["at"]] * scale

    given = [{"x": x, "at": np.arange(n) - 2} for x, n in zip(examples(5, 9, 3), (12, 2, 6), strict=True)]
    keys = list(jax.random.split(jax.random.key(0), 3))
    want = [jax.jit(noisy)(x, key, W, scale=2) for x, key in zip(given, keys, strict=True)]
    assert_alike(jaxops.ragged_map(noisy)(given, keys, W, scale=2), want)


def test_examples_that_cannot_share_a_batch_run_alone():
    given = [*examples(4, 6), np.arange(5)]
    assert_alike(jaxops.ragged_map(lambda x: jnp.fft.fft(x, axis=0))(given), [jnp.fft.fft(x, axis=0) for x in given])


def guarded_loop(x):
    return lax.cond(x[0, 0] > 0, lambda: lax.while_loop(lambda a: a < 9, lambda a: a * 2, x[0, 0]), x.sum)


@pytest.mark.parametrize(
    "function",
    [
        guarded_loop,
        lambda x: x + jax.pure_callback(np.sin, x[0, 0], x.sum()),
        lambda x: x + jax.random.normal(jax.random.fold_in(jax.random.key(0, impl="rbg"), len(x)), (3,)),
    ],
)
def test_what_vmap_would_change_runs_alone(function):
    given = [np.abs(x) * sign for x, sign in zip(examples(4, 6, 5), (1, -1, 1), strict=True)]
    assert_alike((ours := jaxops.ragged_map(function))(given), list(map(jax.jit(function), given)))
    assert "may act otherwise in a batch" in ours.explain()


def test_it_has_gradients():
    def loss(each):
        return lambda w: sum(y["pooled"].sum() for y in each(examples(3, 5), w=w))

    want = jax.jit(jax.grad(loss(lambda given, w: [encode(x, w) for x in given])))(W)
    assert_alike(jax.jit(jax.grad(loss(jaxops.ragged_map(encode))))(W), want)


def test_bad_arguments_are_named():
    ours = jaxops.ragged_map(encode)
    assert ours([]) == []
    with pytest.raises(TypeError, match="a list of examples, got ndarray"):
        ours(W)
    with pytest.raises(ValueError, match=r"their lengths are \[1, 2\]"):
        ours(examples(3, 4), [W])
