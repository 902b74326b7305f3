"""NumPy versions of the operators that quantisers leave on every weight, so that folding them compiles nothing.

Log and Sqrt are here because XLA would take a subnormal constant for zero.

Each is a second implementation of its operator, and is tested against the device's. A kernel returns NotImplemented
for whatever is unusual or malformed, and the adapter then decides.
"""

from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np

from onnx_bridge._graph.nodes import Node
from onnx_bridge._graph.types import HostArray, numpy_dtype

_Result: TypeAlias = HostArray | NotImplementedType
_FLOATS = (np.float32, np.float16)


def fold_in_numpy(node: Node, inputs: Sequence[HostArray | None]) -> _Result:
    """The node's result, or NotImplemented."""
    if (kernel := _KERNELS.get(node.kind)) is None:
        return NotImplemented
    with np.errstate(all="ignore"):
        return kernel(*inputs, **node.attributes)


def _spread(parameter: HostArray, shape: tuple[int, ...], axis: int, block_size: int) -> HostArray | None:
    """A scale or zero point that broadcasts against `shape`, if it fits."""
    if block_size < 0:
        return None
    if parameter.size == 1:
        return parameter.reshape(())
    if not -len(shape) <= axis < len(shape):
        return None
    axis %= len(shape)
    if not block_size:
        return parameter.reshape(-1, *[1] * (len(shape) - axis - 1)) if parameter.shape == (shape[axis],) else None
    if parameter.shape != (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :]):
        return None
    return parameter.take(np.arange(shape[axis]) // block_size, axis)


def _dequantize(
    x: HostArray,
    scale: HostArray,
    zero_point: HostArray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> _Result:
    dtype = numpy_dtype(output_dtype) if output_dtype else scale.dtype
    zero_point = np.zeros((), x.dtype) if zero_point is None else zero_point
    step, zero = (_spread(each, x.shape, axis, block_size) for each in (scale, zero_point))
    if step is None or zero is None or dtype not in _FLOATS or scale.dtype not in _FLOATS:
        return NotImplemented
    if not jnp.issubdtype(x.dtype, jnp.integer) or x.dtype != zero.dtype or not np.can_cast(x.dtype, np.int32):
        return NotImplemented
    steps = (x.astype(np.int32) - zero.astype(np.int32)).astype(np.float32)
    return (steps * step.astype(np.float32)).astype(dtype, copy=False)


def _quantize(
    x: HostArray,
    scale: HostArray,
    zero_point: HostArray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    opset: int,
) -> _Result:
    named = numpy_dtype(output_dtype) if output_dtype else np.dtype(np.uint8)
    zero_point = np.zeros((), named) if zero_point is None else zero_point
    dtype = zero_point.dtype
    step, zero = (_spread(each, x.shape, axis, block_size) for each in (scale, zero_point))
    if step is None or zero is None or precision or x.dtype != np.float32 or scale.dtype != np.float32:
        return NotImplemented
    if not jnp.issubdtype(dtype, jnp.integer) or dtype.itemsize > 2 or (output_dtype and named != dtype):
        return NotImplemented
    codes, bounds = np.rint(x / step) + zero.astype(np.float32), jnp.iinfo(dtype)
    return np.minimum(np.fmax(codes, bounds.min), bounds.max).astype(np.int32).astype(dtype)  # NaN is the least code


def _clip(x: HostArray, low: HostArray | None = None, high: HostArray | None = None, **others: object) -> _Result:
    """Training with fewer than 8 bits puts one between quantising a weight and dequantising it."""
    bounds = [each for each in (low, high) if each is not None]
    if x.dtype.kind not in "iu" or others.keys() - {"opset"} or any(b.dtype != x.dtype or b.ndim for b in bounds):
        return NotImplemented
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _on_floats(function: np.ufunc) -> Callable[[HostArray], _Result]:
    return lambda x: np.asarray(function(x)) if x.dtype in (np.float32, np.float64) else NotImplemented


_KERNELS: dict[str, Callable[..., _Result]] = {
    "Clip": _clip,
    "DequantizeLinear": _dequantize,
    "Log": _on_floats(np.log),
    "QuantizeLinear": _quantize,
    "Sqrt": _on_floats(np.sqrt),
}
