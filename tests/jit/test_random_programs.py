"""Seeded random programs give `jax.jit`'s answers and gradients, whatever the pass makes of their layouts."""

import math
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from tests.jit.checks import assert_agree, floats
from tests.kernels.cases import needs_kernels

pytestmark = [needs_kernels, pytest.mark.unoptimised]

SEEDS = range(int(os.environ.get("JAXOPS_TEST_SEEDS", 12)))


class Writer:
    """Each method adds a random operation. The same seed writes the same program again, with the weights it is given."""

    def __init__(self, seed, weights=None):
        self.rng, self.given, self.shapes, self.earlier = np.random.default_rng(seed), weights, [], []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def weight(self, *shape, fan=1):
        self.shapes.append(shape)
        return (jnp.zeros(shape) if self.given is None else self.given[len(self.shapes) - 1]) / math.sqrt(fan)

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def product(self, x):
        order = self.rng.permutation(x.ndim).tolist()
        summed, batch = order[: self.pick(1, 1, 2)], order[2 : self.pick(2, 2, 3)]
        sizes = [x.shape[axis] for axis in (*summed, *batch)] + self.pick([16], [24], [2, 9])[: 6 - x.ndim]
        places = self.rng.permutation(len(sizes)).tolist()
        w = self.weight(*(sizes[places.index(at)] for at in range(len(sizes))), fan=math.prod(sizes[: len(summed)]))
        numbers = (summed, places[: len(summed)]), (batch, places[len(summed) : len(summed) + len(batch)])
        return self.pick(lax.dot_general(x, w, numbers), lax.dot_general(w, x, [each[::-1] for each in numbers]))

    def convolution(self, x):
        if x.ndim not in (3, 4):
            return self.reshape(x)
        of_input, of_weights, of_result = (tuple(self.rng.permutation(x.ndim).tolist()) for _ in range(3))
        channels, sizes = x.shape[of_input[1]], [x.shape[axis] for axis in of_input[2:]]
        groups = self.pick(1, 1, 1, channels, math.gcd(channels, 2))
        kernel, strides, dilations, spread = (
            [self.pick(*options) for _ in sizes] for options in ((1, 3, 3, 2), (1, 1, 2), (1, 1, 2), (1, 1, 1, 1, 2))
        )
        pads = [(self.pick(0, 1, 2, -(size > 5)), max(self.pick(0, 1), 5 - size)) for size in sizes]
        shape = [groups * self.pick(1, 2) if groups > 2 else 16, channels // groups, *kernel]
        w = self.weight(*(shape[of_weights.index(at)] for at in range(x.ndim)), fan=math.prod(shape[1:]))
        numbers = lax.ConvDimensionNumbers(of_input, of_weights, of_result)
        return lax.conv_general_dilated(x, w, strides, pads, spread, dilations, numbers, groups)

    def transpose(self, x):
        return x.transpose(self.rng.permutation(x.ndim))

    def reshape(self, x):
        axis, shape = self.axis(x), list(x.shape)
        if x.ndim > 3 or (x.ndim == 3 and self.pick(False, True)):
            shape[max(axis, 1) - 1 : max(axis, 1) + 1] = [-1]
        else:
            shape[axis : axis + 1] = [math.gcd(shape[axis], self.pick(1, 2, 4, 3)), -1]
        return lax.reshape(x, x.reshape(shape).shape, self.pick(None, None, self.rng.permutation(x.ndim).tolist()))

    def arithmetic(self, x):
        alike = [each for each in self.earlier if each.shape == x.shape and each is not x]
        shape = self.pick([], [size if self.rng.random() < 0.4 else 1 for size in x.shape], x.shape[-1:])
        other = self.pick(0.5, self.weight(*shape), *alike[-2:])
        return self.pick(x + other, x * other, other - x, x / (2 + jnp.cos(other)))

    def activation(self, x):
        smooth = jax.nn.gelu, jax.nn.silu, jax.nn.elu, jnp.tanh, jax.nn.sigmoid, jax.nn.mish
        return self.pick(*smooth, jax.nn.relu6, jax.nn.leaky_relu, jax.nn.hard_swish, jnp.negative)(x)

    def attention(self, x):
        along, summed = self.rng.permutation(x.ndim)[:2]
        places = "abcdefghijkl"[: x.ndim]
        others, pairs = places.replace(places[along], "z"), places.replace(places[summed], "z")
        scores = jnp.einsum(f"{places},{others}->{pairs}", x, jnp.sin(x)) / x.shape[summed]
        rows, columns = (lax.broadcasted_iota(np.int32, scores.shape, axis) for axis in (along, summed))
        bias = self.weight(*(self.pick(1, size) for size in scores.shape))
        scores = self.pick(scores, scores + bias, jnp.where(columns <= rows, scores + bias, -1e30))
        return jnp.einsum(f"{pairs},{others}->{places}", jax.nn.softmax(scores, self.pick(summed, summed, along)), x)

    def loop(self, x):
        w = self.weight(x.shape[-1], x.shape[-1], fan=x.shape[-1])
        return lax.scan(lambda h, row: (jnp.tanh(h @ w + row), h), x[0], x, reverse=self.pick(False, True))[1]

    def statistic(self, x):
        axes = tuple({self.axis(x), self.pick(self.axis(x), x.ndim - 1)})
        scaled = jax.nn.standardize(x, axes, epsilon=0.5)
        summed = x.mean(axes[0]) if x.ndim > 2 else x
        rms = x * lax.rsqrt((x * x).mean(axes, keepdims=True) + 0.5) * self.weight(x.shape[-1])
        return self.pick(
            rms, scaled, jax.nn.softmax(x, axes), jax.nn.log_softmax(x, axes), summed, x * x.mean(axes, keepdims=True)
        )

    def move(self, x):
        axis = self.axis(x)
        size, widths = x.shape[axis], [(1, 2) if at == axis else (0, 0) for at in range(x.ndim)]
        window = [self.pick(1, 1, 2) for _ in x.shape]
        return self.pick(
            jnp.flip(x, axis),
            jnp.pad(x, widths),
            jnp.concatenate([x, jnp.sin(x)], axis),
            lax.slice_in_dim(x, size // 3, size, self.pick(1, 2), axis),
            lax.dynamic_slice_in_dim(x, jnp.int32(1), max(size - 1, 1), axis),
            jnp.take(x, jnp.array([0, size - 1, 0]), axis, mode="clip"),
            jnp.repeat(x, 2, axis),
            jnp.cumsum(x, axis) / size,
            jnp.where(lax.broadcasted_iota(np.int32, x.shape, axis) < size // 2, x, 1),
            jnp.tile(x, window),
            jnp.stack(jnp.split(x, math.gcd(size, 2), axis), self.axis(x)) if x.ndim < 5 else x,
            x.at[0].set(x[-1]),
            lax.reduce_window(x, 0.0, lax.add, window, window, "SAME"),
        )

    def run(self, x):
        heavy = *[self.product, self.convolution] * 2, self.attention, self.loop
        light = self.transpose, self.reshape, self.statistic, self.move
        for at in range(9):
            self.earlier.append(x)
            y = self.pick(*heavy if at % 4 == 0 else (*light, self.arithmetic, self.arithmetic, self.activation))(x)
            x = y if 0 < y.size < 2**16 and y.ndim > 1 else x
        return x, self.pick(*self.earlier)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program(seed):
    rng = np.random.default_rng([seed, 1])
    x, writer = floats(rng, *rng.choice([1, 2, 6, 8, 12, 16, 17], rng.integers(3, 5))), Writer(seed)
    jax.eval_shape(writer.run, x)
    weights = [floats(rng, *shape) for shape in writer.shapes]

    def forward(weights, x):
        return Writer(seed, weights).run(x)

    def loss(weights, x):
        y, _ = forward(weights, x)
        return jnp.vdot(y, jnp.cos(jnp.arange(y.size, dtype=y.dtype)))

    def gradient(weights, x):
        return jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(jax.grad(loss, (0, 1))(weights, x)))])

    for function in (forward, gradient):
        with jax.enable_x64(True):  # in float32, XLA 0.10 itself gets a few of these programs wrong
            exact = jax.jit(function)(*jax.tree.map(np.float64, (weights, x)))
        assert_agree(jaxops.jit(function)(weights, x), jax.tree.map(np.float32, exact), 1e-4, least=0.01)
