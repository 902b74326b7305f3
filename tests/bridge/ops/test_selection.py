import jax
import numpy as np
import pytest

import onnx_bridge
from tests.harness import (
    assert_same,
    check,
    check_lowers,
    onnxruntime_outputs,
    padded_session,
    parse,
    run,
    run_padded,
    single,
    stages,
)

X = np.float32([[2, 0, 2, -1, 0], [0, 0, 0, 3, 0], [2, 0, 2, -1, 0]])
BOTH_AXES = ["x0[0]", "x0[1]"]
MASKED_UPDATE = """g (float[rows, 5] x) => (y) {
    found = NonZero(x)  at = Transpose(found)  picked = GatherND(x, at)
    changed = Softmax <axis = 0> (picked)  y = ScatterND(x, at, changed) }"""


@pytest.mark.parametrize("x", [X * 0, X.astype(np.int64) << 32], ids=["none", "int64"])
def test_nonzero(x):
    check(*single("NonZero", x), vary=BOTH_AXES)


def test_nonzero_of_a_scalar_has_no_rows():
    assert run(*single("NonZero", 3))[0].shape == (0, 1)


@pytest.mark.parametrize("attributes", [{}, {"axis": -1}])
def test_compress(attributes):
    check(*single("Compress", X, [True, False, True, True], **attributes), vary=[*BOTH_AXES, "x1[0]"])


@pytest.mark.parametrize("attributes", [{}, {"axis": 0, "sorted": 0}])
def test_unique(attributes):
    model, feed = single("Unique", X, outputs=4, **attributes)
    assert_same(run_padded(model, feed, BOTH_AXES), onnxruntime_outputs(model, feed))


def test_padding_does_not_join_the_largest_value():
    model, feed = single("Unique", [2**63 - 1, 4, 2**63 - 1], outputs=4)
    assert_same(run_padded(model, feed, ["x0[0]"]), onnxruntime_outputs(model, feed))


def test_unique_strings():
    model, feed = single("Unique", np.array(["b", "a", "b"], object), outputs=4)
    assert_same(run(model, feed), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize(
    ("x", "largest", "expected"),
    [
        ([-np.inf, 1, -np.inf], 1, [1, 0, 2]),
        ([np.nan, 0.0, -0.0], 0, [1, 2, 0]),
        ([2**63 - 1, 5, -(2**63)], 0, [2, 1, 0]),
    ],
)
def test_top_k_prefers_any_element_to_padding(x, largest, expected):
    model, feed = single("TopK", x, [3], outputs=2, largest=largest)
    assert_same(run_padded(model, feed, ["x0[0]"]), [np.take(x, expected), np.array(expected)])


def test_top_k_follows_the_input_size():
    model = parse("""g (float[n] x) => (values, indices) <int64[1] two = {2}> {
        n = Shape(x)  k = Sub(n, two)  values, indices = TopK(x, k) }""")
    session = padded_session(model)
    for size in (12, 15, 10):
        feed = {"x": X.ravel()[:size]}
        assert_same(session.run(None, feed), onnxruntime_outputs(model, feed))
    assert "exact:" not in session.explain()


def test_top_k_from_an_attribute_and_beyond_the_axis():
    check(*single("TopK", X, k=2, axis=0, outputs=2, opset=9))
    with pytest.raises(onnx_bridge.BridgeError, match="the 5 elements of axis 1, got 6"):
        run(*single("TopK", X, [6], outputs=2))


def test_suppression_keeps_no_padding(rng):
    boxes, scores = rng.uniform(1, 3, (2, 11, 4)).astype(np.float32), rng.normal(size=(2, 3, 11)).astype(np.float32)
    model, feed = single("NonMaxSuppression", boxes, scores, [2**63 - 1], np.float32([0.3]), center_point_box=1)
    expected = onnxruntime_outputs(model, feed)
    assert_same(run_padded(model, feed, [*BOTH_AXES, "x1[0]", "x1[1]", "x1[2]"]), expected)
    fn, params = onnx_bridge.to_jax(model, static_inputs={"x2": feed.pop("x2")}, capacities={"node": 60})
    assert_same(fn(params, feed)["y0"].trim(), expected[0].astype(np.int32))


def test_a_masked_update_stays_in_one_stage():
    model = parse(MASKED_UPDATE)
    session = onnx_bridge.InferenceSession(model)
    for x in (X, X * 0, X + 5, np.tile(X, (2, 1))):
        assert_same(session.run(None, {"x": x}), onnxruntime_outputs(model, {"x": x}))
    assert len(list(stages(session._program))) == 1


def test_a_masked_update_needs_no_capacity_and_has_a_gradient():
    fn, params = onnx_bridge.to_jax(parse(MASKED_UPDATE))
    gradient = jax.grad(lambda x: fn(params, {"x": x})["y"][1, 3])(X)
    shares = np.where(X != 0, np.exp(X), 0) / np.exp(X[X != 0]).sum()
    assert_same(gradient, shares[1, 3] * ((X == 3) - shares))


def test_to_jax_takes_a_capacity_and_reports_overflow():
    model, feed = single("Compress", X, [True, False, True], axis=0)
    fn, params = onnx_bridge.to_jax(model)
    with pytest.raises(onnx_bridge.InputError, match=r"capacities=\{'node': N\}"):
        fn(params, feed)
    fn, params = onnx_bridge.to_jax(model, capacities={"y0": 2})
    assert_same(fn(params, feed)["y0"].trim(), X[[0, 2]])
    assert fn(params, {**feed, "x1": np.ones(3, bool)})["y0"].overflowed


def test_other_platforms():
    check_lowers(parse(MASKED_UPDATE), {"x": X})
    check_lowers(*single("TopK", np.tile(X, 200), [2], outputs=2), static=["x1"])
