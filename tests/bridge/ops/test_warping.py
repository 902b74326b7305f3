import io

import numpy as np
import pytest
from PIL import Image

import onnx_bridge
from tests.harness import (
    assert_same,
    check,
    check_gradient,
    check_lowers,
    onnxruntime_outputs,
    parse,
    run,
    run_padded,
    single,
)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def deform_conv():
    inputs = normal(2, 4, 6, 7), normal(6, 2, 2, 3), normal(2, 24, 3, 5), normal(6), normal(2, 12, 3, 5)
    return single("DeformConv", *inputs, group=2, offset_group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 2])


@pytest.mark.parametrize(
    ("rank", "mode", "padding", "align"),
    [
        (2, "nearest", "reflection", 0),
        (2, "cubic", "border", 1),
        (2, "linear", "zeros", 0),
        (3, "linear", "reflection", 1),
    ],
)
def test_grid_sample(rank, mode, padding, align):
    grid = np.round(normal(2, *[3] * rank, rank) * 8) / 4  # on ties, and far outside
    x = normal(2, 3, *[4, 5, 2][:rank])
    model, feed = single("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=align)
    assert_same(run_padded(model, feed, ["x0[0]", "x0[2]", "x0[3]", "x1[1]"]), onnxruntime_outputs(model, feed))


def test_affine_grid_of_a_varying_image():
    model = parse("""g (float[n, 2, 3] theta, float[n, c, h, w] x) => (y) {
        size = Shape(x)
        y = AffineGrid(theta, size)
    }""")
    check(model, {"theta": normal(2, 2, 3), "x": normal(2, 1, 3, 5)}, vary=["n", "h", "w"])


def test_deform_conv():
    check(*deform_conv(), vary=["x0[0]", "x0[2]", "x2[3]"], weights=["x1", "x3"])


@pytest.mark.parametrize("block", [2, 9])
def test_col2im_into_a_varying_image(block):
    model = parse(f"""g (float[n, {block * 4}, blocks] x, float[h, w] like) => (y) {{
        image = Shape(like)
        block = Constant <value_ints = [{block}, 2]> ()
        y = Col2Im <strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 2]> (x, image, block)
    }}""")
    feed = {"x": normal(2, block * 4, ((13 - block) // 2 + 1) * 5), "like": normal(12, 5)}
    check(model, feed, vary=["n", "blocks", "h", "w"], weights=[])


def test_image_decoder():
    pixels, file = np.arange(90, dtype=np.uint8).reshape(5, 6, 3), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    stream = np.frombuffer(file.getvalue(), np.uint8)
    assert_same(run(*single("ImageDecoder", stream, pixel_format="BGR")), [pixels[..., ::-1]])
    assert_same(run(*single("ImageDecoder", stream[:50])), [np.zeros((0, 0, 3), np.uint8)])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (("GridSample", normal(1, 1, 3, 3), normal(1, 2, 2, 3)), "grid must have shape"),
        (("AffineGrid", normal(2, 2, 3), [1, 1, 2, 2]), "theta must have shape"),
        (("DeformConv", normal(1, 1, 3, 3), normal(1, 1, 2, 2), normal(1, 8, 3, 3)), "offset must have shape"),
        (("Col2Im", normal(1, 4, 5), [3, 3], [2, 2]), r"channels \* 4, 4"),
    ],
)
def test_bad_input(node, message):
    with pytest.raises(onnx_bridge.BridgeError, match=message):
        run(*single(*node))


def test_an_empty_grid():
    model, feed = single("GridSample", normal(1, 2, 3, 3), normal(1, 0, 2, 2))
    assert_same(run(model, feed), onnxruntime_outputs(model, feed))


def test_gradients_and_other_platforms():
    for model, feed in (deform_conv(), single("GridSample", normal(1, 2, 4, 4), normal(1, 3, 3, 2) / 2)):
        check_gradient(model, feed, step=1e-3)
        check_lowers(model, feed)
