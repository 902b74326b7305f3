import numpy as np
import onnx
import pytest

import onnx_bridge
from tests.harness import check, check_gradient, check_lowers, reference_outputs, run, single

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


Q, K, V = normal(3, 4, 3, 4), normal(3, 2, 5, 4), normal(3, 2, 5, 2)
LENGTHS = ["x0[0]", "x1[0]", "x2[0]", "x0[2]", "x1[2]", "x2[2]"]


def test_cached_causal_attention_with_a_window():
    inputs = normal(3, 3, 16), normal(3, 3, 8), normal(3, 3, 4), normal(3, 8), K, V
    options = {"is_causal": 1, "left_window_size": 4, "softcap": 2.0, "qk_matmul_output_mode": 3}
    model, feed = single("Attention", *inputs, q_num_heads=4, kv_num_heads=2, outputs=4, opset=25, **options)
    vary = [f"x{at}[{axis}]" for at in range(4) for axis in (0, 1)] + ["x4[0]", "x5[0]", "x4[2]", "x5[2]"]
    check(model, feed, reference_outputs, vary=vary)


def test_a_short_mask_and_lengths_for_each_sample():
    mask, lengths = RNG.random((3, 1, 3, 4)) < 0.7, np.array([4, 0, 2])
    model, feed = single("Attention", Q, K, V, mask, None, None, lengths, is_causal=1, opset=24)
    check(model, feed, reference_outputs, vary=[*LENGTHS, "x3[0]", "x3[2]", "x3[3]", "x6[0]"])
    with pytest.raises(onnx_bridge.IndexOutOfRangeError, match="holds 6, but there are 5 keys"):
        run(model, {**feed, "x6": np.array([6, 0, 2])})


def test_rotary_embedding_refuses_a_position_outside_its_cache():
    positions = RNG.integers(0, 7, (3, 3))
    options = {"interleaved": 1, "rotary_embedding_dim": 2, "opset": 23}
    model, feed = single("RotaryEmbedding", Q, normal(7, 1), normal(7, 1), positions, **options)
    check(model, feed, vary=["x0[0]", "x0[2]", "x3[0]", "x3[1]"], weights=["x1", "x2"])
    with pytest.raises(onnx_bridge.IndexOutOfRangeError, match="index 7 is outside cos_cache"):
        run(model, {**feed, "x3": np.full((3, 3), 7)})


def test_padding_leaves_the_state_of_linear_attention_alone():
    inputs = [normal(3, 5, 4), normal(3, 5, 4) / 2, normal(3, 5, 12), normal(3, 4, 2, 3)]
    inputs += [-np.abs(normal(3, 5, 8)), normal(3, 5, 1) / 2]
    model, feed = single("LinearAttention", *inputs, q_num_heads=2, kv_num_heads=2, v_num_heads=4, outputs=3, opset=29)
    check(
        model, feed, reference_outputs, vary=[f"x{at}[{axis}]" for at in (0, 1, 2, 4, 5) for axis in (0, 1)] + ["x3[0]"]
    )


def test_causal_convolution_keeps_the_last_real_samples():
    inputs = normal(3, 2, 3), normal(2, 1, 3), normal(2), normal(3, 2, 4)
    model, feed = single("CausalConvWithState", *inputs, dilation=2, activation="silu", outputs=2, opset=29)
    check(model, feed, reference_outputs, vary=["x0[0]", "x0[2]", "x3[0]"], weights=["x1", "x2"])


def test_flex_attention_runs_its_modifiers_on_the_true_size():
    modifiers = {
        "score_mod": onnx.parser.parse_graph("g (float[] s) => (float[] t) { t = Tanh(s) }"),
        "prob_mod": onnx.parser.parse_graph("g (float[] p) => (float[] r) { m = ReduceMax(p) r = Div(p, m) }"),
    }
    check(*single("FlexAttention", Q, K, V, domain="ai.onnx.preview", **modifiers), reference_outputs, vary=LENGTHS)


def test_gradients_and_other_platforms():
    model, feed = single("Attention", Q, K, V, normal(3, 5), is_causal=1, opset=23)
    check_gradient(model, feed)
    check_lowers(model, feed)
