import jax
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
    reference_outputs,
    run,
    run_padded,
    single,
    with_constants,
)

IMAGE = ["x0[0]", "x0[2]", "x0[3]"]
CEIL = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}
SAME = {"kernel_shape": [3, 4], "strides": [2, 3], "auto_pad": "SAME_UPPER"}


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("MaxPool", {**CEIL, "dilations": [2, 1], "outputs": 2}),
        ("MaxPool", {**SAME, "storage_order": 1, "outputs": 2}),
        ("AveragePool", {**CEIL, "dilations": [1, 2]}),
        ("AveragePool", {**CEIL, "count_include_pad": 1}),
        ("AveragePool", {**SAME, "auto_pad": "SAME_LOWER", "opset": 7}),
        ("LpPool", {**CEIL, "p": 3}),
        ("GlobalAveragePool", {}),
        ("GlobalMaxPool", {}),
        ("GlobalLpPool", {"p": 3}),
        ("LRN", {"size": 3, "alpha": 0.7, "beta": 0.6, "bias": 2.0}),
    ],
)
def test_padded_images(rng, op_type, attributes):
    x = rng.integers(-6, 2, (3, 3, 10, 7)).astype(np.float32)  # with ties, and windows that are wholly negative
    model, feed = single(op_type, x, **attributes)
    assert_same(run_padded(model, feed, IMAGE), onnxruntime_outputs(model, feed))


def test_the_pads_never_win_a_tie():
    x = np.array([[[-128, -128, -3]]], np.int8)
    expected = [np.array([[[-128, -128, -3, -3]]], np.int8), np.array([[[0, 0, 2, 2]]])]
    check(*single("MaxPool", x, kernel_shape=[2], pads=[1, 1], outputs=2), expected, vary=["x0[2]"])


def test_nan_wins():
    x = np.array([[[1, np.nan, np.nan, 5, 7]]], np.float32)
    expected = [np.array([[[np.nan, np.nan, np.nan, 7]]], np.float32), np.array([[[1, 1, 2, 4]]])]
    assert_same(run(*single("MaxPool", x, kernel_shape=[2], outputs=2)), expected)
    long = np.zeros((1, 2, 8192), np.float32)
    long[0, 0, 5] = np.nan
    assert_same(run(*single("GlobalMaxPool", long)), [np.array([[[np.nan], [0]]], np.float32)])


def test_an_even_lrn_window_reaches_further_ahead():
    x = np.array([1, 2, 3], np.float32).reshape(1, 3, 1, 1)
    expected = x / np.array([5, 13, 9], np.float32).reshape(x.shape)
    check(*single("LRN", x, size=2, alpha=2.0, beta=1.0, bias=0.0), [expected], vary=["x0[1]"])


@pytest.mark.parametrize("output_shape", [None, np.array([3, 2, 7, 11])])
def test_max_unpool_indexes_the_true_shape(rng, output_shape):
    x = rng.normal(size=(3, 2, 3, 5)).astype(np.float32)
    indices = rng.integers(0, 360, x.shape)
    model, feed = single("MaxUnpool", x, indices, output_shape, kernel_shape=[2, 2], strides=[2, 2])
    model, feed = with_constants(model, feed, feed.keys() & {"x2"})
    assert_same(run_padded(model, feed, [*IMAGE, "x1[0]", "x1[2]", "x1[3]"]), reference_outputs(model, feed))


@pytest.mark.parametrize("index", [-1, 4])
def test_max_unpool_refuses_an_index_outside_the_result(index):
    model, feed = single("MaxUnpool", np.ones((1, 1, 2), np.float32), [[[0, index]]], kernel_shape=[2], strides=[2])
    with pytest.raises(onnx_bridge.BridgeError, match=f"index {index} is outside the result, which has 4"):
        run(model, feed)
    fn, params = onnx_bridge.to_jax(model)
    assert fn(params, feed)["y0"].tolist() == [[[1, 0, 0, 0]]]


def test_max_unpool_has_a_gradient_and_lowers():
    model, feed = single("MaxUnpool", np.ones((1, 1, 2), np.float32), [[[0, 3]]], kernel_shape=[2], strides=[2])
    check_gradient(model, feed)
    check_lowers(model, feed)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("MaxPool", {"outputs": 2}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1, "pads": [1, 0, 0, 0]}),
        ("LpPool", {}),
    ],
)
def test_a_window_too_large_by_less_than_its_stride_has_one_place(rng, op_type, attributes):
    model, _ = single(op_type, np.ones((1,) * 4, np.float32), kernel_shape=[6, 2], strides=[4, 2], **attributes)
    session = padded_session(model)
    for height, width in [(11, 5), (4, 1), (3, 5), (6, 5), (4, 5)]:
        feed = {"x0": rng.uniform(-2, -1, (2, 2, height, width)).astype(np.float32)}
        expected = onnxruntime_outputs(model, feed)
        assert expected[0].size
        assert_same(run(model, feed), expected)
        with hostile_padding():
            assert_same(session.run(None, feed), expected)


def test_a_huge_window_costs_only_what_the_input_holds(rng):
    x = rng.standard_normal((1, 3, 7, 7), np.float32)
    model, feed = single("AveragePool", x, kernel_shape=[1280, 1280], strides=[1280, 1280], ceil_mode=1)
    check(model, feed, [x.mean((2, 3), keepdims=True)], vary=["x0[2]"])
    fn, params = onnx_bridge.to_jax(model)
    assert jax.jit(fn).lower(params, feed).cost_analysis()["flops"] < 10 * x.size


@pytest.mark.parametrize("seed", range(12))
def test_taps_that_meet_only_pads_change_nothing(seed):
    size, kernel, stride, dilation = np.random.default_rng(seed).integers(1, [5, 24, 30, 3]).tolist()
    span = (kernel - 1) * dilation + 1
    before = seed * 7 % span
    x = np.arange(1, size + 1, dtype=np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, (before, span - 1)), span)[::stride, ::dilation]
    options = {"strides": stride, "dilations": dilation, "pads": (before, span - 1), "count_include_pad": True}
    assert_same(jaxops.average_pool(x[None, None], kernel, **options)[0, 0], windows.mean(1))
