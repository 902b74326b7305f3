"""A small network as ONNX Runtime's quantiser writes it, in each of its three styles."""

import jax
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import onnx_bridge
from tests.harness import assert_same, onnxruntime_outputs, parse, run_padded, with_constants

NETWORK = """g (float[n, 3, h, w] x, float[8, 3, 3, 3] w1, float[8] b1, float[8, 1, 3, 3] w2, float[4, 16, 1, 1] w3,
               float[5, 4] w4, float[5] b4) => (float[n, 5] y) {
    c1 = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
    r1 = LeakyRelu (c1)
    c2 = Conv <pads = [1, 1, 1, 1], group = 8> (r1, w2)
    gate = Sigmoid (c2)
    gated = Mul (gate, r1)
    sum = Add (gated, c1)
    both = Concat <axis = 1> (sum, c2)
    peaks = MaxPool <kernel_shape = [2, 2]> (both)
    c3 = Conv (peaks, w3)
    mean = GlobalAveragePool (c3)
    flat = Flatten (mean)
    y = Gemm <transB = 1> (flat, w4, b4)
}"""


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def transposes(jaxpr):
    """The shapes that are transposed, in nested calls too."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "transpose":
            yield equation.invars[0].aval.shape
        for inner in equation.params.values():
            yield from transposes(inner) if hasattr(inner, "eqns") else ()


@pytest.mark.parametrize("style", ["dynamic", "QDQ", "QOperator"])
def test_a_quantised_network_matches_and_stays_channels_last(style, tmp_path):
    rng, model = np.random.default_rng(0), parse(NETWORK, opset=17)
    del model.opset_import[1:]
    shapes = {each.name: [dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in model.graph.input}
    feed = {
        name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in (shapes | {"x": (2, 3, 11, 13)}).items()
    }
    model, feed = with_constants(model, feed, set(feed) - {"x"})
    source, target, unsigned = tmp_path / "float.onnx", tmp_path / "quantised.onnx", quantization.QuantType.QUInt8
    onnx.save(model, source)
    if style == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=unsigned)
    else:
        options = {"activation_type": unsigned, "per_channel": True, "reduce_range": True}
        quantization.quantize_static(source, target, Samples(feed), quantization.QuantFormat[style], **options)
    model = onnx.load(target)
    assert_same(run_padded(model, feed, ["n", "h", "w"]), onnxruntime_outputs(model, feed))
    fn, params = onnx_bridge.to_jax(model)
    images = [shape for shape in transposes(jax.make_jaxpr(fn)(params, feed)) if {10, 11} & set(shape)]
    assert images == [feed["x"].shape]
