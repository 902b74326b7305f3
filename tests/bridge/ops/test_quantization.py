import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import onnx_bridge
from onnx_bridge._ops._gguf import FORMATS, decode_gguf
from tests.harness import (
    assert_same,
    check,
    check_lowers,
    parse,
    reference_outputs,
    run,
    run_padded,
    single,
    with_constants,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def codes(rng, dtype, *shape):
    return rng.integers(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max + 1, shape).astype(dtype)


def scales(rng, *shape, around=0.05):
    return rng.uniform(around / 2, around * 2, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes", "vary"),
    [
        (np.int8, (1,), {"opset": 10}, ["x0[0]", "x0[1]", "x0[2]"]),
        (np.uint16, (5,), {"axis": -2}, ["x0[0]", "x0[1]", "x1[0]", "x2[0]"]),
        (ml_dtypes.int4, (3, 5, 3), {"axis": 2, "block_size": 3}, ["x0[0]", "x1[0]", "x2[0]"]),
    ],
)
def test_quantize_and_dequantize(rng, dtype, shape, attributes, vary):
    x, scale, zero = rng.normal(0, 2, (3, 5, 7)).astype(np.float32), scales(rng, *shape), codes(rng, dtype, *shape)
    attributes = {"opset": 21, **attributes}
    check(*single("QuantizeLinear", x, scale, zero, **attributes), reference_outputs, vary=vary)
    attributes["opset"] = 21
    model, feed = single("DequantizeLinear", codes(rng, dtype, *x.shape), scale, zero, **attributes)
    assert_same(run_padded(model, feed, vary), reference_outputs(model, feed))


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float6_e3m2fn])
def test_float_codes(rng, dtype):
    x = (rng.normal(0, 1, (2, 40)) * 10 ** rng.uniform(-3, 3, 40)).astype(np.float32)
    parameters = scales(rng, 2), np.zeros(2, dtype)
    model, feed = single("QuantizeLinear", x, *parameters, axis=0, opset=28)
    (expected,) = reference_outputs(model, feed)
    assert_same(run(model, feed), [expected], 0, 0)
    model, feed = single("DequantizeLinear", expected, *parameters, axis=0, opset=28)
    assert_same(run(model, feed), [expected.astype(np.float32) * parameters[0][:, None]], 0, 0)


def test_the_precision_of_the_division():
    # 1000 / 0.3 in float16 is 3332.8, which that type rounds to 3332.
    inputs = np.float16([1000]), np.float16(0.3), np.int16(0)
    check(*single("QuantizeLinear", *inputs, opset=21))
    assert_same(run(*single("QuantizeLinear", *inputs, opset=23)), [np.int16([3332])])
    assert_same(run(*single("QuantizeLinear", *inputs, opset=23, precision=TensorProto.FLOAT)), [np.int16([3333])])


def test_scales_follow_a_waiting_transpose(rng):
    model = parse("""g (float[a, b, c] x, float[3] s, uint8[3] z) => (float[] y, uint8[] d, float e, uint8 f) {
        t = Transpose <perm = [2, 0, 1]> (x)
        q = QuantizeLinear (t, s, z)
        y = DequantizeLinear (q, s, z)
        d, e, f = DynamicQuantizeLinear (t)
    }""")
    feed = {"x": rng.uniform(1, 4, (3, 5, 6)).astype(np.float32), "s": scales(rng, 3), "z": codes(rng, np.uint8, 3)}
    check(model, feed, weights=["s", "z"], vary=["b", "c"])


@pytest.mark.parametrize("lowering", ["int8", "native", "float32"])
def test_matmul_integer_with_constant_weights_is_exact(rng, lowering):
    a, b = rng.integers(0, 4, (2, 3, 2501)).astype(np.uint8), rng.integers(200, 256, (2501, 5)).astype(np.uint8)
    a_zero, b_zero = np.uint8(251), codes(rng, np.uint8, 5)
    model, feed = with_constants(*single("MatMulInteger", a, b, a_zero, b_zero), ["x1", "x3"])
    asked = []
    result = run(model, feed, schedule=lambda workload: asked.append(workload.kind) or lowering)
    assert set(asked) - {"compiler", "batch"} == {"quantized_matmul"}
    assert_same(result, [(a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)])


@pytest.mark.parametrize(("a_shape", "b_shape"), [((2, 3, 5), (2, 5, 6)), ((5,), (5, 6))])
def test_matmul_integer_ignores_padding_in_the_sum(rng, a_shape, b_shape):
    inputs = codes(rng, np.int8, *a_shape), codes(rng, np.uint8, *b_shape), np.int8(-7), np.uint8(9)
    model, feed = single("MatMulInteger", *inputs)
    vary = [f"x{at}[{axis}]" for at in range(2) for axis in range(inputs[at].ndim)]
    assert_same(run_padded(model, feed, vary), reference_outputs(model, feed))


def test_qlinear_matmul_by_row_and_column(rng):
    a = codes(rng, np.uint8, 2, 4, 9), scales(rng, 4, 1), codes(rng, np.uint8, 4, 1)
    b = codes(rng, np.int8, 9, 3), scales(rng, 3), codes(rng, np.int8, 3)
    model, feed = single("QLinearMatMul", *a, *b, np.float32(2), np.int8(3))
    check(model, feed, reference_outputs, weights=list(feed)[1:], vary=["x0[0]"])
    check_lowers(model, feed)


def test_qlinear_matmul_of_float8():
    a, b, zero = (np.array(x, ml_dtypes.float8_e4m3fn) for x in ([[1.5, -2]], [[4, 448], [0.5, -448]], 0))
    model, feed = single("QLinearMatMul", a, np.float32(2), zero, b, np.float32(0.25), zero, np.float32(0.5), zero)
    assert_same(run(model, feed), [np.array([[5, 448]], a.dtype)], 0, 0)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "attributes"),
    [
        ((1, 128, 3, 5), (4, 64, 3, 3), {"group": 2, "pads": [1, 0, 2, 1]}),
        ((1, 1, 523), (2, 1, 521), {}),
    ],
)
def test_conv_integer_is_exact_beyond_float32(rng, x_shape, w_shape, attributes):
    x, w = (rng.integers(240, 256, shape).astype(np.uint8) for shape in (x_shape, w_shape))
    check(*single("ConvInteger", x, w, np.uint8(3), np.uint8(1), **attributes), weights=["x1", "x3"])


@pytest.mark.parametrize(
    ("w_shape", "attributes"),
    [((6, 4, 3, 2), {"strides": [2, 1], "auto_pad": "SAME_UPPER"}), ((4, 1, 3, 3), {"group": 4, "pads": [1] * 4})],
)
def test_qlinear_conv(rng, w_shape, attributes):
    x = codes(rng, np.uint8, 2, 4, 7, 5), np.float32(0.02), np.uint8(101)
    w = codes(rng, np.uint8, *w_shape), scales(rng, w_shape[0]), np.uint8(120)
    bias = rng.integers(-9000, 9000, w_shape[0], np.int32)
    model, feed = single("QLinearConv", *x, *w, np.float32(0.7), np.uint8(127), bias, **attributes)
    check(model, feed, weights=list(feed)[1:], vary=["x0[0]", "x0[2]", "x0[3]"])
    check_lowers(model, feed)


@pytest.mark.parametrize(
    ("form", "output_type"),
    [
        ({"bits": 2}, TensorProto.UINT8),
        ({"bits": 6}, TensorProto.UINT32),
        ({"radix": 3, "group_size": 39}, TensorProto.UINT8),
    ],
)
def test_pack_and_unpack(rng, form, output_type):
    x = rng.integers(0, form.get("radix") or 2 ** form["bits"], (43, 3)).astype(np.uint8)
    model, feed = single("Pack", x, axis=0, output_type=output_type, opset=29, **form)
    (words,) = reference_outputs(model, feed)
    assert_same(run_padded(model, feed, ["x0[0]", "x0[1]"]), [words])
    model, feed = single("Unpack", words, np.int64(43), axis=0, opset=29, **form)
    assert_same(run_padded(model, feed, ["x0[1]"]), [x])


@pytest.mark.parametrize("name", FORMATS)
def test_every_gguf_format(rng, name):
    elements, block_bytes, _ = FORMATS[name]
    payload, shape = codes(rng, np.uint8, 96 * block_bytes), (48, 2 * elements)
    with np.errstate(all="ignore"):
        (expected,) = reference_outputs(
            *single("DequantizePacked", payload, format=f"gguf:{name}", shape=shape, opset=29)
        )
    assert_same(decode_gguf(payload, name, shape), expected, 1e-6, 1e-35)  # XLA flushes subnormal scales


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("QuantizeLinear", [np.float32([1]), np.float32(1), np.int8(0)], {"output_dtype": 2}, "zero point is int8"),
        ("Pack", [np.uint8([1])], {"bits": 2, "radix": 3}, "either bits, or both"),
        ("Unpack", [np.uint8([1]), np.int64(3)], {"bits": 4}, "3 codes take 2 words"),
        ("DequantizePacked", [np.uint8([1])], {"format": "gguf:q4_0", "shape": [32]}, "vector of 18 bytes"),
        ("DequantizePacked", [np.uint8([1])], {"format": "gguf:q9", "shape": [32]}, "'gguf:q9' is unknown"),
    ],
)
def test_bad_nodes_are_named(op_type, inputs, attributes, message):
    with pytest.raises(onnx_bridge.BridgeError, match=message):
        run(*single(op_type, *inputs, opset=29, **attributes))
