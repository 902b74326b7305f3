"""Mixtures of experts and layers with a recurrent state."""

import functools

import ml_dtypes
import numpy as np
import pytest

import onnx_bridge
from tests import harness
from tests.harness import (
    assert_same,
    check_gradient,
    check_lowers,
    onnxruntime_outputs,
    run,
    run_padded,
    with_constants,
)

RNG = np.random.default_rng(0)
single = functools.partial(harness.single, domain="com.microsoft")
ROWS = ["x0[0]", "x0[1]"]
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 1.5, "activation_alpha": 1.7, "k": 2}


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32) / 2


def codes(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def check_with_weights(model, feed, inputs, vary, atol=1e-5):
    model, feed = with_constants(model, feed, feed.keys() - inputs)
    assert_same(run_padded(model, feed, vary), onnxruntime_outputs(model, feed), atol=atol)


X, LOGITS = normal(2, 3, 32), normal(6, 4)


@pytest.mark.parametrize(
    ("width", "options"),
    [
        (32, SWIGLU | {"activation_beta": 1.0, "normalize_routing_weights": 1}),
        (16, {"activation_type": "gelu", "k": 3}),
    ],
)
def test_mixture_of_experts(width, options):
    model, feed = single(
        "MoE", X, LOGITS, normal(4, width, 32), normal(4, width), normal(4, 32, 16), normal(4, 32), **options
    )
    check_with_weights(model, feed, {"x0", "x1"}, ["x0[1]", "x1[0]"])


def test_separate_gates_equal_fused_ones():
    gate, linear, down = normal(4, 16, 32), normal(4, 16, 32), normal(4, 32, 16)
    expected = onnxruntime_outputs(
        *single("MoE", X, LOGITS, np.stack([gate, linear], 2).reshape(4, 32, 32), None, down, **SWIGLU)
    )
    halves = single("MoE", X, LOGITS, np.concatenate([gate, linear], 1), None, down, **SWIGLU | {"swiglu_fusion": 2})
    model, feed = single("MoE", X, LOGITS, gate, None, down, None, linear, **SWIGLU | {"swiglu_fusion": 0})
    assert_same([run(*halves), run(model, feed)], [expected] * 2)
    smooth = single("MoE", X, LOGITS, gate, None, down, None, linear, activation_type="swiglu", k=2)
    check_gradient(*smooth, ["x0", "x2"])
    check_lowers(model, feed)


def test_the_sparse_mixer_shares_only_with_close_rivals():
    logits, ones = np.float32([[4, 3.95, 1, 0]]), np.ones((4, 1, 1), np.float32)
    down = np.float32([1, 10, 100, 1000]).reshape(4, 1, 1)
    [y] = run(*single("MoE", ones[0], logits, ones, None, down, k=2, use_sparse_mixer=1))
    np.testing.assert_allclose(y, [[1 / (1 + np.exp(-0.05)) + 10]], 1e-6)


@pytest.mark.parametrize(
    ("bits", "blocks", "rest"), [(4, (2,), "zero points"), (8, (), "zero points"), (4, (), "shares")]
)
def test_quantised_experts(bits, blocks, rest):
    layers = [(codes(4, n, 4 * bits), np.abs(normal(4, n, *blocks)) / 2**bits, normal(4, n)) for n in (64, 32)]
    zero_points = [codes(4, n, 1) if blocks else codes(4, n * bits // 8) for n in (64, 32)]
    extra = zero_points if rest == "zero points" else [None, None, None, np.abs(normal(6, 4))]
    options = (
        SWIGLU | {"expert_weight_bits": bits, "normalize_routing_weights": 1} | ({"block_size": 16} if blocks else {})
    )
    model, feed = single("QMoE", X.reshape(6, 32), LOGITS, *layers[0], *layers[1], None, None, None, *extra, **options)
    check_with_weights(model, feed, {"x0", "x1", "x14"}, ["x0[0]", "x1[0]"])


def test_prepacked_experts_are_refused():
    layers = [each for n in (64, 32) for each in (codes(4, 32, n // 2), normal(4, n), None)]
    with pytest.raises(onnx_bridge.ExecutionError, match="qmoe_weights_prepacked=0"):
        run(*single("QMoE", X, LOGITS, *layers, **SWIGLU))


def test_weights_in_small_floats():
    x, scales = normal(3, 32).astype(np.float16), RNG.uniform(1, 2, (5, 2)).astype(ml_dtypes.float8_e4m3fn)
    spread, packed = scales.astype(np.float32).repeat(16, 1), codes(5, 16)
    values = np.stack([packed & 15, packed >> 4], -1).reshape(5, 32).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    expected = [(x @ (values * spread).T).astype(np.float16)]
    four = single("MatMulBlockQuantizedFp4Weight", x / 2, packed, scales.view(np.uint8), np.float32(2))
    eight = single(
        "MatMulBlockQuantizedFp8Weight", x, values.astype(scales.dtype), scales.astype(np.float32), block_size=16
    )
    assert_same([run(*four), run(*with_constants(*eight, ["x1", "x2"]))], [expected] * 2, rtol=2e-3)


def linear_attention(time, **options):
    """Two heads of queries and keys, and four of values."""
    tokens = [normal(2, time, width) for width in (8, 8, 12)]
    inputs = *tokens, normal(2, 4, 4, 3), -np.abs(normal(2, time, 4)), np.abs(normal(2, time, 4))
    return single("LinearAttention", *inputs, q_num_heads=2, kv_num_heads=4, outputs=2, **options)


def test_linear_attention_with_more_value_heads():
    model, feed = linear_attention(3)
    check_with_weights(model, feed, feed.keys(), ROWS)


def test_a_window_of_states():
    def check(model, plain, feed, state, axis, tokens):
        first = {name: x.take([0], axis) if name in tokens else x for name, x in feed.items()}
        (_, early), (y, late) = (onnxruntime_outputs(plain, each) for each in (first, feed))
        next(each for each in model.graph.input if each.name == state).type.tensor_type.shape.dim.add()
        feed = feed | {state: np.stack([feed[state] * 9, feed[state] * 9, feed[state]])}
        assert_same(run_padded(model, feed, [f"x0[{axis}]"]), [y, np.stack([0 * late, early, late])])

    check(linear_attention(2, state_window=3)[0], *linear_attention(2), "x3", 1, {"x0", "x1", "x2", "x4", "x5"})
    conv = functools.partial(
        single, "CausalConvWithState", normal(2, 4, 2), normal(4, 1, 4), None, normal(2, 4, 3), outputs=2
    )
    check(conv(state_window=3)[0], *conv(), "x3", 2, {"x0"})


def test_a_convolution_with_its_channels_last():
    inputs = normal(2, 5, 2, 3), normal(6, 1, 3), normal(6), normal(2, 4, 2, 3)
    model, feed = single("CausalConvWithState", *inputs, channels_last=1, dilation=2, activation="silu", outputs=2)
    check_with_weights(model, feed, {"x0", "x3"}, ROWS)


@pytest.mark.parametrize(
    ("tokens", "gate"),
    [
        ([normal(2, 3, 2, 4), normal(2, 3, 2, 4), normal(2, 3, 4, 3)], "softplus"),
        ([normal(6, 28), None, None], "sigmoid"),
    ],
)
def test_gated_delta_net(tokens, gate):
    leading = (2, 3) if tokens[1] is not None else (6,)
    inputs = *tokens, None, normal(*leading, 4), normal(*leading, 4), normal(2, 4, 3, 4), normal(4), normal(4)
    options = {"gate_activation": gate, "beta_activation": "sigmoid", "qk_l2_norm": 1}
    model, feed = single("GatedDeltaNet", *inputs, outputs=2, **options)
    check_with_weights(model, feed, feed.keys() - {"x7", "x8"}, ["x0[1]"] if len(leading) == 2 else [])
