"""Trading blocks of pixels for channels."""

from collections.abc import Sequence
from typing import TypeVar

from jax import Array

from jaxops._core.jit import operator
from jaxops._core.padded import Tensor, TensorLike
from jaxops._core.padding import as_tensor, padded, raw, refit, require_at_most, require_static
from jaxops._core.rules import aware
from jaxops._core.windows import Length

# Axes have letters: n is the batch, c a channel, (h, w) a block, and (i, j) a pixel within it.
_DEPTH = {"DCR": "ijc", "CRD": "cij"}


T = TypeVar("T")


def _arranged(dims: Sequence[T], channels_last: bool) -> list[T]:
    batch, channels, height, width = dims
    return [batch, height, width, channels] if channels_last else [batch, channels, height, width]


def _image_dims(shape: Sequence[T], channels_last: bool) -> list[T]:
    """Batch, channels, height and width."""
    return [shape[axis] for axis in ((0, 3, 1, 2) if channels_last else range(4))]


def _letters(x: Tensor, blocksize: int, mode: str, channels_last: bool) -> tuple[str, str]:
    """The order of the axes with the blocks in the depth, and with them in space."""
    if x.ndim != 4:
        raise ValueError(f"the input must have 4 dimensions, got {x.ndim}")
    if mode not in _DEPTH or blocksize < 1:
        raise ValueError(f"mode must be DCR or CRD and blocksize positive, got '{mode}' and {blocksize}")
    require_static(x, [3 if channels_last else 1])
    deep, wide = ("n", _DEPTH[mode], "h", "w"), ("n", "c", "hi", "wj")
    return "".join(_arranged(deep, channels_last)), "".join(_arranged(wide, channels_last))


def _moved(data: Array, source: str, target: str, **sizes: int) -> Array:
    return data.reshape([sizes[letter] for letter in source]).transpose([source.index(letter) for letter in target])


@operator("blocksize", "mode", "channels_last", padding=aware)
def depth_to_space(x: TensorLike, blocksize: int, *, mode: str = "DCR", channels_last: bool = False) -> Tensor:
    """Spread the channels of each pixel over a square of `blocksize` pixels a side.

    In mode "DCR" the place in the square varies slowest among the channels. In "CRD", as in a pixel shuffle, fastest.

    >>> jaxops.depth_to_space(jnp.zeros((1, 12, 4, 5)), 2).shape
    (1, 3, 8, 10)
    """
    x = as_tensor(x)
    deep, wide = _letters(x, blocksize, mode, channels_last)

    def spread(shape: Sequence[Length]) -> list[Length]:
        n, c, h, w = _image_dims(shape, channels_last)
        return _arranged((n, c // blocksize**2, h * blocksize, w * blocksize), channels_last)

    n, c, h, w = _image_dims(raw(x).shape, channels_last)
    if c % blocksize**2:
        raise ValueError(f"the channels must be a multiple of {blocksize**2}, got {c}")
    data = _moved(raw(x), deep, wide, n=n, c=c // blocksize**2, h=h, w=w, i=blocksize, j=blocksize)
    return padded(data.reshape(spread(raw(x).shape)), spread(x.shape))


@operator("blocksize", "mode", "channels_last", padding=aware)
def space_to_depth(x: TensorLike, blocksize: int, *, mode: str = "DCR", channels_last: bool = False) -> Tensor:
    """The inverse of `depth_to_space`.

    >>> jaxops.space_to_depth(jnp.zeros((1, 3, 8, 10)), 2).shape
    (1, 12, 4, 5)
    """
    x = as_tensor(x)
    deep, wide = _letters(x, blocksize, mode, channels_last)

    def stacked(shape: Sequence[Length]) -> list[Length]:
        n, c, h, w = _image_dims(shape, channels_last)
        return _arranged((n, c * blocksize**2, h // blocksize, w // blocksize), channels_last)

    for size in _image_dims(x.shape, channels_last)[2:]:
        require_at_most(
            size % blocksize, 0, f"height and width must be multiples of {blocksize}; {{value}} is left over"
        )
    n, c, h, w = _image_dims(raw(x).shape, channels_last)
    cropped = refit(raw(x), _arranged((n, c, h - h % blocksize, w - w % blocksize), channels_last))
    data = _moved(cropped, wide, deep, n=n, c=c, h=h // blocksize, w=w // blocksize, i=blocksize, j=blocksize)
    return padded(data.reshape(stacked(raw(x).shape)), stacked(x.shape))
