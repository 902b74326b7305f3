import jax
import numpy as np
import pytest

from onnx_bridge._api.imported import Imported
from onnx_bridge._loading.files import read_model
from onnx_bridge._passes.conv_folding import fold_into_convolutions
from onnx_bridge._tracing.evaluator import device_value, evaluate
from onnx_bridge._tracing.trace import Trace
from onnx_bridge._tracing.weights import Weights
from tests.harness import assert_same, onnxruntime_outputs, parse, with_constants

SHAPES = {"w": (4, 2, 2, 2), "c": (4,), "each": (4, 1, 1), "one": (), "row": (4,)}
BROADCAST = "jaxops::BroadcastTo"


@pytest.mark.parametrize(
    ("body", "x_shape", "remaining"),
    [
        (
            "a = Conv<group=2>(x, w) b = BatchNormalization(a, c, c, c, c) d = Mul(each, b) y = Sub(one, d)",
            (1, 4, 5, 5),
            ["Conv"],
        ),
        ("a = ConvTranspose<group=2>(x, w, c) b = Div(a, each) y = Add(b, each)", (1, 4, 3, 3), ["ConvTranspose"]),
        ("a = Mul(x, one) b = Add(a, one) y = Conv<group=2>(b, w, c)", (1, 4, 5, 5), ["Mul", "Add", "Conv"]),
        ("a = Add(x, one) b = Mul(a, one) y = Conv<group=2, pads=[1, 0, 0, 0]>(b, w)", (1, 4, 5, 5), ["Add", "Conv"]),
        (
            "a = Add(x, one) b = Mul(a, each) y = ConvTranspose<group=2>(b, w)",
            (1, 4, 3, 3),
            ["Add", BROADCAST, "ConvTranspose"],
        ),
        ("a = Sub(x, each) b = Div(a, each) y = Conv<group=2>(b, w)", (2, 1, 5, 5), ["Sub", BROADCAST, "Conv"]),
        ("a = Conv<group=2>(x, w) y = Mul(a, row)", (1, 4, 5, 5), ["Conv", "Mul"]),
        ("a = Conv<group=2>(x, w) y = Div(each, a)", (1, 4, 5, 5), ["Conv", "Div"]),
        ("a = Conv<group=2>(x, w) b = Mul(a, one) y = Add(a, b)", (1, 4, 5, 5), ["Conv", "Mul", "Add"]),
    ],
)
def test_folding_keeps_the_answer(rng, body, x_shape, remaining):
    feed = {name: rng.uniform(0.5, 2, shape).astype(np.float32) for name, shape in {"x": x_shape, **SHAPES}.items()}
    inputs = ", ".join(f"float{list(value.shape) or ''} {name}" for name, value in feed.items())
    proto, feed = with_constants(parse(f"folding ({inputs}) => (y) {{ {body} }}"), feed, SHAPES)
    model = Imported(read_model(proto)).model
    fold_into_convolutions(model)
    assert [node.kind for node in model.graph.nodes] == remaining

    @jax.jit
    def folded(x):
        values = {**model.constants, "x": x}
        with Trace(Weights()).active():
            evaluate(model.graph.nodes, values)
            return device_value([values[name] for name in model.graph.outputs])

    assert_same(folded(feed["x"]), onnxruntime_outputs(proto, feed))


def test_weights_that_would_overflow_stay_unfolded():
    proto = parse("""
        big (float[1, 1, 2] x) => (y) <float[1, 1, 1] w = {1e30}, float scale = {1e30}> {
            a = Conv(x, w)
            y = Mul(a, scale)
        }""")
    model = Imported(read_model(proto)).model
    fold_into_convolutions(model)
    assert [node.kind for node in model.graph.nodes] == ["Conv", "Mul"]
