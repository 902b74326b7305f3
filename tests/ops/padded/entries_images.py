import numpy as np

import jaxops
from tests.ops.padded.entry import Entry, floats, integers

IMAGES, SIGNALS = floats("b", 2, "h", "w"), floats("b", 2, "h")
BOXES, OWNERS = floats("k", 4, low=0, high=6), integers("k", high=2)


def unpooled(x):
    values, indices = (pool(x, 2, strides=2) for pool in (jaxops.max_pool, jaxops.argmax_pool))
    return jaxops.max_unpool(values, indices, (values.shape[0], 2, 7))


ENTRIES = [
    Entry("conv", IMAGES, floats(3, 2, 3, 3), floats(3), strides=2, pads="SAME", atol=1e-4),
    Entry("conv", floats("b", "h", 2), floats(2, 1, 3), pads=(1, 2), groups=2, channels_last=True),
    Entry("conv_transpose", SIGNALS, floats(2, 3, 3), strides=2, pads="SAME", atol=1e-4),
    Entry(
        "quantized_conv",
        integers("b", 2, "h", high=256, dtype=np.uint8),
        integers(3, 2, 3, low=-128, high=128, dtype=np.int8),
        x_zero_point=7,
        pads=1,
    ),
    Entry("deform_conv", SIGNALS, floats(3, 2, 3), floats("b", 3, "h"), pads=1, atol=1e-4),
    Entry("max_pool", IMAGES, kernel=2, strides=2, ceil_mode=True),
    Entry("max_pool", IMAGES, kernel=None),
    Entry("argmax_pool", IMAGES, kernel=2, strides=2, pads="SAME_LOWER"),
    Entry("average_pool", SIGNALS, kernel=3, strides=2, pads="SAME"),
    Entry("average_pool", IMAGES, kernel=None),
    Entry("lp_pool", SIGNALS, kernel=3, pads=1),
    Entry("max_unpool", SIGNALS, function=unpooled),
    Entry("col2im", floats("b", 4, 6), sizes=[7], kernel=2),
    Entry("resize", IMAGES, scales=(1.5, 2), axes=(2, 3)),
    Entry("resize", SIGNALS, sizes=[3], axes=[2], method="cubic", antialias=True),
    Entry("grid_sample", IMAGES, floats("b", "k", 2, 2, low=-1.2, high=1.2), padding="reflection", atol=1e-4),
    Entry("affine_grid", floats("b", 2, 3), sizes=(2, 3)),
    Entry("roi_align", IMAGES, BOXES, OWNERS, output_size=(1, 2)),
    Entry("non_max_suppression", floats("n", 4), floats("n"), iou_threshold=0.1, gradient=False),
    Entry("non_max_suppression", floats("b", "n", 4), floats("b", "k", "n"), max_per_class=2, gradient=False),
    Entry("non_max_suppression", floats("n", "m"), floats("n"), gradient=False),
    Entry("roi_pool", IMAGES, BOXES, OWNERS, output_size=(1, 2), gradient=False),
    Entry("crop_and_resize", IMAGES, floats("k", 4, low=0, high=1.2), OWNERS, output_size=(2, 2), atol=1e-4),
]
