"""ONNX's attributes for a sliding window, as the options of `jaxops`."""

from collections.abc import Sequence
from typing import TypeAlias, TypedDict

from jaxops.extend import Dim

Ints: TypeAlias = Sequence[int] | None
_AUTO_PADS = {"VALID": "VALID", "SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER"}


class WindowOptions(TypedDict):
    """How a window slides, as `jaxops.conv` and the pools take it."""

    strides: int | Sequence[int]
    pads: int | Sequence[int] | str
    dilations: int | Sequence[int]


def window_options(auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> WindowOptions:
    if auto_pad not in ("", "NOTSET", *_AUTO_PADS):
        raise ValueError(f"auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER, got {auto_pad!r}")
    return {"strides": strides or 1, "pads": _AUTO_PADS.get(auto_pad, pads or 0), "dilations": dilations or 1}


def check_kernel_shape(kernel_shape: Ints, weights: Sequence[Dim]) -> None:
    if kernel_shape and len(weights) > 2 and tuple(kernel_shape) != tuple(weights[2:]):
        raise ValueError(f"kernel_shape is {kernel_shape}, but the weights have a kernel of {tuple(weights[2:])}")
