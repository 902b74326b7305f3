import numpy as np
import pytest

import onnx_bridge
from tests.harness import (
    assert_same,
    check_gradient,
    check_lowers,
    onnxruntime_outputs,
    run,
    run_padded,
    single,
    with_constants,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WEIGHTS = ["x1", "x2", "x3"]


def layer(kind, lengths=None, direction="forward", **attributes):
    rng, count, width = np.random.default_rng(0), 1 + (direction == "bidirectional"), 4 * GATES[kind]
    shapes = [(5, 3, 2), (count, width, 2), (count, width, 4), (count, 2 * width), (count, 3, 4)]
    shapes += [(count, 3, 4), (count, 12)] if kind == "LSTM" else []
    inputs = [rng.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]
    inputs.insert(4, None if lengths is None else np.int32(lengths))
    return single(kind, *inputs, outputs=2 + (kind == "LSTM"), hidden_size=4, direction=direction, **attributes)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"direction": "bidirectional"}),
        ("LSTM", {"lengths": [5, 0, 2], "direction": "reverse", "clip": 0.4, "input_forget": 1}),
        ("GRU", {"lengths": [1, 5, 3], "linear_before_reset": 1, "clip": 0.6}),
        ("GRU", {"activations": ["Sigmoid", "ScaledTanh"], "activation_alpha": [0.7], "activation_beta": [1.3]}),
        ("RNN", {"direction": "bidirectional", "activations": ["Elu", "HardSigmoid"], "activation_alpha": [0.3]}),
    ],
)
def test_layers(kind, options):
    model, feed = layer(kind, **options)
    padded = run_padded(*with_constants(model, feed, WEIGHTS), ["x0[0]", "x0[1]"])
    assert_same(padded, onnxruntime_outputs(model, feed))


def test_batch_first_is_time_first_transposed():
    model, feed = layer("LSTM", [4, 5, 1], "bidirectional")
    y, hidden, cell = onnxruntime_outputs(model, feed)
    feed |= {name: feed[name].swapaxes(0, 1).copy() for name in ("x0", "x5", "x6")}
    model, _ = layer("LSTM", [4, 5, 1], "bidirectional", layout=1)
    expected = [y.transpose(2, 0, 1, 3), hidden.swapaxes(0, 1), cell.swapaxes(0, 1)]
    assert_same(run_padded(model, feed, ["x0[0]", "x0[1]"]), expected)


def test_half_precision_keeps_its_type():
    _, feed = layer("RNN")
    halves = [feed[name].astype(np.float16) for name in ("x0", *WEIGHTS)]
    expected = onnxruntime_outputs(*single("RNN", *map(np.float32, halves), hidden_size=4))
    assert_same(run(*single("RNN", *halves)), [expected[0].astype(np.float16)], 2e-3, 2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [6, 1, 1]}, "length 6 is outside 0 to 5"),
        ({"activations": ["Swish"]}, "'swish'"),
        ({"direction": "sideways"}, "'sideways'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(onnx_bridge.BridgeError, match=message):
        run(*layer("RNN", **options))


def test_gradient_and_other_platforms():
    model, feed = layer("LSTM", [5, 2, 3], "reverse")
    check_gradient(model, feed)
    check_lowers(model, feed)
