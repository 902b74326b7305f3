"""Elementwise functions of 8-bit codes become tables, which give what the nodes give."""

import numpy as np
import pytest

from onnx_bridge._api.imported import Imported
from onnx_bridge._loading.files import read_model
from onnx_bridge._passes import optimize
from tests.harness import assert_same, compilations, parse, run, run_padded, with_constants

FUNCTIONS = {
    "sigmoid": "f = Sigmoid(a)",
    "requantising": "f = Identity(a)",
    "swish": "s = Sigmoid(a)  q = QuantizeLinear(s, fine, out)  g = DequantizeLinear(q, fine, out)  f = Mul(a, g)",
    "with a coded constant": "c = DequantizeLinear(out, fine, out)  m = Abs(a)  s = Sub(m, c)  k = Clip(s, c)  two = Constant <value_float = 2.0> ()  f = Pow(k, two)",
    "not finite": "n = Neg(a)  l = Log(n)  f = Div(l, a)",
}


def kinds(proto):
    optimize(model := Imported(read_model(proto)).model)
    return [node.kind for node in model.graph.nodes]


def coded(body, source, target, more=""):
    """The parameters are inputs, so that nothing is tabulated until they are made constants."""
    model = parse(f"""g ({source}[n] x, float scale, float fine, {source} zero, {target} out{more}) => (y) {{
        a = DequantizeLinear(x, scale, zero)  {body}  y = QuantizeLinear(f, fine, out) }}""")
    feed = {"scale": np.float32(0.043), "fine": np.float32(0.021), "zero": np.array(100, source)}
    feed |= {"out": np.array(9, target), "x": np.arange(259).astype(source)}
    return model, {name: np.asarray(x) for name, x in feed.items()}


@pytest.mark.parametrize(("source", "target"), [("uint8", "int8"), ("int8", "uint8")])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_table_gives_what_the_nodes_give(name, source, target):
    model, feed = coded(FUNCTIONS[name], source, target)
    expected, (fixed, rest) = run(model, feed), with_constants(model, feed, set(feed) - {"x"})
    assert kinds(fixed) == ["jaxops::LookUpCodes"]
    assert len(set(expected[0])) > 20
    assert_same([run(fixed, rest), run_padded(fixed, rest, ["n"])], [expected] * 2)


@pytest.mark.parametrize(
    ("body", "other"),
    [
        ("b = DequantizeLinear(other, scale, zero)  f = Mul(a, b)", np.arange(259).astype(np.uint8)),
        ("f = Mul(a, other)", np.linspace(0, 1, 259, dtype=np.float32)),
        ("f = Softmax(a)", np.float32([0])),
    ],
)
def test_what_depends_on_more_than_one_code_gets_no_table(body, other):
    is_codes = other.dtype == np.uint8
    model, feed = coded(body, "uint8", "uint8", f", {'uint8' if is_codes else 'float'}[m] other")
    feed["other"] = other
    fixed, rest = with_constants(model, feed, set(feed) - {"x", "other" * is_codes})
    assert "jaxops::LookUpCodes" not in kinds(fixed)
    assert_same(run(fixed, rest), run(model, feed))


def test_a_function_that_repeats_with_other_constants_compiles_once():
    constants = ", ".join(f"float s{at} = {{{0.01 * (at + 1)}}}" for at in range(5))
    layers = [
        f"a{at} = DequantizeLinear(x, s{at}, zero)  t{at} = Tanh(a{at})  y{at} = QuantizeLinear(t{at}, s{at}, zero)"
        for at in range(5)
    ]
    model = parse(f"g (uint8[n] x) => (y0, y1, y2, y3, y4) <{constants}, uint8 zero = {{7}}> {{ {' '.join(layers)} }}")
    with compilations() as events:
        assert kinds(model) == ["jaxops::LookUpCodes"] * 5
    assert len(events) == 1
    x = np.arange(256, dtype=np.uint8)
    for at, y in enumerate(run(model, {"x": x})):
        scale = 0.01 * (at + 1)
        np.testing.assert_allclose(y, np.clip(np.tanh((x - 7.0) * scale) / scale + 7, 0, 255), atol=0.501)
