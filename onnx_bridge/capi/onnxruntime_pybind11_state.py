"""The bridge's errors and options, under the names that ONNX Runtime's native module gives them."""

from onnx_bridge._api.compat.binding import SessionIOBinding
from onnx_bridge._api.compat.devices import (
    OrtAllocatorType,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtMemType,
)
from onnx_bridge._api.compat.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    ModelMetadata,
    NodeArg,
    RunOptions,
    SessionOptions,
)
from onnx_bridge._api.compat.providers import get_all_providers, get_available_providers, get_device
from onnx_bridge._graph.errors import (
    BridgeError,
    ExecutionError,
    InvalidArgument,
    ModelError,
    NoSuchFile,
    UnsupportedError,
)

Fail = BridgeError
InvalidGraph = InvalidProtobuf = ModelError
NotImplemented = UnsupportedError
RuntimeException = ExecutionError


class _NeverRaised(BridgeError):
    """A failure of a part of ONNX Runtime that the bridge does not have. Clients name these in `except` clauses."""


DeviceReset = EngineError = EPFail = ModelLoadCanceled = ModelLoaded = _NeverRaised
ModelRequiresCompilation = NoModel = NotFound = _NeverRaised

__all__ = [
    "DeviceReset",
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelMetadata",
    "ModelRequiresCompilation",
    "NoModel",
    "NoSuchFile",
    "NodeArg",
    "NotFound",
    "NotImplemented",
    "OrtAllocatorType",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "RunOptions",
    "RuntimeException",
    "SessionIOBinding",
    "SessionOptions",
    "get_all_providers",
    "get_available_providers",
    "get_device",
]
