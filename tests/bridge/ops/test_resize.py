import math
from fractions import Fraction

import numpy as np
import pytest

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

X = np.random.default_rng(0).standard_normal((2, 3, 7, 10)).astype(np.float32)
IMAGE = ["x0[2]", "x0[3]"]


def resize(x, *, roi=None, scales=None, sizes=None, coordinates="half_pixel", **attributes):
    roi, scales = (None if each is None else np.float32(each) for each in (roi, scales))
    return single("Resize", x, roi, scales, sizes, coordinate_transformation_mode=coordinates, **attributes)


def check_exact_and_padded(model, feed, vary, expected=onnxruntime_outputs):
    model, feed = with_constants(model, feed, set(feed) - {"x0"})
    expected = expected(model, feed) if callable(expected) else expected
    assert_same(run(model, feed), expected)
    assert_same(run_padded(model, feed, vary), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"scales": [1, 1, 2, 3], "coordinates": "asymmetric", "nearest_mode": "floor"},
        {"scales": [1, 1, 3, 0.7], "coordinates": "asymmetric"},
        {"sizes": [2, 3, 11, 4], "coordinates": "align_corners", "nearest_mode": "ceil"},
        {"scales": [1, 1, 1.5, 0.75], "coordinates": "half_pixel_symmetric", "mode": "linear"},
        {"sizes": [2, 3, 1, 13], "coordinates": "pytorch_half_pixel", "mode": "cubic", "exclude_outside": 1},
        {"sizes": [2, 3, 3, 2], "mode": "cubic", "antialias": 1, "cubic_coeff_a": -0.5},
        {"sizes": [9, 4], "axes": [2, 3], "keep_aspect_ratio_policy": "not_larger", "mode": "linear"},
        {"sizes": [13, 4], "axes": [3, 2], "keep_aspect_ratio_policy": "not_smaller"},
    ],
)
def test_resize(options):
    check_exact_and_padded(*resize(X, **options), IMAGE)


def test_the_region_of_a_crop_is_data():
    options = {"coordinates": "tf_crop_and_resize", "mode": "linear", "extrapolation_value": 9.0}
    model, feed = resize(X, roi=[0, 0, -0.2, 0.1, 1, 1, 0.9, 1], sizes=[2, 3, 5, 4], **options)
    check(*with_constants(model, feed, ["x3"]), vary=IMAGE, weights=["x1"])


@pytest.mark.parametrize(
    ("op_type", "opset", "scales"), [("Resize", 10, [1, 1, 1.7, 0.6]), ("Upsample", 9, [1, 1, 2, 1.5])]
)
def test_old_versions(op_type, opset, scales):
    check_exact_and_padded(*single(op_type, X, np.float32(scales), opset=opset), IMAGE)


def test_the_first_upsample_has_a_scale_for_height_and_width():
    model, feed = single("Upsample", X, opset=6, height_scale=2.0, width_scale=3.0)
    assert_same(run(model, feed), [X.repeat(2, 2).repeat(3, 3)])


@pytest.mark.parametrize(
    ("rounding", "pick"),
    [("round_prefer_floor", lambda at: math.ceil(at - Fraction(1, 2))), ("floor", lambda at: max(math.floor(at), 0))],
)
def test_ties_are_exact_at_every_padded_size(rounding, pick):
    model, _ = resize(np.float32([0]), sizes=[1], nearest_mode=rounding)
    session = padded_session(model)
    for size, length in np.random.default_rng(1).integers(33, 65, (60, 2)).tolist():
        with hostile_padding():
            (y,) = session.run(None, {"x0": np.arange(size, dtype=np.float32), "x3": np.array([length])})
        assert y.tolist() == [pick(Fraction((2 * at + 1) * size - length, 2 * length)) for at in range(length)]


@pytest.mark.parametrize(("length", "scale"), [(101, 300), (30300, 1 / 300)])
def test_positions_far_along_a_signal_round_as_in_onnx_runtime(length, scale):
    signal = np.random.default_rng(2).standard_normal((1, length)).astype(np.float32)
    check_exact_and_padded(*resize(signal, scales=[1, scale], mode="linear"), ["x0[1]"])


def test_division_by_the_scale_is_not_a_reciprocal():
    signal = np.arange(9, dtype=np.float32)
    model, feed = resize(signal, scales=[20.5], coordinates="asymmetric", nearest_mode="floor")
    check_exact_and_padded(model, feed, ["x0[0]"], [signal[np.arange(184) * 2 // 41]])


def test_sizes_from_shapes_on_a_transposed_input():
    model = parse("""g (float[n, h, w, 3] x) => (y) {
        planes = Transpose <perm = [0, 3, 1, 2]> (x)
        shape = Shape(planes)
        factors = Constant <value_ints = [1, 1, 2, 3]> ()
        sizes = Mul(shape, factors)
        y = Resize <mode = "linear"> (planes, "", "", sizes)
    }""")
    check(model, {"x": X.transpose(0, 2, 3, 1).copy()}, vary=["n", "h", "w"])


def test_other_types():
    pixels = np.uint8([[0, 3, 200, 200, 255]])
    for antialias in (0, 1):
        model, feed = resize(pixels, scales=[1, 2], mode="linear", antialias=antialias)
        assert_same(run(model, feed), onnxruntime_outputs(model, feed))
    wide = np.array([2**62 + 1, 5])
    assert_same(run(*resize(wide, sizes=[3])), [wide[[0, 0, 1]]])
    model, feed = resize(X.astype(np.float64), sizes=[2, 3, 9, 3], mode="cubic")
    assert_same(run(model, feed), reference_outputs(model, feed), 1e-6, 1e-6)
    assert run(*resize(X[:0], scales=[1, 1, 2, 2]))[0].shape == (0, 3, 14, 20)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X, {"scales": [1, 1, 2, 2], "sizes": [2, 3, 4, 4]}, "exactly one"),
        (X, {"scales": [1, 1, 0, 2]}, "positive"),
        (X, {"scales": [2, 2]}, "4 elements"),
        (X, {"scales": [1, 1, 2, 2], "mode": "area"}, "'area'"),
        (X[:, :, :0], {"sizes": [2, 3, 4, 4]}, "axis 2 is empty"),
    ],
)
def test_bad_input(x, options, message):
    with pytest.raises(onnx_bridge.BridgeError, match=message):
        run(*resize(x, **options))


def test_gradient_and_other_platforms():
    model, feed = resize(X, sizes=[2, 3, 9, 4], mode="cubic", antialias=1)
    check_gradient(model, feed)
    check_lowers(model, feed, static=["x3"])
