"""Exact integer convolution on the float32 lowerings.

Codes less their zero points are whole numbers of at most 255, so float32 sums are exact until they pass 2**24.
A kernel that could take them further is cut into pieces, whose results are added as integers.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.padding import Plain
from jaxops._core.settings import current_platform, use_precision
from jaxops._kernels.interface import Kernel, best
from jaxops._kernels.problems import Codes, Conv
from jaxops._kernels.xla import conv
from jaxops._kernels.xla.integer_matmul import EXACT_IN_FLOAT32
from jaxops._primitives.epilogue import Epilogue, finish_integers

Span = tuple[int, int]

_LARGEST = 255
_MOST_WEIGHT = EXACT_IN_FLOAT32 // _LARGEST


@functools.partial(jax.tree_util.register_dataclass, data_fields=["weights"], meta_fields=["channels"])
@dataclasses.dataclass(frozen=True)
class Piece:
    weights: object  # as a float kernel has prepared them
    channels: Span  # of each group of the input


def centred(codes: Plain, zero_point: Plain | None) -> Plain:
    """Codes less their zero point, one number or one for each index of the first axis, as float32."""
    values = codes.astype(np.float32)
    return values if zero_point is None else values - zero_point.astype(np.float32).reshape(-1, *[1] * (codes.ndim - 1))


def _spans(length: int, step: int) -> list[Span]:
    return [(start, min(start + step, length)) for start in range(0, length, step)]


def _plan_pieces(w: Plain) -> list[tuple[Span, Span]]:
    """The channels and taps of pieces that are exact for any input.

    NumPy weights are looked at, which nearly always saves some.
    """
    channels, taps = w.shape[1], math.prod(w.shape[2:])
    most_terms = _MOST_WEIGHT // _LARGEST
    safe_step = max(most_terms // taps, 1)
    if isinstance(w, np.ndarray):
        weight = np.abs(w).reshape(len(w), channels, taps).sum(-1, dtype=np.float64)
        for count in range(max(int(weight.sum(-1).max()) // _MOST_WEIGHT, 1), -(-channels // safe_step) + 1):
            spans = _spans(channels, -(-channels // count))
            if all(weight[:, start:stop].sum(-1).max() <= _MOST_WEIGHT for start, stop in spans):
                return [(span, (0, taps)) for span in spans]
    return [(span, some) for span in _spans(channels, safe_step) for some in _spans(taps, most_terms)]


def _in_floats(problem: Conv, channels: Span) -> Conv:
    inputs = problem.groups * (channels[1] - channels[0])
    return dataclasses.replace(problem, in_channels=inputs, dtype=np.dtype(np.float32))


def prepare(w: Plain, zero_point: Plain | None, *, problem: Conv) -> list[Piece]:
    w, taps, pieces = centred(w, zero_point), np.arange(problem.taps).reshape(1, 1, *w.shape[2:]), []
    for channels, (first, last) in _plan_pieces(w):
        part, kept = _in_floats(problem, channels), ((taps >= first) & (taps < last)).astype(np.float32)
        pieces.append(Piece(best(conv.KERNELS, part).prepare(w[:, slice(*channels)] * kept, problem=part), channels))
    return pieces


def apply(x: Codes, pieces: list[Piece], epilogue: Epilogue, sizes: Array | None, problem: Conv) -> Array:
    grouped, sums = centred(*x).reshape(*x.codes.shape[:-1], problem.groups, -1), []
    for piece in pieces:
        part = _in_floats(problem, piece.channels)
        data = grouped[..., slice(*piece.channels)].reshape(*grouped.shape[:-2], part.in_channels)
        with use_precision("float32"):
            y = best(conv.KERNELS, part).apply(data, piece.weights, (), sizes, part)
        # A GPU library may use a transform of its own accord, and land beside the whole number.
        sums.append((y if current_platform() == "cpu" else jnp.round(y)).astype(jnp.int32))
    return finish_integers(functools.reduce(lax.add, sums), epilogue)


FLOAT32: Kernel[Conv] = Kernel("float32", apply, prepare)
