"""Nodes that compute the same are traced once, and those that only look alike stay apart."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.arithmetic import rounded
from jaxops._lower.program import Program


def primitives_checked(function, *arguments):
    traced = jax.make_jaxpr(function)(*arguments)
    again = jax.make_jaxpr(Program(traced).bind)(*arguments)
    assert again.out_avals == traced.out_avals
    for got, want in zip(Program(traced).bind(*arguments), function(*arguments), strict=True):
        assert np.asarray(got).tobytes() == np.asarray(want).tobytes()
    return [equation.primitive.name for equation in again.eqns]


def test_a_mask_that_is_made_twice():
    def function(x, size):
        return [jnp.where(jnp.arange(5) < size + 1, each, 0) for each in (x, -x)]

    names = primitives_checked(function, jnp.arange(5.0), jnp.int32(2))
    assert [names.count(each) for each in ("iota", "add", "lt", "select_n")] == [1, 1, 1, 2]


def test_other_literals_parameters_or_orders_make_other_nodes():
    def function(x, y):
        return [x * 0.0, x * -0.0, x[:2], x[1:3], x - y, y - x, x.astype(np.int8), x.astype(np.int32)]

    assert len(primitives_checked(function, jnp.arange(1.0, 5), jnp.ones(4))) == 8


def test_a_weak_type_stays_weak():
    primitives_checked(lambda x: [x + 1, x + np.float32(1)], jnp.asarray(2.0))


def test_a_rounded_product_is_not_replaced_by_a_plain_one():
    names = primitives_checked(lambda x: [x * x + x, rounded(x * x) + x], jnp.arange(3.0))
    assert names.count("jaxops_rounded") == 1
