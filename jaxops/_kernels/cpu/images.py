"""The kernels take every input as [batch, height, width, channels]. These fit other ranks to that."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.windows import Window

POINT = Window.checked((1, 1))
MOST_SIZES = 3  # leading axes that can have true sizes
_FARTHEST = 2**30


def image_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """A lone spatial axis becomes the width. Leading axes beyond three are merged into the width."""
    *rows, channels = shape
    if len(rows) > MOST_SIZES:
        return (*rows[:2], math.prod(rows[2:]), channels)
    return (*(rows[:1] if len(rows) > 1 else ()), *[1] * (3 - len(rows)), *rows[len(rows) > 1 :], channels)


def as_image(x: Array) -> Array:
    return x.reshape(image_shape(x.shape))


def image_sizes(sizes: Array | None) -> Array | None:
    """True sizes to go with `as_image`. After all three may come what the pads before the height and width lack."""
    if sizes is None or len(sizes) >= MOST_SIZES:
        return sizes
    return jnp.concatenate([sizes[:-1], np.ones(MOST_SIZES - len(sizes), np.int32), sizes[-1:]])


def fits(window: Window) -> bool:
    numbers = (*window.spans, *window.strides, *window.dilations, *(abs(each) for pad in window.pads for each in pad))
    return len(window.kernel) <= 2 and max(numbers) < _FARTHEST


def window_numbers(window: Window) -> list[int]:
    """As src/window.h reads them."""
    fields = (window.kernel, window.strides, window.dilations, *zip(*window.pads, strict=True))
    return [each for at, field in enumerate(fields) for each in (*[int(at < 3)] * (2 - len(field)), *field)]
