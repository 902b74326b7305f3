"""ONNX Runtime's own operators beyond attention and quantisation, against ONNX Runtime."""

import numpy as np
import pytest

from onnx_bridge import BridgeError
from tests.harness import assert_same, check, check_gradient, check_lowers, onnxruntime_outputs, run, single

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def microsoft(op_type, *inputs, **attributes):
    return single(op_type, *inputs, domain="com.microsoft", **attributes)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("TransposeMatMul", [normal(3, 4, 2), normal(5, 2)], {"alpha": 0.5, "transB": 1}),
        ("ExpandDims", [normal(3, 2), np.int32(-2)], {}),
        ("Pad", [normal(3, 2), np.array([[1, 0, 0, 2]]), np.float32([7])], {}),
        ("Unique", [np.float32([2, 1, 1, 3, 4, 3])], {"outputs": 3}),
        ("MatMulInteger16", [np.int16([[300, -200]] * 3), np.int16([[400], [-500]])], {}),
        ("UnfoldTensor", [normal(3, 8, 2)], {"dim": 1, "size": 3, "step": 2}),
        ("UnfoldTensor", [normal(3, 8, 2)], {"dim": -2, "size": 8}),
        ("GatedAdd", [normal(3, 4), normal(3, 4), normal(3, 1)], {}),
        ("ScaledSiLU", [normal(3, 4)], {"alpha": 0.3}),
        ("ScaledSiLU", [normal(3, 4), np.float32(2)], {"alpha": 0.3}),
        ("GatedRMSNorm", [normal(3, 2, 8), normal(4), normal(3, 2, 8)], {}),
        ("GatedRMSNorm", [normal(3, 4), normal(4), normal(3, 4)], {"activation": "sigmoid", "epsilon": 0.1}),
        ("LinearAttentionGate", [normal(3, 2, 4), normal(4), normal(4), normal(3, 2, 4)], {"outputs": 2}),
        (
            "CausalConvWithState",
            [normal(3, 4, 5), normal(4, 1, 3), normal(4), normal(3, 4, 2)],
            {"activation": "silu", "outputs": 2},
        ),
        (
            "LinearAttention",
            [normal(3, 2, 8), normal(3, 2, 4), normal(3, 2, 6), normal(3, 2, 2, 3), normal(3, 2, 2), normal(3, 2, 2)],
            {"q_num_heads": 4, "kv_num_heads": 2, "outputs": 2},
        ),
    ],
)
def test_operators_that_standard_ones_express(op_type, inputs, attributes):
    check(*microsoft(op_type, *inputs, **attributes), vary=["x0[0]"])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64, np.float32, np.float64])
def test_murmur_hash_of_numbers(rng, dtype):
    x = rng.integers(-(2**62), 2**62, (5, 2)).astype(dtype)
    model, feed = microsoft("MurmurHash3", x, seed=42, positive=int(x.itemsize == 4))
    check(model, feed, vary=["x0[0]"])


def test_murmur_hash_of_strings(rng):
    words = np.array(["".join(rng.choice(list("abö字 "), length)) for length in range(12)], object)
    check(*microsoft("MurmurHash3", words.reshape(3, 4), seed=7, positive=0))
    assert run(*microsoft("MurmurHash3", words[:0]))[0].shape == (0,)


def crops(size=(3, 4), images=(0, 2, 1, 1, 2), **attributes):
    boxes = np.float32([[0, 0, 1, 1], [0.2, 0.1, 0.7, 0.9], [0.9, 1, 0.1, 0], [-0.3, 0.2, 0.5, 1.4], [0.1, 0.3, 1, 1]])
    return microsoft("CropAndResize", normal(3, 2, 6, 7), boxes, np.int32(images), np.int32(size), **attributes)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [(3, 4), (1, 7)])
def test_crop_and_resize(mode, size):
    model, feed = crops(size, mode=mode, extrapolation_value=9.0)
    check(model, feed, weights=["x3"], vary=["x0[0]", "x0[2]", "x0[3]", "x1[0]", "x2[0]"])


def test_crop_and_resize_has_a_gradient_and_checks_its_indices():
    model, feed = crops()
    assert_same(run(model, feed), onnxruntime_outputs(model, feed))
    check_gradient(model, feed, ["x0"])
    check_lowers(model, feed, ["x3"])
    with pytest.raises(BridgeError, match="batch index 3 is outside a batch of 3"):
        run(*crops(images=(0, 0, 3, 0, 0)))
