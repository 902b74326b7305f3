"""Exact integer convolution on the float32 lowerings.

Codes less their zero points are whole numbers of at most 255, so float32 sums are exact until they pass 2**24.
A kernel that could take them further is cut into pieces, whose results are added as integers.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._conv import forward
from jaxops._quantization.matmul import EXACT_IN_FLOAT32

Span = tuple[int, int]
Piece = tuple[Span, Span]  # the input channels of each group, and the taps

_LARGEST = 255
_MOST_WEIGHT = EXACT_IN_FLOAT32 // _LARGEST


def centred(codes: Any, zero_point: Any, name: str) -> Any:
    """Codes less their zero point, one number or one for each index of the first axis, as float32."""
    if codes.dtype not in (np.int8, np.uint8):
        raise ValueError(f"{name} must be int8 or uint8, got {codes.dtype}")
    if zero_point is None:
        return codes.astype(np.float32)
    if zero_point.dtype != codes.dtype or (zero_point.size != 1 and zero_point.shape != codes.shape[:1]):
        raise ValueError(
            f"the zero point of {name} must be {codes.dtype}, one number or {codes.shape[0]}, "
            f"got {zero_point.dtype} of shape {zero_point.shape}"
        )
    return codes.astype(np.float32) - zero_point.astype(np.float32).reshape(
        (zero_point.size,) + (1,) * (codes.ndim - 1)
    )


def _spans(length: int, step: int) -> list[Span]:
    return [(start, min(start + step, length)) for start in range(0, length, step)]


def plan_pieces(w: Any, zero_point: Any) -> list[Piece]:
    """Pieces that are exact for any input. NumPy weights are looked at, which nearly always saves some."""
    channels, taps = w.shape[1], math.prod(w.shape[2:])
    if not w.size:
        return [((0, channels), (0, taps))]
    most_terms = _MOST_WEIGHT // _LARGEST
    safe_step = max(most_terms // taps, 1)
    if isinstance(w, np.ndarray):
        weight = np.abs(centred(w, zero_point, "w")).reshape(len(w), channels, taps).sum(-1, dtype=np.float64)
        for count in range(max(int(weight.sum(-1).max()) // _MOST_WEIGHT, 1), -(-channels // safe_step) + 1):
            spans = _spans(channels, -(-channels // count))
            if all(weight[:, start:stop].sum(-1).max() <= _MOST_WEIGHT for start, stop in spans):
                return [(span, (0, taps)) for span in spans]
    return [(span, some) for span in _spans(channels, safe_step) for some in _spans(taps, most_terms)]


def prepare_piece(w: Any, zero_point: Any, *, piece: Piece, lowering: str, groups: int) -> Any:
    """One piece of the kernel, for `lowering`. It takes NumPy or JAX arrays."""
    (first, last), (first_tap, last_tap) = piece
    taps = np.arange(math.prod(w.shape[2:])).reshape(1, 1, *w.shape[2:])
    kept = ((taps >= first_tap) & (taps < last_tap)).astype(np.float32)
    return forward.prepare(centred(w[:, first:last], zero_point, "w") * kept, lowering=lowering, groups=groups)


def channels_of(x: Array, piece: Piece, groups: int, channels_last: bool) -> Array:
    """The input channels that a piece reads."""
    (first, last), _ = piece
    axis = x.ndim - 1 if channels_last else 1
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if (last - first) * groups == x.shape[axis]:
        return x
    grouped = x.reshape(*before, groups, x.shape[axis] // groups, *after)
    return jnp.reshape(
        grouped[(slice(None),) * (axis + 1) + (slice(first, last),)], (*before, groups * (last - first), *after)
    )
