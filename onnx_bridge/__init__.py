"""Run ONNX models on JAX, or import them as ordinary JAX functions."""

from onnx_bridge import backend
from onnx_bridge._custom import CustomOps, register_op
from onnx_bridge._errors import (
    BridgeError,
    ExecutionError,
    IndexOutOfRangeError,
    InputError,
    ModelError,
    UnsupportedError,
)
from onnx_bridge._session import InferenceSession
from onnx_bridge._to_jax import to_jax

__all__ = [
    "BridgeError",
    "CustomOps",
    "ExecutionError",
    "IndexOutOfRangeError",
    "InferenceSession",
    "InputError",
    "ModelError",
    "UnsupportedError",
    "backend",
    "register_op",
    "to_jax",
]
