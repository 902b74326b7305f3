import numpy as np
import pytest

import onnx_bridge
from tests.harness import (
    assert_same,
    check,
    check_gradient,
    check_lowers,
    onnxruntime_outputs,
    padded_session,
    parse,
    reference_outputs,
    run,
    run_padded,
    single,
    with_constants,
)

X = np.sin(np.arange(60, dtype=np.float32)).reshape(3, 4, 5)
PICKS = np.array([[[-1, 0, 2], [1, -3, 0]], [[2, 1, -2], [0, 2, 1]]])
PAIRS = np.array([[-1, 0], [0, -1], [1, 2]])


def axes_of(*names, rank=3):
    return [f"{name}[{axis}]" for name in names for axis in range(rank)]


@pytest.mark.parametrize("indices", [-1, [[1], [3]], [-1, -2], [-1, 0], [2, 2], np.zeros(0, int)], ids=str)
def test_gather_with_constant_indices(indices):
    model, feed = with_constants(*single("Gather", X, indices, axis=1), ["x1"])
    assert_same(run_padded(model, feed, axes_of("x0")), [np.take(X, indices, 1)])


@pytest.mark.parametrize(
    ("op_type", "others", "attributes", "vary"),
    [
        ("Gather", [PICKS.astype(np.int32)], {"axis": -1}, axes_of("x1")),
        ("GatherElements", [PICKS], {"axis": -1}, axes_of("x1")),
        ("GatherND", [PAIRS], {}, ["x1[0]"]),
        ("GatherND", [PAIRS], {"batch_dims": 1}, ["x1[0]"]),
        ("ReverseSequence", [[3, 0, 2, 1]], {}, ["x1[0]"]),
        ("Scatter", [PICKS, X[:2, :2, :3] + 9], {"axis": 2, "opset": 10}, axes_of("x1")),
        ("ScatterElements", [PICKS, X[:2, :2, :3]], {"axis": 1, "reduction": "mul"}, axes_of("x1", "x2")),
        ("ScatterND", [PAIRS, X[:, 0]], {"reduction": "max"}, ["x1[0]", "x2[0]", "x2[1]"]),
        ("Trilu", [-1], {"upper": 0}, []),
    ],
)
def test_indices_count_from_the_true_size(op_type, others, attributes, vary):
    model, feed = single(op_type, X, *others, **attributes)
    expected = onnxruntime_outputs(model, feed)
    assert_same(run_padded(model, feed, axes_of("x0") + vary), expected)
    assert_same(run(*with_constants(model, feed, ["x1"])), expected)


@pytest.mark.parametrize(
    ("op_type", "others"),
    [("Gather", [[2**32 + 1]]), ("GatherElements", [[[[-4]]]]), ("ScatterND", [[[3]], X[:1]])],
)
def test_an_index_out_of_range_names_the_node(op_type, others):
    model, feed = single(op_type, X, *others)
    message = f"node 'node'.*index {np.ravel(others[0])[0]} is outside axis 0.*3 elements"
    for session in onnx_bridge.InferenceSession(model), padded_session(model):
        with pytest.raises(onnx_bridge.IndexOutOfRangeError, match=message):
            session.run(None, feed)


def test_a_constant_index_is_checked_against_each_new_size():
    session = padded_session(with_constants(*single("Gather", X[0, 0], [4]), ["x1"])[0])
    assert_same(session.run(None, {"x0": X[0, 0]}), [X[0, 0, 4:]])
    with pytest.raises(onnx_bridge.IndexOutOfRangeError, match="index 4"):
        session.run(None, {"x0": X[0, 0, :4]})


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(mode):
    model, feed = single("Pad", X, [2, -1, -1, 2], np.float32(7), [-1, 1], mode=mode)
    check(model, feed, reference_outputs, vary=axes_of("x0"), weights=["x1", "x3"])


def test_pad_from_attributes():
    check(*single("Pad", X, pads=[0, 1, 0, 1, 0, 2], value=1.5, opset=7))


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_pads_that_follow_the_input_size(mode):
    model = parse(f"""g (float[n] x) => (y) <int64[1] four = {{4}}> {{
        n = Shape(x)  before = Sub(n, four)  pads = Concat <axis = 0> (before, n)
        y = Pad <mode = "{mode}"> (x, pads) }}""")
    session = padded_session(model)
    for size in (6, 7, 3):
        feed = {"x": X.ravel()[:size]}
        assert_same(session.run(None, feed), reference_outputs(model, feed))


def test_a_waiting_transpose_passes_through_pad_and_the_block_operators():
    model = parse("""g (float[?, ?, ?, 4] x) => (y) <int64[8] pads = {0, 0, 1, 0, 0, 0, 0, 2}> {
        t = Transpose <perm = [0, 3, 1, 2]> (x)  p = Pad <mode = "reflect"> (t, pads)
        d = DepthToSpace <blocksize = 2, mode = "CRD"> (p)  y = SpaceToDepth <blocksize = 2> (d) }""")
    check(model, {"x": np.arange(160, dtype=np.float32).reshape(2, 4, 5, 4)}, vary=["x[1]", "x[2]"])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "vary", "weights"),
    [
        ("CenterCropPad", [X, [2, 7]], {"axes": [2, 1]}, axes_of("x0"), ["x1"]),
        ("EyeLike", [X[0]], {"k": 1, "dtype": 6}, axes_of("x0", rank=2), None),
        ("OneHot", [PICKS * 2, 4, np.float32([-1, np.inf])], {"axis": 1}, axes_of("x0"), ["x1", "x2"]),
        ("SpaceToDepth", [np.resize(X, (2, 2, 3, 6))], {"blocksize": 3}, ["x0[2]", "x0[3]"], None),
    ],
)
def test_patterns_and_blocks(op_type, inputs, attributes, vary, weights):
    model, feed = single(op_type, *inputs, **attributes)
    assert_same(run_padded(*with_constants(model, feed, weights or ()), vary), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize(("mode", "starts"), [("linear", [2, 0, 1]), ("circular", [3, 2**40, 6])])
def test_tensor_scatter(mode, starts):
    model, feed = single("TensorScatter", X, X[:, :2] + 9, starts, mode=mode, opset=24)
    assert_same(run_padded(model, feed, [*axes_of("x0", "x1"), "x2[0]"]), reference_outputs(model, feed))


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("NegativeLogLikelihoodLoss", {}), ("SoftmaxCrossEntropyLoss", {"ignore_index": 2, "outputs": 2})],
)
def test_losses_leave_padding_out(rng, op_type, attributes):
    model, feed = single(op_type, X, rng.integers(0, 4, (3, 5)), np.float32([1, 2, 3, 4]), **attributes)
    assert_same(run_padded(model, feed, [*axes_of("x0"), "x1[0]", "x1[1]", "x2[0]"]), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Pad", [X, [0, 0, -3, 0, 0, -3]], {}, "remove 6 elements from axis 2"),
        ("Pad", [X[:0], [1, 0, 0, 0, 0, 0]], {"mode": "edge"}, "needs elements to repeat"),
        ("ReverseSequence", [X, [0, 4, 0, 0]], {}, "length 4 is outside 0 to 3"),
        ("TensorScatter", [X, X[:, :2], [0, 3, 0]], {"opset": 24}, "write index 3 is outside 0 to 2"),
        ("SpaceToDepth", [X[None]], {"blocksize": 2}, "multiples of 2"),
    ],
)
def test_bad_inputs(op_type, inputs, attributes, message):
    with pytest.raises(onnx_bridge.BridgeError, match=message):
        run(*single(op_type, *inputs, **attributes))


def test_strings_are_gathered_and_padded():
    words = np.array(["b", "a", "c"], object)
    assert_same(run(*single("Gather", words, [-1, 0])), onnxruntime_outputs(*single("Gather", words, [-1, 0])))
    assert run(*single("Pad", words, [1, -1]))[0].tolist() == ["", "b", "a"]


def test_gradients_and_other_platforms():
    model = parse("""g (float[3, 4, 5] x, int64[3, 2] pairs, int64[3] labels) => (y) <int64[4] pads = {0, 1, 0, 2}> {
        rows = GatherND(x, pairs)  mixed = ScatterND <reduction = "mul"> (x, pairs, rows)
        again = GatherND(mixed, pairs)  wide = Pad <mode = "reflect"> (again, pads)
        y = SoftmaxCrossEntropyLoss(wide, labels) }""")
    feed = {"x": X, "pairs": PAIRS, "labels": np.array([0, 7, 3])}
    check_gradient(model, feed)
    check_lowers(model, feed)
