"""Graphs that count on NaN, infinity or subnormal numbers give their own answers."""

import jax
import ml_dtypes
import numpy as np
import pytest

import jaxops
import onnx_bridge
from tests.bridge.passes.test_recognition import graph, kinds
from tests.bridge.passes.test_rounding import every_way
from tests.harness import assert_same, onnxruntime_outputs, run, single

LEAST = float(np.finfo(np.float32).min)


def assert_as_onnxruntime(model, feed, atol=1e-5):
    (expected,) = onnxruntime_outputs(model, feed)
    for y in every_way(model, feed):
        assert_same(y, expected, atol=atol)
    return expected


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    ("steps", "low"),
    [
        ("u = Where(shown, s, low)", -np.inf),
        ("h = Not(shown) u = Where(h, low, s)", LEAST),
        ("w = Where(shown, s, low) u = Add(w, bias)", -1e30),
        ("a = Add(s, bias) u = Where(shown, a, low)", LEAST),
    ],
)
def test_a_key_that_where_hides_spoils_nothing(rng, steps, low, queries):
    q, k, v = (rng.standard_normal(shape, np.float32) for shape in [(3, 2, queries, 8), (3, 2, 8, 11), (3, 2, 11, 4)])
    mask = (rng.random((3, 1, queries, 11)) < 0.8).astype(np.float32)
    k[..., 8], k[..., 0, 9], k[..., 10], mask[..., 8:] = np.nan, np.inf, 1e36, 0
    mask[1, 0, 0] = 0  # a row that sees nothing
    mask[2, 0, 0, 8] = 1  # and one that sees a NaN, which a low bias does not hide
    bias = np.where(np.arange(11) == 8, np.float32(-1e31), rng.standard_normal(11, np.float32))
    body = f"shown = Cast <to = 9> (mask) s = MatMul(q, k) {steps} p = Softmax(u) y = MatMul(p, v)"
    model, feed = graph(body, {"q": q, "k": k, "v": v, "mask": mask}, {"low": float(low), "bias": bias})
    assert "jaxops::Attention" in kinds(model)
    expected = assert_as_onnxruntime(model, feed)
    assert np.isfinite(expected[0]).all()
    assert np.isnan(expected[2, :, 0]).all()
    with jaxops.use_instructions("none"):
        assert_same(run(model, feed), [expected])


@pytest.mark.parametrize(
    "body",
    [
        "m = Cast <to = 1> (c) y = Mul(x, m)",
        "m = CastLike(c, x) y = Mul(m, x)",
        "i = Cast <to = 7> (c) m = Cast <to = 1> (i) y = Mul(x, m)",
        "i = Cast <to = 2> (c) m = Cast <to = 1> (i) y = Mul(x, m)",
        "m = Where(c, one, zero) y = Mul(x, m)",
        "m = Cast <to = 10> (c) h = Cast <to = 10> (x) p = Mul(h, m) y = Cast <to = 1> (p)",
    ],
)
def test_infinity_times_a_mask_is_nan(body):
    feed = {"x": np.float32([np.inf, -np.inf, np.nan, 2, np.inf, 3]), "w": np.float32([0, 0, 0, 0, 1, 1])}
    model, feed = graph(f"c = Greater(w, zero) {body}", feed, {"zero": 0.0, "one": 1.0})
    assert np.isnan(assert_as_onnxruntime(model, feed)[:3]).all()


@pytest.mark.parametrize(
    "body",
    [
        "p = Add(x, e) y = Div(x, p)",
        "p = Max(x, e) y = Log(p)",
        "p = Clip(x, e) y = Log(p)",
        "c = Equal(x, zero) p = Where(c, e, x) y = Log(p)",
        "p = Sum(e, x) y = Sqrt(p)",
        "p = Sub(x, large) y = Reciprocal(p)",
        "p = Add(x, large) y = Div(x, p)",
        "p = Add(x, e) y = Div(small, p)",
        "t = CastLike(e, x) p = Add(x, t) y = Div(x, p)",
        "s = Shape(x) t = Expand(e, s) p = Max(x, t) y = Div(x, p)",
        "s = Shape(x) t = ConstantOfShape <value = float[1] {2e-38}> (s) p = Max(x, t) y = Div(x, p)",
        "t = Mul(small, small) p = Add(x, t) y = Div(x, p)",
        "t = Log(e) y = Add(x, t)",
        "t = Sqrt(e) y = Add(x, t)",
        "c = Less(x, e) y = Cast <to = 1> (c)",
        "p = Mul(x, small) y = Div(p, e)",
        "p = Div(x, small) y = Mul(e, p)",
    ],
)
def test_a_subnormal_constant_is_not_zero(body):
    constants = {"e": 1e-40, "large": 1e-38, "small": 1e-20, "zero": 0.0}
    model, feed = graph(body, {"x": np.float32([0, 1, 2])}, constants)
    for attribute in (each for node in model.graph.node for each in node.attribute if each.name == "value"):
        attribute.t.float_data[0] /= 100  # the text syntax cannot say a subnormal
    assert np.isfinite(assert_as_onnxruntime(model, feed, atol=0)).all()


@pytest.mark.parametrize(("dtype", "tiny"), [(np.float64, 1e-320), (ml_dtypes.bfloat16, 1e-39), (np.float16, 1e-7)])
def test_subnormal_guards_of_other_types(dtype, tiny):
    x, tiny = np.array([0, 1], dtype), np.array(tiny, dtype)
    model, feed = graph("p = Max(x, e) y = Log(p)", {"x": x}, {"e": tiny})
    model.graph.input[0].type.tensor_type.elem_type = model.graph.initializer[0].data_type
    assert_same(run(model, feed), [np.log([float(tiny), 1]).astype(dtype)], rtol=1e-2)


def test_a_subnormal_epsilon_still_guards():
    x = np.float32([[0, 0, 0, 0], [1, 2, 3, 4]])
    model, feed = single("LayerNormalization", x, np.ones(4, np.float32), epsilon=1e-40)
    assert_same(run(model, feed), [np.float32([[0] * 4, (x[1] - 2.5) / x[1].std()])])


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("p = Softmax(x) y = Log(p)", 20),
        ("p = Softmax(x) y = Log(p)", 11),
        ("t = Transpose(x) p = Softmax <axis = 0> (t) q = Transpose(p) y = Log(q)", 20),
    ],
)
def test_the_logarithm_of_a_softmax_is_finite_until_float32_ends(body, opset):
    x = np.float32([[0] * 30 + [-80, -87, -100, -110, -1e9, -np.inf]])
    expected = np.where(x < -104, -np.inf, x - np.log(np.float32(30)))
    for y in every_way(*graph(body, {"x": x}, opset=opset)):
        assert_same(y, expected)


def test_the_slopes_of_a_polynomial_at_zero():
    model, _ = graph("y = Pow(x, n)", {"x": np.float32([0]), "n": np.float32([0])})
    fn, params = onnx_bridge.to_jax(model)
    powers = np.float32([0, 1, 2, 3])

    def polynomial(x, n=powers):
        return fn(params, {"x": x[None], "n": n})["y"] @ np.float32([3, 2, 0.5, 7])

    zero, two = np.zeros((), np.float32), np.full((), 2, np.float32)
    assert jax.grad(polynomial)(zero) == 2
    assert jax.grad(jax.grad(polynomial))(zero) == 1
    assert jax.grad(polynomial)(-two) == 84
    assert_same(jax.grad(polynomial, 1)(two, powers), np.float32([3, 4, 2, 56]) * np.log(two))
