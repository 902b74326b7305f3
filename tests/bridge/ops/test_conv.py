import numpy as np
import pytest

import jaxops
import onnx_bridge
from tests.harness import (
    assert_same,
    check,
    check_gradient,
    check_lowers,
    hostile_padding,
    onnxruntime_outputs,
    padded_session,
    parse,
    reference_outputs,
    run,
    run_padded,
    single,
    with_constants,
)

IMAGE = ["x0[0]", "x0[2]", "x0[3]"]


def normal(rng, *shapes):
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def check_as_layer(model, feed, vary=IMAGE):
    """Once, in the hardest way: constant weights and a padded input."""
    weights = [name for name in feed if name != "x0"]
    assert_same(run_padded(*with_constants(model, feed, weights), vary), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize(
    ("op_type", "w_shape", "attributes"),
    [
        ("Conv", (6, 4, 2, 3), {"pads": [2, 0, 1, 3], "dilations": [2, 1], "strides": [1, 2]}),
        ("Conv", (6, 2, 4, 3), {"group": 2, "auto_pad": "SAME_LOWER", "strides": [3, 2]}),
        ("Conv", (6, 4, 1, 1), {"auto_pad": "VALID", "strides": [2, 2]}),
        (
            "ConvTranspose",
            (4, 3, 3, 4),
            {"group": 2, "strides": [2, 2], "pads": [1, 3, 0, 1], "output_padding": [1, 0]},
        ),
        ("ConvTranspose", (4, 6, 3, 2), {"strides": [2, 1], "auto_pad": "SAME_LOWER"}),
        ("ConvTranspose", (4, 6, 2, 2), {"strides": [2, 3], "dilations": [2, 1]}),
    ],
)
def test_layers(rng, op_type, w_shape, attributes):
    check_as_layer(*single(op_type, *normal(rng, (3, 4, 7, 9), w_shape, 6), **attributes))


def test_same_pads_follow_the_true_size_within_one_executable(rng):
    model, feed = single("Conv", *normal(rng, (1, 2, 16), (2, 1, 5)), group=2, strides=[3], auto_pad="SAME_UPPER")
    model, _ = with_constants(model, feed, ["x1"])
    session = padded_session(model, ["x0[2]"])
    for size in (15, 14, 13):
        feed = {"x0": normal(rng, (1, 2, size))[0]}
        with hostile_padding():
            assert_same(session.run(None, feed), onnxruntime_outputs(model, feed))


def test_winograd_does_not_spread_the_padding(rng):
    with jaxops.use_schedule(lambda workload: "winograd" if workload.kind == "conv" else None):
        check_as_layer(*single("Conv", *normal(rng, (3, 4, 7, 9), (5, 4, 3, 3))))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"output_shape": [4]}, [10, 102, 20, 200]),
        ({"output_shape": [4], "auto_pad": "SAME_UPPER"}, [1, 10, 102, 20]),
        ({"output_shape": [1, 1, 6], "pads": [1, 1]}, [1, 10, 102, 20, 200, 0]),
        ({"auto_pad": "SAME_UPPER", "strides": [4]}, [1, 10, 100, 0, 2, 20, 200, 0]),
    ],
)
def test_transposed_pads_that_come_from_the_output_size(attributes, expected):
    x, w = np.array([[[1, 2]]], np.float32), np.array([[[1, 10, 100]]], np.float32)
    assert run(*single("ConvTranspose", x, w, **{"strides": [2], **attributes}))[0].ravel().tolist() == expected


def test_float64_and_an_empty_batch(rng):
    x, w = rng.normal(size=(1, 2, 3, 4, 3)), rng.normal(size=(2, 2, 2, 2, 2))
    check(*single("Conv", x, w), reference_outputs, rtol=1e-12, atol=1e-12)
    assert_same(run(*single("Conv", x[:0], w)), [np.zeros((0, 2, 2, 3, 2))])


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation": "Relu"},
        {"activation": "Clip", "activation_params": [-0.5, 1.0]},
        {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
    ],
)
def test_fused_conv_adds_the_residual_before_the_activation(rng, attributes):
    model, feed = single(
        "FusedConv", *normal(rng, (1, 2, 4, 4), (3, 2, 2, 2), 3, (1, 3, 3, 3)), domain="com.microsoft", **attributes
    )
    assert_same(run(model, feed), onnxruntime_outputs(model, feed))


def test_a_channels_last_region(rng):
    model = parse("""
        region (float[N, 3, H, W] x0, float[3, 1, 3, 3] w, float[3] c, float[3] v, float[3, 2, 2, 2] up)
            => (y, at, mean, peak) {
            a = Conv <group = 3, pads = [1, 1, 1, 1]> (x0, w)
            b = BatchNormalization (a, c, c, c, v)
            d, at = MaxPool <kernel_shape = [2, 2], storage_order = 1> (b)
            e = AveragePool <kernel_shape = [2, 2], pads = [1, 0, 0, 1]> (d)
            f = LRN <size = 3, alpha = 0.5> (e)
            y = ConvTranspose <strides = [2, 2]> (f, up)
            mean = GlobalAveragePool (y)
            peak = GlobalMaxPool (y)
        }""")
    feed = dict(zip(["x0", "w", "c", "up"], normal(rng, (3, 3, 5, 6), (3, 1, 3, 3), 3, (3, 2, 2, 2)), strict=True))
    feed["v"] = np.array([0.5, 1, 2], np.float32)
    weights = ["w", "c", "v", "up"]
    model, fed = with_constants(model, feed, weights)
    assert_same(run_padded(model, fed, ["N", "H", "W"]), onnxruntime_outputs(model, fed))
    assert sorted(onnx_bridge.to_jax(model)[1]) == ["up", "w"]
    check_gradient(model, fed, step=1e-3)
    check_lowers(model, fed)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("Conv", {"kernel_shape": [3]}, "kernel_shape is"),
        ("Conv", {"auto_pad": "SAME"}, "auto_pad must be"),
        ("ConvTranspose", {"pads": [4, 4]}, "leave a result"),
        ("FusedConv", {"activation": "Swirl", "domain": "com.microsoft"}, "Swirl"),
    ],
)
def test_bad_attributes_are_named(rng, op_type, attributes, message):
    with pytest.raises(onnx_bridge.BridgeError, match=message):
        run(*single(op_type, *normal(rng, (1, 2, 4), (2, 2, 2)), **attributes))
