"""Where ONNX Runtime defines its session and values."""

from onnx_bridge._api.compat.binding import IOBinding
from onnx_bridge._api.compat.devices import OrtDevice, OrtDeviceVendorId
from onnx_bridge._api.compat.ort_value import OrtValue
from onnx_bridge._api.session import InferenceSession

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtDeviceVendorId", "OrtValue", "Session"]
