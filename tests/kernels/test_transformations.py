"""JAX's transformations of an operator give the same with our kernels as with XLA's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.kernels.cases import floats, needs_kernels

pytestmark = [needs_kernels, pytest.mark.unoptimised]

OPERATORS = {
    "dense": (jaxops.matmul, (4, 40, 24), (24, 33)),
    "batched": (jaxops.matmul, (4, 17, 24), (4, 24, 20)),
    "winograd": (functools.partial(jaxops.conv, pads=1), (4, 16, 12, 13), (18, 16, 3, 3), (18,)),
    "strided": (functools.partial(jaxops.conv, strides=2, pads=(2, 0, 1, 1)), (4, 3, 12, 13), (18, 3, 5, 3)),
    "dilated": (functools.partial(jaxops.conv, dilations=2, pads=(5, 1)), (4, 5, 20), (7, 5, 3)),
    "pointwise": (jaxops.conv, (4, 16, 6, 6), (18, 16, 1, 1)),
    "skipping": (functools.partial(jaxops.conv, strides=(2, 3)), (4, 16, 6, 8), (18, 16, 1, 1)),
    "depthwise": (functools.partial(jaxops.conv, groups=16), (4, 16, 8, 9), (16, 1, 3, 3)),
    "transposed": (functools.partial(jaxops.conv_transpose, strides=2), (4, 8, 20), (8, 16, 4)),
    "attention": (functools.partial(jaxops.attention, causal=True), (4, 2, 20, 16), (4, 1, 20, 16), (4, 1, 20, 16)),
    "layer_norm": (jaxops.layer_norm, (4, 40, 32), (32,), (32,)),
}


def gradients(function):
    def loss(*operands):
        y = function(*operands)
        return jnp.vdot(y, jnp.cos(jnp.arange(y.size, dtype=y.dtype)))

    return lambda *operands: jax.grad(loss, range(len(operands)))(*operands)


def tangent(function):
    return lambda *operands: jax.jvp(function, operands, tuple(map(jnp.sin, operands)))


def mapped(function):
    return lambda *operands: jax.vmap(function)(*(jnp.stack([x, jnp.sin(x)]) for x in operands))


def second_derivatives(function):
    return tangent(gradients(function))


def per_example_gradients(function):
    return mapped(gradients(function))


def assert_same_as_xla(function, operands):
    with jaxops.use_instructions("none"):
        expected = jax.jit(function)(*operands)
    for got, want in zip(*map(jax.tree.leaves, (jax.jit(function)(*operands), expected)), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=3e-5 * np.abs(want).max(), strict=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_derivatives_and_vmap(rng, name):
    function, *shapes = OPERATORS[name]
    operands = [floats(rng, *shape) for shape in shapes]
    assert "@jaxops_" in jax.jit(function).lower(*operands).as_text()
    transformations = [gradients, tangent, mapped] + [second_derivatives, per_example_gradients] * (
        name in ("dense", "strided")
    )
    assert_same_as_xla(lambda *given: [each(function)(*given) for each in transformations], operands)


@pytest.mark.parametrize("name", ["dense", "winograd", "layer_norm"])
def test_meshes_and_exports(rng, name):
    function, *shapes = OPERATORS[name]
    x, *others = [floats(rng, *shape) for shape in shapes]
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("batch",))

    def layer(x):
        return function(x, *others)

    exported = jax.export.export(jax.jit(layer), platforms=["cpu"])(x)
    assert "@jaxops_" not in exported.mlir_module()
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))
    by_shards = jax.shard_map(layer, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    expected = layer(x)
    for result in (exported.call(x), jax.jit(layer)(split), jax.jit(by_shards)(split)):
        np.testing.assert_allclose(result, expected, rtol=0, atol=3e-5 * np.abs(expected).max())
