"""A small network as ONNX Runtime's quantiser writes it, in each of its three styles."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import jaxops
import onnx_bridge
from tests.harness import (
    assert_same,
    explained,
    onnxruntime_outputs,
    parse,
    run,
    run_padded,
    with_constants,
    with_weights,
)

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
    (fast := jaxops.jit(fn))(params, feed)
    work = explained(fast)
    layers = [at for at, each in enumerate(work) if "conv" in each.kind]
    moves = [at for at, each in enumerate(work) if "transpose" in (each.kind, *each.steps)]
    assert moves[0] < layers[0] and not [at for at in moves if layers[0] < at < layers[-1]]


@pytest.mark.parametrize(
    ("product", "axis", "multiplies_codes"),
    [
        ("MatMul (a, b)", None, True),
        ("MatMul (a, b)", -1, True),
        ("MatMul (a, b)", 0, False),
        ("Gemm <transB = 1> (a, b, bias)", 0, True),
        ("Gemm <transB = 1> (a, b)", 1, False),
        ("Gemm <alpha = 2.0> (a, b, bias)", 1, False),
    ],
)
def test_a_product_of_dequantised_operands(rng, product, axis, multiplies_codes):
    model = parse(f"""g (uint8[n, 12] x) => (float[n, 12] y) {{
        a = DequantizeLinear (x, x_scale, x_zero)
        b = DequantizeLinear <axis = {axis or 0}> (w, w_scale, w_zero)
        y = {product}
    }}""")
    size = () if axis is None else 12
    model = with_weights(
        model,
        x_scale=np.array(0.02, np.float32),
        x_zero=np.array(7, np.uint8),
        w=rng.integers(-128, 128, (12, 12), np.int8),
        w_scale=rng.uniform(0.001, 0.01, size).astype(np.float32),
        w_zero=rng.integers(-5, 5, size, np.int8),
        bias=rng.normal(size=12).astype(np.float32),
    )
    feed, kinds = {"x": rng.integers(0, 256, (5, 12), np.uint8)}, set()
    outputs = run(model, feed, schedule=lambda workload: kinds.add(workload.kind))
    assert_same(outputs, onnxruntime_outputs(model, feed))
    assert ("quantized_matmul" in kinds) == multiplies_codes
