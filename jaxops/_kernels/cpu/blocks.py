"""Products with constant weights of 2, 4 or 8 bits in blocks. The weights stay packed, and expand only in the cache."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxops._core.operation import is_static
from jaxops._kernels.cpu import dense, images, library, panels
from jaxops._kernels.cpu.call import ffi
from jaxops._kernels.interface import Kernel
from jaxops._kernels.problems import Blocks
from jaxops._primitives.epilogue import Epilogue, result_type


class Packed(NamedTuple):
    """As src/weights.h describes them."""

    codes: Array | np.ndarray
    scales: Array | np.ndarray
    offsets: Array | np.ndarray | None  # None for the middle code


def _shifts(bits: int) -> np.ndarray:
    """Where each code lies in a word."""
    at = np.arange(32 // bits, dtype=np.uint32)
    return at % 4 * 8 + at // 4 * bits


def pack(codes: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None, *_: None, problem: Blocks) -> Packed:
    bits, columns, blocks = problem.bits, problem.n, -(-problem.k // problem.block_size)
    width, mask = panels.panel_width(columns), np.uint32(2**bits - 1)
    stored = np.ascontiguousarray(codes).reshape(columns, -1).view(np.uint32)
    words = np.zeros_like(stored)
    for at, shift in enumerate(_shifts(bits)):
        words |= (stored >> np.uint32(at * bits) & mask) << shift
    if zero_points is not None and zero_points.dtype == np.uint8:
        digits = zero_points.reshape(columns, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(mask)
        zero_points = digits.reshape(columns, -1)[:, :blocks]

    def per_block(values: np.ndarray) -> np.ndarray:
        return panels.into_panels(values.reshape(columns, blocks).astype(np.float32).T[None], width)[0]

    offsets = None if zero_points is None else per_block(zero_points)
    return Packed(panels.into_panels(words.T[None], width), per_block(scales), offsets)


def _pack_with_short_scales(*stored: np.ndarray | None, problem: Blocks) -> Packed:
    """Scales are a fifth of what a token reads of 4-bit weights, and 16 bits often hold them exactly."""
    packed = pack(*stored, problem=problem)  # type: ignore[arg-type]
    scales = np.asarray(packed.scales)
    with np.errstate(over="ignore"):
        halves = (scales.astype(dtype) for dtype in (jnp.bfloat16, np.float16))
        return packed._replace(scales=next((each for each in halves if (each == scales).all()), scales))


def unpack(weights: Packed, problem: Blocks) -> Array:
    words = panels.from_panels(jnp.asarray(weights.codes), problem.n)[0]
    codes = words[:, None] >> _shifts(problem.bits)[None, :, None] & np.uint32(2**problem.bits - 1)
    values = codes.reshape(-1, problem.block_size, problem.n).astype(np.float32)

    def per_block(packed: Array | np.ndarray) -> Array:
        return panels.from_panels(jnp.asarray(packed, np.float32)[None], problem.n)[0, :, None]

    offsets = 2 ** (problem.bits - 1) if weights.offsets is None else per_block(weights.offsets)
    return ((values - offsets) * per_block(weights.scales)).reshape(-1, problem.n)[: problem.k]


def _apply(
    x: Array, weights: Packed, epilogue: Epilogue, sizes: Array | None, problem: Blocks, *, rounds: bool = False
) -> Array:
    """If it `rounds`, each block of `x` is first rounded to 255 levels."""
    x, dtype = images.as_image(x.astype(np.float32)), result_type(problem.dtype, epilogue)
    y = ffi(
        "multiply_blocks" if rounds else "convolve",
        ShapeDtypeStruct((*x.shape[:-1], problem.n), dense.stored_type(dtype)),
        {
            "input": x,
            "weights": weights.codes,
            "scales": weights.scales,
            "offsets": weights.offsets,
            "sizes": images.image_sizes(sizes),
        },
        {"": epilogue},
        window=images.window_numbers(images.POINT),
        groups=1,
        form=panels.Form.BLOCKS,
        bits=problem.bits,
        block_size=problem.block_size,
        vnni=library.current().has_vnni,
        matrix_unit=rounds and library.current().has_matrix_unit,
    )
    return y.reshape(*problem.rows, problem.n).astype(dtype)


def _supports(problem: Blocks) -> bool:
    suits = problem.constant and problem.is_linear and problem.dtype in dense.FLOATS
    return suits and library.is_usable() and is_static(*problem.rows, problem.k, problem.n)


def _can_round(problem: Blocks) -> bool:
    """Without VNNI, x86 has a product of bytes that cannot saturate only for codes of under 8 bits."""
    if not (problem.may_round and _supports(problem)):
        return False
    return library.current().has_vnni or (problem.bits < 8 and library.current().library in ("avx2", "avx512"))


KERNELS: tuple[Kernel[Blocks], ...] = (
    Kernel("native", _apply, pack, _supports, is_native=True),
    Kernel("native_int8", functools.partial(_apply, rounds=True), _pack_with_short_scales, _can_round, is_native=True),
)
