import numpy as np
import pytest

import onnx_bridge
from tests.harness import assert_same, check_gradient, check_lowers, onnxruntime_outputs, run, run_padded, single

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 3, 7, 9)).astype(np.float32) - 1
BOXES = np.float32(
    [
        [0.3, 1.1, 6.2, 5.4],
        [2, 2, 2, 2],
        [-4, -3, 3.5, 20],
        [30, 30, 40, 41],
        [-300, -200, 150, 400],
        [0.5, 1.5, 8.5, 2.5],
    ]
)
IMAGES = np.array([0, 1, 1, 0, 1, 0])
VARY = ["x0[0]", "x0[2]", "x0[3]", "x1[0]"]


@pytest.mark.parametrize("attributes", [{}, {"mode": "max", "opset": 10}, {"sampling_ratio": 2, "spatial_scale": 0.5}])
def test_roi_align(attributes):
    model, feed = single("RoiAlign", X, BOXES, IMAGES, output_height=2, output_width=3, **attributes)
    assert_same(run_padded(model, feed, VARY), onnxruntime_outputs(model, feed), atol=1e-6)


def test_max_roi_pool():
    rois = np.column_stack([IMAGES, BOXES]).astype(np.float32)
    model, feed = single("MaxRoiPool", X, rois, pooled_shape=[3, 2])
    assert_same(run_padded(model, feed, VARY), onnxruntime_outputs(model, feed))


def test_no_boxes():
    assert run(*single("RoiAlign", X, BOXES[:0], IMAGES[:0], output_height=2))[0].shape == (0, 3, 2, 1)


def test_a_batch_index_outside_raises():
    with pytest.raises(onnx_bridge.BridgeError, match="batch index 2 is outside a batch of 2"):
        run(*single("RoiAlign", X, BOXES, IMAGES * 2))


def test_other_platforms():
    check_lowers(*single("RoiAlign", X, BOXES, IMAGES))


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_gradients(mode):
    boxes = np.float32([[0.3, 1.1, 6.2, 5.4], [-2.2, 0.7, 3.4, 3.3]])
    model, feed = single("RoiAlign", X, boxes, IMAGES[:2], mode=mode, output_height=2, output_width=3)
    check_gradient(model, feed, step=1e-3)
