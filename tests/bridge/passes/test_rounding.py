"""What passes and XLA may change: rounding, by no more than the graph's own could, and never a number into NaN."""

import jax
import numpy as np
import pytest

import onnx_bridge
from tests.bridge.passes.test_recognition import graph, kinds
from tests.harness import assert_same, check_gradient, check_lowers, onnxruntime_outputs, run, run_padded, single

LEAST = float(np.finfo(np.float32).min)
PIXELS = np.arange(3, 256, dtype=np.float32)
TIMES = np.float32(1.7e9) + 128 * np.arange(40, dtype=np.float32)


def every_way(model, feed):
    fn, params = onnx_bridge.to_jax(model)
    yield run(model, feed)[0]
    yield run_padded(model, feed)[0]
    yield jax.jit(lambda feed: fn(params, feed))(feed)["y"]


@pytest.mark.parametrize(
    "body",
    [
        "q = Mul(x, s) m = ReduceMin(q) y = Sub(q, m)",
        "u = Cast <to = 2> (x) f = Cast <to = 1> (u) q = Mul(f, s) m = ReduceMin(q) y = Sub(q, m)",
        "u = Cast <to = 2> (x) q = DequantizeLinear(u, s) m = ReduceMin(q) y = Sub(q, m)",
        "q = Mul(x, s) m = ReduceMin(q) n = Neg(m) y = Add(q, n)",
        "q = Mul(x, s) y = Add(q, minus_one)",
        "q = Mul(x, s) p = Pow(q, two) m = ReduceMax(p) n = Neg(m) y = Sum(p, n)",
    ],
)
def test_a_product_is_rounded_before_it_is_added(body):
    model, feed = graph(body, {"x": PIXELS}, {"s": 1 / 255, "minus_one": -1.0, "two": 2.0})
    (expected,) = onnxruntime_outputs(model, feed)
    assert (expected == 0).sum() == 1
    for y in every_way(model, feed):
        np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    ("body", "x", "a", "b"),
    [
        ("p = Sub(x, a) y = Add(p, b)", TIMES, 1.7e9, 50.0),
        ("p = Add(a, x) y = Sub(p, b)", TIMES, -1.7e9, 50.0),
        ("y = Sum(x, a, b)", TIMES, -1.7e9, 50.0),
        ("p = Sub(x, a) y = Add(p, b)", TIMES, np.full(40, 1.7e9, np.float32), np.full(40, 50, np.float32)),
        ("p = Mul(x, a) y = Mul(p, b)", np.float32([0, 1e-30]), 1e30, 1e30),
        ("p = Div(x, a) y = Div(p, b)", np.float32([0, 1e30]), 1e30, 1e30),
    ],
)
def test_constants_stay_apart(body, x, a, b):
    model, feed = graph(body, {"x": x}, {"a": a, "b": b})
    for y in every_way(model, feed):
        np.testing.assert_array_equal(y, onnxruntime_outputs(model, feed)[0])


def test_guarded_arithmetic_keeps_signed_zeros_and_gradients():
    x = np.float32([-0.0, 0.0, -np.inf, 2])
    assert np.signbit(run(*single("Mul", x, np.float32(3)))[0]).tolist() == [True, False, True, False]
    model, feed = graph("p = Mul(x, x) e = Exp(p) d = Div(e, c) y = Sub(d, x)", {"x": PIXELS[:4] / 9}, {"c": 3.0})
    check_gradient(model, feed)
    check_lowers(model, feed)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("AveragePool", {"kernel_shape": [11, 11]}), ("GlobalAveragePool", {}), ("ReduceMean", {"axes": [2, 3]})],
)
def test_the_mean_of_equal_whole_numbers_is_that_number(op_type, attributes):
    x = np.broadcast_to(PIXELS[:, None, None, None], (len(PIXELS), 1, 11, 11))
    model, feed = single(op_type, x, opset=13, **attributes)
    for (y,) in (run(model, feed), run_padded(model, feed)):
        np.testing.assert_array_equal(y.ravel(), PIXELS)


@pytest.mark.parametrize(("offset", "spread"), [(5e6, 10.0), (1.0, 1e-6)])
def test_an_offset_is_removed_before_a_convolution(rng, offset, spread):
    x = (offset + spread * rng.standard_normal((2, 4, 30))).astype(np.float32)
    constants = {"m": offset, "s": spread, "w": rng.uniform(0, 2, (4, 4, 5)).astype(np.float32)}
    model, feed = graph("p = Sub(x, m) q = Div(p, s) y = Conv(q, w)", {"x": x}, constants)
    assert kinds(model) == ["Sub", "Conv"]
    assert_same(run(model, feed), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize(
    ("body", "x", "w", "s"),
    [
        ("p = Conv(x, w) y = Mul(p, s)", [1e10, 1e10], [1, -1], 1e30),
        ("p = Mul(x, s) y = Conv(p, w)", [1e35, 1e35], [1e-20, 1e-20], 1e-30),
    ],
)
def test_weights_are_not_scaled_out_of_range(body, x, w, s):
    model, feed = graph(body, {"x": np.float32([[x]])}, {"w": np.float32([[w]]), "s": s})
    assert_same(run(model, feed), onnxruntime_outputs(model, feed), atol=0)


def heads(rng, size=1.0):
    shapes = {"q": (1, 2, 5, 4), "k": (1, 2, 4, 5), "v": (1, 2, 5, 4)}
    return {name: (size * rng.standard_normal(shape)).astype(np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("first", ["Add(p, causal)", "Where(future, least, p)", "Identity(p)"])
@pytest.mark.parametrize(("low", "padding"), [(LEAST, 2), (LEAST, 5), (LEAST, 0), (-1e35, 2), (-np.inf, 2)])
def test_clearing_hidden_keys_survives_a_second_mask(rng, first, low, padding):
    future = np.triu(np.ones((5, 5), bool), 1)
    constants = {"future": future, "causal": np.float32(np.where(future, low, 0)), "least": LEAST, "zero": 0.0}
    body = f"""p = MatMul(q, k) e = {first} z = Where(pad, least, e) u = Softmax(z)
        w = Where(pad, zero, u) y = MatMul(w, v)"""
    model, feed = graph(body, heads(rng), constants | {"pad": np.arange(5) < padding})
    assert_same(run(model, feed), onnxruntime_outputs(model, feed))


def test_a_scale_that_prevents_overflow_stays_before_the_product(rng):
    body = "a = Mul(q, c) b = Mul(k, c) p = MatMul(a, b) u = Softmax(p) y = MatMul(u, v)"
    model, feed = graph(body, heads(rng, 1e20), {"c": 1e-20})
    assert "jaxops::Attention" in kinds(model)
    assert_same(run(model, feed), onnxruntime_outputs(model, feed))


def test_a_negative_scale_turns_the_scores_round(rng):
    model, feed = graph("p = MatMul(q, k) a = Mul(p, c) u = Softmax(a) y = MatMul(u, v)", heads(rng), {"c": -60.0})
    assert_same(run(model, feed), onnxruntime_outputs(model, feed), atol=1e-4)
