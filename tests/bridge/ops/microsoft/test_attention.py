import functools
import re

import numpy as np
import pytest

import onnx_bridge
from tests import harness
from tests.harness import assert_same, check, check_gradient, check_lowers, onnxruntime_outputs, run, with_constants

RNG = np.random.default_rng(0)
single = functools.partial(harness.single, domain="com.microsoft")


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


X, WEIGHTS, BIAS = normal(2, 3, 8), normal(8, 24) / 3, normal(24)
COS, SIN = normal(40, 8), normal(40, 8)
ROWS = ["x0[0]", "x0[1]"]
LOWEST = float(np.finfo(np.float32).min)


def check_padded(model, feed, vary, weights=()):
    model, feed = with_constants(model, feed, weights)
    assert_same(harness.run_padded(model, feed, vary), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        ([2, 0], {"qkv_hidden_sizes": [4, 4, 16]}),
        ([3, 2, 1, 0], {"scale": 0.3}),
        ([3, 2, 0, 3, 6, 0, 3, 6], {}),
        ([[0, 0, 1], [0, 0, 0]], {"unidirectional": 1, "mask_filter_value": LOWEST}),
    ],
)
def test_attention_masks(mask, options):
    model, feed = single("Attention", X, WEIGHTS, BIAS, np.int32(mask), num_heads=2, **options)
    check_padded(model, feed, [*ROWS, "x3[0]"], ["x1", "x2"])


def test_attention_with_a_past():
    inputs = X, WEIGHTS, BIAS, RNG.integers(0, 2, (2, 3, 5), np.int32), normal(2, 2, 2, 2, 4)
    model, feed = single("Attention", *inputs, num_heads=2, unidirectional=1, outputs=2)
    check(model, feed, vary=[*ROWS, "x3[1]", "x3[2]", "x4[3]"], weights=["x1", "x2"])


@pytest.mark.parametrize(
    ("rest", "options", "vary"),
    [
        ([normal(2, 5, 8), normal(2, 5, 4), BIAS[:20]], {"unidirectional": 1}, ["x1[1]", "x2[1]"]),
        ([normal(2, 2, 5, 4), normal(2, 2, 5, 4), BIAS], {}, ["x1[2]", "x2[2]"]),
        (
            [-X, 2 * X, BIAS, np.int32([4, 5]), normal(2, 1, 3, 5), normal(2, 2, 2, 4), normal(2, 2, 2, 4)],
            {"outputs": 3},
            ["x1[1]", "x2[1]", "x5[2]", "x5[3]", "x6[2]", "x7[2]"],
        ),
    ],
)
def test_multi_head_attention(rest, options, vary):
    check_padded(*single("MultiHeadAttention", X, *rest, num_heads=2, **options), [*ROWS, *vary], ["x3"])


def test_packed_heads_equal_separate_ones():
    parts = [X, -X, 2 * X]
    expected = onnxruntime_outputs(*single("MultiHeadAttention", *parts, BIAS, num_heads=2))
    packed = np.stack([each.reshape(2, 3, 2, 4) for each in parts], 3)
    for inputs in ([packed, None, None], [X, packed[:, :, :, 1:], None]):
        assert_same(run(*single("MultiHeadAttention", *inputs, BIAS, num_heads=2)), expected)


def group_query(length, cached, last, total, *rest, outputs=3, **options):
    batch = len(last)
    past = [normal(batch, 2, cached, 16) for _ in range(2)]
    inputs = normal(batch, length, 128), None, None, *past, np.int32(last), np.int32(total), COS, SIN, *rest
    return single("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, do_rotary=1, outputs=outputs, **options)


@pytest.mark.parametrize(
    ("case", "vary"),
    [
        (group_query(5, 0, [4, 1], 5, local_window_size=2), [*ROWS, "x5[0]"]),
        (group_query(1, 9, [5, 2], 6, smooth_softmax=1, rotary_interleaved=1), ["x0[0]", "x3[2]", "x4[2]"]),
        (group_query(3, 0, [2, 2], 3, np.array([[4, 9, 2], [1, 0, 7]])), ["x0[1]"]),
        (
            group_query(3, 5, [7], 8, None, normal(1, 4, 3, 8), normal(4), softcap=2.0, qk_output=1, outputs=4),
            ["x0[1]", "x3[2]", "x4[2]", "x10[2]", "x10[3]"],
        ),
    ],
    ids=["ragged prompt", "fixed buffer", "position ids", "later chunk"],
)
def test_group_query_attention(case, vary):
    check_padded(*case, vary, ["x7", "x8"])


def test_a_growing_cache_reuses_its_executables():
    model, feed = with_constants(*group_query(1, 17, [17], 18), ["x7", "x8"])
    session = harness.padded_session(model, ["x3[2]", "x4[2]", "x6"])
    for total in range(18, 23):
        feed |= {"x5": np.int32([total - 1]), "x6": np.array(total, np.int32)}
        with harness.hostile_padding():
            outputs = session.run(None, feed)
        assert_same(outputs, onnxruntime_outputs(model, feed))
        feed |= {"x3": outputs[1], "x4": outputs[2]}
    assert int(re.search(r"(\d+) compiled", session.explain())[1]) <= 2


@pytest.mark.parametrize(("capacity", "chunks"), [(4, [6, 1, 1, 3]), (6, [2, 1, 7, 1, 1])])
def test_a_cache_that_slides(capacity, chunks):
    options, total, session = {"local_window_size": 4, "sliding_window_cache": 1}, 0, None
    caches = [np.zeros((1, 2, capacity, 16), np.float32)] * 2
    for length in chunks:
        total += length
        model, feed = group_query(length, capacity, [total - 1], total, None, normal(1, 4, length, total), **options)
        feed |= {"x3": caches[0], "x4": caches[1]}
        session = session or harness.padded_session(model, ["x0[1]", "x6", "x10[2]", "x10[3]"])
        expected = onnxruntime_outputs(model, feed)
        with harness.hostile_padding():
            y, *caches = session.run(None, feed)
        at_once = capacity - 3
        kept = total - max(-(-(total - capacity) // at_once), 0) * at_once
        assert_same(
            [y, *(each[:, :, :kept] for each in caches)], [expected[0], *(each[:, :, :kept] for each in expected[1:])]
        )


@pytest.mark.parametrize(("bits", "kind", "shape"), [(8, "PER_CHANNEL", (1, 2, 1, 16)), (4, "PER_TENSOR", (1,))])
def test_a_quantised_cache(bits, kind, shape):
    scales = [np.float32(RNG.uniform(4, 6, shape) / 2**bits) for _ in range(2)]
    options = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    model, feed = group_query(2, 5, [6], 7, None, None, None, *scales, **options)
    for name in ("x3", "x4"):
        feed[name] = RNG.integers(0, 256, (1, 2, 5, 2 * bits)).astype(np.int8 if bits == 8 else np.uint8)
        next(each for each in model.graph.input if each.name == name).type.tensor_type.elem_type = 3 if bits == 8 else 2
    check_padded(model, feed, ["x3[2]", "x4[2]"], ["x7", "x8"])


def test_norm_weights_act_on_each_head_before_it_turns():
    weights = normal(2, 16)
    model, feed = group_query(2, 3, [4], 5, *[None] * 5, *weights, qk_norm_epsilon=0.5, k_norm_epsilon=0.25)
    heads = feed["x0"].reshape(1, 2, 8, 16).copy()
    for part, weight, epsilon in ((heads[:, :, :4], weights[0], 0.5), (heads[:, :, 4:6], weights[1], 0.25)):
        part *= weight / np.sqrt(np.square(part).mean(-1, keepdims=True) + epsilon)
    plain, inputs = group_query(2, 3, [4], 5)
    inputs = {name: feed[name] for name in inputs} | {"x0": heads.reshape(1, 2, 128)}
    assert_same(run(model, feed), onnxruntime_outputs(plain, inputs))


def test_a_shared_buffer_with_beams():
    buffers, origins = [normal(4, 2, 6, 4) for _ in range(2)], RNG.integers(0, 2, (2, 2, 6), np.int32)
    inputs = *normal(3, 4, 1, 8), None, None, None, *buffers, np.int32([3]), origins
    model, feed = single("MultiHeadAttention", *inputs, num_heads=2, outputs=3)
    rows = np.arange(4)[:, None] // 2 * 2 + origins.reshape(4, 6)[:, :3]
    pasts = [each[rows, :, np.arange(3)].swapaxes(1, 2) for each in buffers]
    y, *grown = onnxruntime_outputs(*single("MultiHeadAttention", *inputs[:6], *pasts, num_heads=2, outputs=3))
    presents = [each.copy() for each in buffers]
    for present, each in zip(presents, grown, strict=True):
        present[:, :, 3] = each[:, :, 3]
    assert_same(run(model, feed), [y, *presents])
    with harness.hostile_padding():
        assert_same(harness.padded_session(model, ["the value of 'x8'"]).run(None, feed), [y, *presents])


def test_only_the_past_tokens_need_a_beam_that_exists():
    origins = np.int32([[[1, 0, 1, 7], [1, 1, 0, -7]]])
    inputs = *normal(3, 2, 1, 8), None, None, None, *normal(2, 2, 2, 4, 4), np.int32([3]), origins
    model, feed = single("MultiHeadAttention", *inputs, num_heads=2)
    session = onnx_bridge.InferenceSession(model)
    assert_same(session.run(None, feed), session.run(None, feed | {"x9": origins.clip(0, 1)}))
    with pytest.raises(onnx_bridge.IndexOutOfRangeError, match="cache_indirection holds 2, of 2 beams"):
        session.run(None, feed | {"x9": origins + 1})


def test_attention_with_a_shared_buffer():
    buffer, options = normal(2, 2, 2, 7, 4), {"num_heads": 2, "unidirectional": 1, "outputs": 2}
    y, grown = onnxruntime_outputs(*single("Attention", X, WEIGHTS, BIAS, None, buffer[:, :, :, :2], **options))
    inputs = X, WEIGHTS, BIAS, None, buffer, None, np.int32([2])
    model, feed = single("Attention", *inputs, past_present_share_buffer=1, **options)
    assert_same(run(model, feed), [y, np.concatenate([grown, buffer[:, :, :, 5:]], 3)])
    with pytest.raises(onnx_bridge.ExecutionError, match="a buffer of 7 tokens cannot take 3 more after 5"):
        run(model, feed | {"x6": np.int32([5])})


@pytest.mark.parametrize(
    "options", [{"scale": 0.5, "num_heads": 2}, {"mrope_layout": 1, "interleaved": 1, "num_heads": 2}]
)
def test_multimodal_rotary_embedding(options):
    inputs = normal(2, 3, 32), RNG.integers(0, 9, (3, 2, 3)), COS, SIN
    model, feed = single("MRotaryEmbedding", *inputs, mrope_section=[4, 3, 1], **options)
    check_padded(model, feed, [*ROWS, "x1[1]", "x1[2]"], ["x2", "x3"])


def test_group_query_attention_refuses_lengths_that_do_not_fit():
    with pytest.raises(onnx_bridge.ExecutionError, match="must hold its window of 3, got 2 rows"):
        run(*group_query(1, 2, [2], 3, sliding_window_cache=1, local_window_size=3))
    with pytest.raises(onnx_bridge.IndexOutOfRangeError, match="seqlens_k holds 3, but the total length is 3"):
        run(*group_query(1, 2, [3], 3))


@pytest.mark.parametrize(
    ("positions", "options"),
    [(np.array([4]), {}), (RNG.integers(0, 9, (2, 3)), {"num_heads": 1, "rotary_embedding_dim": 16, "interleaved": 1})],
)
def test_rotary_embedding(positions, options):
    check_padded(*single("RotaryEmbedding", normal(2, 3, 32), positions, COS, SIN, **options), ROWS, ["x2", "x3"])


def test_embed_layer_normalization():
    ids, mask = np.int32([[1, 2, 3], [0, 4, 1]]), np.int32([[1, 1, 1], [1, 1, 0]])
    inputs = ids, ids % 2, normal(5, 8), normal(3, 8), normal(2, 8), normal(8), normal(8), mask
    model, feed = single("EmbedLayerNormalization", *inputs, outputs=3)
    check_padded(model, feed, [*ROWS, "x1[1]", "x7[1]"], ["x2", "x3", "x4", "x5", "x6"])


@pytest.mark.parametrize(("op_type", "count"), [("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)])
def test_skip_normalizations(op_type, count):
    check_padded(*single(op_type, X, normal(1, 3, 8), *normal(count, 8), outputs=4), [*ROWS, "x1[1]"])


def test_gradients_and_other_platforms():
    model, feed = group_query(2, 2, [3], 4)
    check_gradient(model, feed, ["x0", "x3", "x4"])
    check_lowers(model, feed, ["x6"])
