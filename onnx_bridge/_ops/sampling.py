"""Operators that draw random numbers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array

import jaxops
from jaxops.extend import aware, same_shape, widened
from onnx_bridge._graph.inputs import Frozen, PlainWeight, Tensor
from onnx_bridge._graph.nodes import Builder
from onnx_bridge._graph.registry import op, rewrite
from onnx_bridge._graph.types import device_dtype, is_float
from onnx_bridge._ops._elementwise import require_float
from onnx_bridge._tracing import trace

_FLOAT = onnx.TensorProto.FLOAT


def _draw(sampler: Callable[..., Array], like: Tensor, dtype: np.dtype, seed: float | None) -> Tensor:
    """Samples in float32 at least. With a seed, every run gives the same ones."""
    wide = jnp.promote_types(dtype, np.float32)
    return jaxops.random_like(trace.random_key(seed), like, sampler, dtype=wide, stable=seed is not None)


def _float_type(code: int | None, default: np.dtype) -> np.dtype:
    dtype = default if code is None else device_dtype(code)
    if not is_float(dtype):
        raise ValueError(f"dtype must be a floating-point type, got {dtype}")
    return dtype


def _template(shape: tuple[int, ...]) -> Array:
    if min(shape, default=0) < 0:
        raise ValueError(f"a size cannot be negative, got shape {list(shape)}")
    return jnp.zeros(shape, np.float32)


@op("RandomNormalLike", random=True, differentiable=False)
def normal_like(
    x: Tensor, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    kind = _float_type(dtype, x.dtype)
    return (_draw(jax.random.normal, x, kind, seed) * scale + mean).astype(kind)


@op("RandomUniformLike", random=True, differentiable=False)
def uniform_like(
    x: Tensor, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    kind = _float_type(dtype, x.dtype)
    samples = (_draw(jax.random.uniform, x, kind, seed) * (high - low) + low).astype(kind)
    if low < high:  # rounding can reach the bound that the range excludes
        samples = jaxops.elementwise(jnp.minimum, samples, np.nextafter(np.array(high, kind), np.array(low, kind)))
    return samples


@op("RandomNormal", padding=aware, random=True, differentiable=False)
def normal(
    *, shape: tuple[int, ...], dtype: int = _FLOAT, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return normal_like(_template(shape), dtype=dtype, mean=mean, scale=scale, seed=seed)


@op("RandomUniform", padding=aware, random=True, differentiable=False)
def uniform(
    *, shape: tuple[int, ...], dtype: int = _FLOAT, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return uniform_like(_template(shape), dtype=dtype, low=low, high=high, seed=seed)


@op("Bernoulli", since=15, random=True, differentiable=False)
def bernoulli(x: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    require_float(x)
    hits = _draw(jax.random.uniform, x, x.dtype, seed) < same_shape(widened, x)
    return hits.astype(x.dtype if dtype is None else device_dtype(dtype))


@op("Multinomial", since=7, random=True, differentiable=False)
def multinomial(
    x: Tensor, *, dtype: int = onnx.TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    require_float(x)
    if dtype not in (onnx.TensorProto.INT32, onnx.TensorProto.INT64) or sample_size < 0:
        raise ValueError(f"dtype must be int32 or int64 and sample_size not negative, got {dtype} and {sample_size}")
    classes = jaxops.categorical(trace.random_key(seed), x, sample_size, stable=seed is not None)
    return classes.astype(device_dtype(dtype))


@op("jaxops::Dropout", random=True)
def random_dropout(
    x: Tensor, ratio: Frozen[PlainWeight], training: PlainWeight, *, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    if any(isinstance(each, np.ndarray) and not each.any() for each in (ratio, training)):
        return x, same_shape(lambda data: jnp.ones(data.shape, bool), x)
    trace.require(~training | ((ratio >= 0) & (ratio < 1)), 0, "ratio must be at least 0 and less than 1")
    data = same_shape(widened, x)
    rate = jnp.where(training.reshape(()), jnp.asarray(ratio).reshape(()).astype(data.dtype), 0)
    kept = _draw(jax.random.uniform, x, np.dtype(np.float32), seed) >= rate
    return (data * kept / (1 - rate)).astype(x.dtype), kept


@rewrite("Dropout", since=10)
def dropout(b: Builder, x: str, ratio: str = "", training_mode: str = "", *, seed: int | None = None) -> list[str]:
    if not training_mode or ((training := b.value(training_mode)) is not None and not training.any()):
        return [x, b.add("ConstantOfShape", b.add("Shape", x), value=np.array([True]))]
    return b.add_many("jaxops::Dropout", [x, ratio or b.constant(np.float32(0.5)), training_mode], 2, seed=seed)


@rewrite("Dropout")
def early_dropout(b: Builder, x: str, ratio: str = "", *, is_test: int = 0, opset: int) -> list[str]:
    """The mask had the data's type, and until opset 7 an attribute chose the mode."""
    result, mask = dropout(b, x, ratio, b.constant(opset < 7 and not is_test))
    return [result, b.add("CastLike", mask, x)]
