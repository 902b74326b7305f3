import jax
import numpy as np
import pytest

import onnx_bridge
from tests.harness import assert_same, onnxruntime_outputs, parse

pytestmark = pytest.mark.unoptimised


def gradients(text, **feed):
    """Of the sum of all outputs, which must be what they are without any guard."""
    model, feed = parse(text), {name: np.asarray(x, np.float32) for name, x in feed.items()}
    fn, params = onnx_bridge.to_jax(model)

    def total(feed):
        outputs = list(fn(params, feed).values())
        return sum(y.sum() for y in outputs), outputs

    gradient, outputs = jax.jit(jax.grad(total, has_aux=True))(feed)
    assert_same(outputs, onnxruntime_outputs(model, feed))
    return gradient


def test_a_branch_that_is_not_chosen_adds_nothing():
    text = """g (float[3] x, float w) => (y) <float zero = {0}> {
        root = Sqrt(x)
        scaled = Mul(root, w)
        positive = Greater(x, zero)
        y = Where(positive, scaled, x)
    }"""
    gradient = gradients(text, x=[-1, 0, 4], w=3)
    assert_same([gradient["x"], gradient["w"]], [np.float32([1, 1, 0.75]), np.float32(2)])


def test_nested_branches_with_a_condition_that_broadcasts():
    text = """g (float[2] x, float[2, 1] d) => (y) <float zero = {0}> {
        log = Log(x)
        positive = Greater(x, zero)
        safe = Where(positive, log, zero)
        ratio = Div(safe, d)
        none = Equal(d, zero)
        y = Where(none, zero, ratio)
    }"""
    gradient = gradients(text, x=[0, 4], d=[[0], [2]])
    assert_same([gradient["x"], gradient["d"]], [np.float32([0, 1 / 8]), np.float32([[0], [-np.log(4) / 4]])])


def test_a_value_that_is_used_elsewhere_keeps_its_whole_gradient():
    text = """g (float[2] x) => (y, z) <float two = {2}> {
        root = Sqrt(x)
        large = Greater(x, two)
        y = Where(large, root, two)
        z = Neg(root)
    }"""
    assert_same(gradients(text, x=[1, 4])["x"], np.float32([-0.5, 0]))


def test_shape_arithmetic_stays_on_the_host():
    text = """g (float[4] x) => (y) <int64[2] divisors = {2, 2}, int64 one = {1}> {
        size = Shape(x)
        halves = Div(size, divisors)
        large = Greater(size, one)
        shape = Where(large, halves, size)
        y = Reshape(x, shape)
    }"""
    assert_same(gradients(text, x=[1, 2, 3, 4])["x"], np.ones(4, np.float32))


def test_a_computed_bound_stays_a_scalar():
    text = """g (float[3] x, float w) => (y) <float zero = {0}> {
        low = Sqrt(w)
        log = Log(x)
        clipped = Clip(log, low)
        positive = Greater(x, zero)
        y = Where(positive, clipped, zero)
    }"""
    gradient = gradients(text, x=[0, 1, 100], w=4)
    assert_same([gradient["x"], gradient["w"]], [np.float32([0, 0, 0.01]), np.float32(0.25)])


def test_a_slope_that_is_learned_meets_a_constant_input():
    text = """g (float[2, 1] x, float[1] w) => (y) <float zero = {0}, float[3] c = {-1, 2, -3}> {
        slope = Sqrt(w)
        leaky = PRelu(c, slope)
        positive = Greater(x, zero)
        y = Where(positive, leaky, zero)
    }"""
    assert_same(gradients(text, x=[[1], [-1]], w=[4])["w"], np.float32([-1]))
