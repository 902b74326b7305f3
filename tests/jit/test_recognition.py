"""What `jaxops.jit` finds in ordinary JAX code, and that the answer stays `jax.jit`'s."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.jit.checks import floats, kernels_checked
from tests.kernels.cases import needs_kernels

pytestmark = [needs_kernels, pytest.mark.unoptimised]

ACTIVATIONS = {
    "relu": (jax.nn.relu, "clamp"),
    "relu6": (jax.nn.relu6, "clamp"),
    "gelu": (functools.partial(jax.nn.gelu, approximate=False), "gelu"),
    "gelu by erf": (lambda x: x * (lax.erf(x / math.sqrt(2)) + 1) / 2, "gelu"),
    "gelu by tanh": (jax.nn.gelu, "gelu_tanh"),
    "gelu, factored": (lambda x: 0.5 * x * (1 + jnp.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "gelu_tanh"),
    "silu": (jax.nn.silu, "swish"),
    "quick gelu": (lambda x: x * jax.nn.sigmoid(1.702 * x), "swish"),
    "hard swish": (jax.nn.hard_swish, "gate, multiply"),
    "mish": (jax.nn.mish, "mish"),
    "elu": (jax.nn.elu, "elu"),
    "selu": (jax.nn.selu, "elu, multiply"),
    "leaky": (jax.nn.leaky_relu, "leaky"),
    "tanh": (jnp.tanh, "tanh"),
    "one less": (lambda x: 1 - jax.nn.sigmoid(x), "sigmoid, multiply, add"),
}
LOOK_ALIKES = {
    "another cubic": lambda x: 0.5 * x * (1 + jnp.tanh(0.79788456 * (x + 0.05 * x**3))),
    "another shift": lambda x: x * (2 + lax.erf(x / math.sqrt(2))),
    "a shifted gate": lambda x: x * jax.nn.sigmoid(x + 1),
    "a threshold": lambda x: jnp.where(x > 1, x, 0.1 * x),
    "the other branch": lambda x: jnp.where(x > 0, 0.1 * x, x),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_joins_its_layer(rng, name):
    activation, steps = ACTIVATIONS[name]
    operands = floats(rng, 9, 40), floats(rng, 40, 24) / 3, floats(rng, 24)
    assert kernels_checked(lambda x, w, b: activation(x @ w + b), *operands) == [f"matmul (native): add, {steps}"]


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_what_only_looks_like_an_activation_is_left_alone(rng, name):
    found = kernels_checked(lambda x, w: LOOK_ALIKES[name](x @ w), floats(rng, 9, 40), floats(rng, 40, 24) / 3)
    assert found[0] == "matmul (native)"


def by_moments(x, axes=-1):
    mean = x.mean(axes, keepdims=True)
    return x - mean, lax.rsqrt(jnp.maximum(0, (x * x).mean(axes, keepdims=True) - mean**2) + 1e-3)


def in_groups(x, scale):
    centred, factor = by_moments(x.reshape(*x.shape[:-1], 4, -1), (1, 3))
    return (centred * factor).reshape(x.shape) * scale


NORMALIZATIONS = {
    "by moments": (lambda x, scale: (pair := by_moments(x))[0] * (pair[1] * scale), "normalize"),
    "by variance": (
        lambda x, s: (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1) * s,
        "normalize",
    ),
    "standardize": (lambda x, scale: jax.nn.standardize(x) * scale, "normalize"),
    "rms": (lambda x, scale: scale * (x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)), "normalize"),
    "rms over places": (lambda x, scale: x * lax.rsqrt(jnp.mean(x**2, 1, keepdims=True) + 1e-6), None),
    "groups": (in_groups, "normalize_groups"),
    "instances": (lambda x, scale: jnp.multiply(*by_moments(x, 1)) * scale, "normalize_groups"),
    "unbiased": (lambda x, s: (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, ddof=1, keepdims=True) + 1), None),
    "across": (lambda x, s: x * lax.rsqrt(jnp.mean(x**2, -1)[:, None, :] + 1), None),
}


@pytest.mark.parametrize("name", NORMALIZATIONS)
def test_a_normalisation(rng, name):
    normalize, kind = NORMALIZATIONS[name]
    operands = floats(rng, 2, 32, 16), floats(rng, 16, 32), floats(rng, 32)
    found = kernels_checked(lambda x, w, scale: normalize(x @ w, scale), *operands)
    assert found[1:] == [f"{kind} (native): multiply"] if kind else not any("normalize" in each for each in found)


def attend(q, k, v, bias=None, mask=None, low=-1e30):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4
    scores = scores if bias is None else scores + bias
    scores = scores if mask is None else jnp.where(mask, scores, low)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def heads_first(q, k, v, **_):
    q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
    return jax.nn.softmax(q @ k.mT * 0.3) @ v


ATTENTIONS = {
    "plain": lambda q, k, v, **_: attend(q, k, v),
    "biased and masked": attend,
    "minus infinity": functools.partial(attend, low=-jnp.inf),
    "heads first": heads_first,
    "one head": lambda q, k, v, **_: jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0],
    "jax.nn": lambda q, k, v, **given: jax.nn.dot_product_attention(q, k, v, **given),
    "grouped": lambda q, k, v, bias, mask: jax.nn.dot_product_attention(
        q, k[:, :, :2], v[:, :, :2], bias, is_causal=True
    ),
    "mapped": lambda q, k, v, **_: jax.vmap(jax.vmap(lambda q, k, v: jax.nn.softmax(q @ k.T) @ v, 1, 1))(q, k, v),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(rng, name):
    """One row sees no key, and one hidden score is NaN."""
    mask = rng.random((2, 1, 12, 20)) < 0.7
    mask[0, 0, 3], mask[1, 0, 5, 7] = False, False
    q, k, v, bias = (
        floats(rng, 2, 12, 4, 16),
        floats(rng, 2, 20, 4, 16),
        floats(rng, 2, 20, 4, 16),
        floats(rng, 2, 4, 12, 20),
    )
    found = kernels_checked(ATTENTIONS[name], q, k, v, bias=bias.at[1, :, 5, 7].set(np.nan), mask=mask)
    assert found == ["attention (native)"]


def test_attention_weights_that_are_returned_are_computed(rng):
    def both(q, k, v):
        return (weights := jax.nn.softmax(q @ k.mT)), weights @ v

    found = kernels_checked(both, *(floats(rng, 3, 20, 16) for _ in range(3)))
    assert found == ["matmul (native)", "softmax (native)", "matmul (native)"]


@pytest.mark.parametrize(("combine", "start", "kernel"), [(lax.max, -np.inf, "maximum"), (lax.add, 0.0, "sum")])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_pool_after_a_convolution(rng, combine, start, kernel, layout):
    def network(x, w):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=(layout, "HWIO", layout))
        window, strides = ([size if axis in "HW" else 1 for axis in layout] for size in (3, 2))
        return lax.reduce_window(jax.nn.relu(y), start, combine, window, strides, "SAME")

    found = kernels_checked(network, floats(rng, 2, 9, 9, 9), floats(rng, 3, 3, 9, 16))
    assert found == ["conv (native): clamp", f"pool ({kernel})"]


def test_a_backward_pass_has_kernels_too(rng):
    def loss(w, x):
        y = lax.conv_general_dilated(x, w[0], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jnp.sin(y @ w[1]).sum()

    weights = floats(rng, 3, 3, 8, 16) / 8, floats(rng, 16, 24) / 4
    found = kernels_checked(jax.grad(loss, (0, 1)), weights, floats(rng, 2, 12, 12, 8))
    kinds = sorted(each.split()[0] for each in found)
    assert kinds == ["conv", "conv_gradient", "conv_transpose", "matmul", "matmul", "matmul"]


@pytest.mark.parametrize("loop", ["scan", "while", "cond", "checkpoint"])
def test_weights_are_packed_once_inside_control_flow(rng, loop):
    def layer(x, w):
        return jnp.tanh(x @ w)

    def function(x, w, count):
        if loop == "scan":
            return lax.scan(lambda state, row: (layer(state + row, w), state[0]), x, jnp.stack([x, -x]), reverse=True)
        if loop == "while":
            return lax.fori_loop(0, count, lambda _, state: layer(state, w), x)
        return lax.cond(count > 1, lambda: layer(x, w), lambda: x) if loop == "cond" else jax.checkpoint(layer)(x, w)

    found = kernels_checked(function, floats(rng, 8, 40), floats(rng, 40, 40) / 6, 3, packed=1)
    assert "matmul (native): tanh" in found


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("groups", [2, 4, 24])
def test_the_gradients_of_a_grouped_convolution(rng, groups, stride):
    """JAX regroups the weights with a reshape that transposes too."""

    def loss(x, w):
        numbers = "NHWC", "HWIO", "NHWC"
        return jnp.sin(lax.conv_general_dilated(x, w, [stride] * 2, "SAME", None, None, numbers, groups)).sum()

    assert kernels_checked(jax.grad(loss, (0, 1)), floats(rng, 2, 9, 9, 24), floats(rng, 3, 3, 24 // groups, 48) / 8)


@pytest.mark.parametrize(("rows", "kernels"), [(16, []), (256, ["matmul (native)"])])
def test_a_small_product_of_changing_operands_is_left_to_xla(rng, monkeypatch, rows, kernels):
    monkeypatch.undo()
    assert kernels_checked(lambda x, w: jnp.cos(x) @ jnp.sin(w), floats(rng, rows, 64), floats(rng, 64, 64)) == kernels


def test_a_training_step_does_not_pack_its_batch(rng):
    step = jax.grad(lambda w, x: jnp.sin(x @ w).sum())
    assert kernels_checked(step, floats(rng, 48, 32), floats(rng, 64, 48), packed=0)


def test_a_product_that_has_only_batch_axes_left(rng):
    def dots(a, b):
        return lax.dot_general(a, b, (([2], [2]), ([0, 1], [0, 1]))).T

    assert not kernels_checked(dots, floats(rng, 4, 5, 64), floats(rng, 4, 5, 64))


def test_a_batch_of_loops_that_end_apart(rng):
    w = floats(rng, 64, 64) / 16
    shrink = jax.vmap(lambda x: jax.lax.while_loop(lambda a: jnp.abs(a).sum() > 1, lambda a: a @ w, x))
    assert kernels_checked(shrink, floats(rng, 8, 64) * jnp.arange(8)[:, None] ** 2.0) == ["matmul (native)"]
