"""Float operators whose weights are quantised in blocks."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops.extend import exact_divide, matmul_in_blocks, normalize_axis
from onnx_bridge._graph.inputs import Frozen, PlainWeight, Tensor
from onnx_bridge._graph.nodes import Builder
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._ops._indices import check_range
from onnx_bridge._tracing import trace

_INT8_ACCURACY = 4


def _check_format(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise NotImplementedError(f"bits must be 2, 4 or 8, got {bits}")
    if block_size < 16 or block_size & (block_size - 1):
        raise ValueError(f"block_size must be a power of two and at least 16, got {block_size}")


@rewrite("com.microsoft::MatMulNBits")
def matmul_n_bits(
    b: Builder,
    a: str,
    codes: str,
    scales: str,
    zero_points: str = "",
    g_idx: str = "",
    bias: str = "",
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least accuracy that will do
    weight_prepacked: int = 0,
) -> str:
    _check_format(bits, block_size)
    if weight_prepacked:
        raise NotImplementedError("weights that are prepacked for one GPU kernel are not supported")
    inputs = (a, codes, scales, zero_points, g_idx, bias)
    options = {"shape": (K, N), "bits": bits, "block_size": block_size}
    return b.add("jaxops::MatMulNBits", *inputs, may_round=accuracy_level == _INT8_ACCURACY, **options)


@op("jaxops::MatMulNBits", heavy=True)
def checked_matmul_n_bits(
    a: Tensor,
    codes: Array,
    scales: Frozen[Array],
    zero_points: Frozen[Array | None] = None,
    groups: Array | None = None,
    bias: Array | None = None,
    *,
    shape: tuple[int, int],
    bits: int,
    block_size: int,
    may_round: bool,
) -> Tensor:
    blocks = -(-shape[0] // block_size)
    if groups is not None and codes.size:
        check_range(groups, blocks, "g_idx holds {value}, but there are {limit} blocks")
    if bias is not None and bias.shape != shape[1:]:
        raise ValueError(f"the bias must have shape {shape[1:]}, got {bias.shape}")
    stored = [codes, scales, zero_points, groups]
    options = {"shape": shape, "bits": bits, "block_size": block_size}
    return matmul_in_blocks(a, stored, bias, form="linear", sizes=shape, options=options, may_round=may_round)


@op("com.microsoft::MatMulBnb4", heavy=True)
def matmul_bnb4(
    a: Tensor,
    codes: Array,
    absmax: Frozen[Array],
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,  # it only tells ONNX Runtime which results to keep for the backward pass
) -> Tensor:
    _check_format(4, block_size)
    if quant_type not in (0, 1):
        raise ValueError(f"quant_type must be 0 (FP4) or 1 (NF4), got {quant_type}")
    sizes = (K, N) if transB else (N, K)
    options = {
        "shape": (N, K),
        "codebook": ("fp4", "nf4")[quant_type],
        "block_size": block_size,
        "transpose": bool(transB),
    }
    return matmul_in_blocks(a, [codes, absmax], form="codebook", sizes=sizes, options=options)


@op("com.microsoft::MatMulBlockQuantizedFp8Weight", heavy=True)
def matmul_float8(
    a: Tensor,
    codes: Frozen[Array],
    scales: Frozen[Array],
    a_scale: Frozen[Array | None] = None,
    bias: Array | None = None,
    *,
    block_size: int = 128,
) -> Tensor:
    if a_scale is not None:
        a = jaxops.elementwise(_through_float8, a, a_scale.reshape(()))
    return _times_floats(a, [codes, scales, None], bias, 8, block_size)


def _through_float8(x: Array, step: Array) -> Array:
    most = float(jnp.finfo(jnp.float8_e4m3fn).max)
    rounded = jnp.clip(exact_divide(x.astype(np.float32), step), -most, most).astype(jnp.float8_e4m3fn)
    return (rounded.astype(np.float32) * step).astype(x.dtype)


@op("com.microsoft::MatMulBlockQuantizedFp4Weight", heavy=True)
def matmul_float4(
    a: Tensor,
    codes: Array,
    scales: Array,
    factor: Frozen[Array],
    input_scale: Frozen[Tensor | None] = None,  # it has no effect in ONNX Runtime either
    bias: Array | None = None,
    *,
    block_size: int = 16,
) -> Tensor:
    return _times_floats(a, [codes, scales, factor], bias, 4, block_size)


def _times_floats(a: Tensor, stored: list[Array | None], bias: Array | None, bits: int, block_size: int) -> Tensor:
    shape = () if stored[0] is None else stored[0].shape
    if len(shape) != 2 or block_size < 1 or (bias is not None and bias.shape != shape[:1]):
        raise ValueError(
            f"B must be a matrix with a bias for each row, and block_size positive, got {shape}, {block_size}"
        )
    sizes = (shape[1] * 8 // bits, shape[0])
    options = {"shape": sizes, "bits": bits, "block_size": block_size}
    return matmul_in_blocks(a, stored, bias, form="float", sizes=sizes, options=options)


def _in_whole_bytes(codes: Array) -> Array:
    """Codes in a type that a gather can address, with the same values."""
    if codes.dtype not in (jnp.int4, jnp.uint4, jnp.float4_e2m1fn):
        return codes
    return codes.astype(jnp.float8_e4m3fn if codes.dtype == jnp.float4_e2m1fn else np.int8)


@op("com.microsoft::GatherBlockQuantized", differentiable=False)
def gather_block_quantized(
    data: PlainWeight,
    indices: Tensor,
    scales: Frozen[Array],
    zero_points: PlainWeight | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    axis, block_axis = normalize_axis(gather_axis, data.ndim), normalize_axis(quantize_axis, data.ndim)
    if jnp.issubdtype(data.dtype, jnp.floating):
        if zero_points is not None:
            raise ValueError(f"{data.dtype} data takes no zero points")
        block_size = block_size or max(data.shape[block_axis], 1)
    else:
        _check_format(bits, block_size)
    packed_bits = bits if data.dtype == np.uint8 else None
    codes = trace.prepare(_in_whole_bytes, data)
    offsets = None if zero_points is None else trace.prepare(_in_whole_bytes, zero_points)
    return jaxops.gather_dequantized(
        codes, indices, scales, offsets, axis=axis, block_axis=block_axis, block_size=block_size, bits=packed_bits
    )
