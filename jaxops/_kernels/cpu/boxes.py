"""A detector's work on boxes. Each kernel is given its definition by the operator that it serves."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._core.operation import is_static
from jaxops._kernels.cpu import library
from jaxops._kernels.cpu.call import call, ffi

_MOST_SAMPLES = 2**16  # along a bin's side


def _suit(*arrays: Array) -> bool:
    return all(x.dtype == np.float32 and is_static(*x.shape) for x in arrays) and library.is_usable()


def suppress(
    boxes: Array,
    scores: Array,
    limit: Array,
    iou: Array,
    threshold: Array | None,
    *,
    capacity: int,
    center: bool,
    definition: Callable[[Array, Array, Array, Array, Array | None], tuple[Array, Array]],
) -> tuple[Array, Array]:
    """The flat positions in `scores`, [images, classes, n], of the boxes kept, then zeros; and their number."""
    arguments = boxes, scores, limit, iou, threshold
    if not (_suit(boxes, scores) and limit.dtype == np.int32):
        return definition(*arguments)
    results = ShapeDtypeStruct((capacity,), np.int32), ShapeDtypeStruct((), np.int32)

    def native(*arguments: Array | None) -> tuple[Array, Array]:
        operands = dict(zip(("boxes", "scores", "limit", "iou_threshold", "score_threshold"), arguments, strict=True))
        return ffi("suppress_boxes", results, operands, center=center)

    return call(native, definition, results, *arguments)


def align(
    x: Array,
    boxes: Array,
    images: Array,
    sizes: Array,
    *,
    bins: tuple[int, int],
    scale: float,
    ratio: int,
    aligned: bool,
    averages: bool,
    definition: Callable[[Array, Array, Array, Array], Array],
) -> Array:
    """RoiAlign with the channels last. `sizes` are the true batch, height, width and number of boxes."""
    if not (_suit(x, boxes) and ratio < _MOST_SAMPLES and jnp.issubdtype(images.dtype, jnp.signedinteger)):
        return definition(x, boxes, images, sizes)
    result = ShapeDtypeStruct((len(boxes), *bins, x.shape[-1]), x.dtype)

    def native(x: Array, boxes: Array, images: Array, sizes: Array) -> Array:
        images = jnp.clip(images, -1, len(x)) if images.dtype.itemsize > 4 else images
        operands = {"input": x, "boxes": boxes, "images": images.astype(np.int32), "sizes": sizes}
        return ffi("align_boxes", result, operands, scale=float(scale), ratio=ratio, aligned=aligned, averages=averages)

    return call(native, definition, result, x, boxes, images, sizes)
