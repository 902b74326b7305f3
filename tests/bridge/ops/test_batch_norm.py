import numpy as np
import pytest

from tests.harness import assert_same, check, check_gradient, onnxruntime_outputs, run, run_padded, single


def operands(rng, shape, parameter_shape):
    return [rng.normal(size=shape).astype(np.float32), *rng.uniform(0.5, 2, (4, *parameter_shape)).astype(np.float32)]


@pytest.mark.parametrize(
    ("shape", "parameter_shape", "attributes"),
    [((5,), (1,), {}), ((5, 3), (3,), {"epsilon": 0.1}), ((5, 3, 2), (3, 2), {"opset": 7, "spatial": 0})],
)
def test_inference(rng, shape, parameter_shape, attributes):
    model, feed = single("BatchNormalization", *operands(rng, shape, parameter_shape), **attributes)
    assert_same(run_padded(model, feed, ["x0[0]"]), onnxruntime_outputs(model, feed))


def test_training_statistics_leave_out_the_padding(rng):
    model, feed = single(
        "BatchNormalization", *operands(rng, (3, 2, 5), (2,)), training_mode=1, momentum=0.7, outputs=3
    )
    check(model, feed, vary=["x0[0]", "x0[2]"], weights=["x1", "x2", "x3", "x4"])
    check_gradient(model, feed)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"opset": 6, "is_test": 1}, [[[1], [5]]]),
        ({"opset": 6, "is_test": 0}, [[[-1], [1]]]),
        ({"opset": 9, "outputs": 5}, [[[-1], [1]], [1.5], [2.5], [3], [4]]),
    ],
)
def test_older_versions_train_by_a_flag_or_by_their_outputs(attributes, expected):
    x, one, zero = np.array([[1], [5]], np.float32), np.ones(1, np.float32), np.zeros(1, np.float32)
    model, feed = single("BatchNormalization", x, one, zero, zero, one, epsilon=0.0, momentum=0.5, **attributes)
    assert_same(run(model, feed), [np.array(each, np.float32) for each in expected])


def test_statistics_may_be_wider_than_the_input():
    x, one = np.array([[3000]], np.float16), np.ones(1, np.float32)
    model, feed = single("BatchNormalization", x, one, one, one * 1000, one * 1e6)
    assert_same(run(model, feed), [np.array([[3]], np.float16)])


def test_omitted_statistics_do_not_mean_training(rng):
    model, feed = single("BatchNormalization", *operands(rng, (3, 2), (2,)), opset=9)
    expected = onnxruntime_outputs(model, feed)
    model.graph.node[0].output.extend([""] * 4)
    assert_same(run(model, feed), expected)
