"""ONNX Runtime's descriptions of a device and of its memory."""

import dataclasses
import enum

from onnx_bridge._graph.errors import InputError


class OrtDeviceVendorId(enum.IntEnum):
    """The vendors' PCI numbers."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


class OrtMemoryInfoDeviceType(enum.IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceMemoryType(enum.IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


_Kind, _Vendor = OrtMemoryInfoDeviceType, OrtDeviceVendorId
_DEVICES = {
    "cpu": (_Kind.CPU, _Vendor.NONE),
    "gpu": (_Kind.GPU, _Vendor.NONE),
    "cuda": (_Kind.GPU, _Vendor.NVIDIA),
    "dml": (_Kind.GPU, _Vendor.MICROSOFT),
    "webgpu": (_Kind.GPU, _Vendor.NONE),
    "npu": (_Kind.NPU, _Vendor.NONE),
    "cann": (_Kind.NPU, _Vendor.HUAWEI),
}


@dataclasses.dataclass(frozen=True)
class OrtDevice:
    """A kind of device, and which one of that kind. Get one from `make`."""

    _kind: OrtMemoryInfoDeviceType
    _vendor: int
    _id: int
    _memory: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> "OrtDevice":
        if (known := _DEVICES.get(ort_device_name)) is None:
            raise InputError(f"a device's name is one of {', '.join(_DEVICES)}, got {ort_device_name!r}")
        return OrtDevice(known[0], int(known[1] if vendor_id < 0 else vendor_id), device_id)

    def device_type(self) -> int:
        return int(self._kind)

    def device_id(self) -> int:
        return self._id

    def device_vendor_id(self) -> int:
        return self._vendor

    def device_mem_type(self) -> int:
        return int(self._memory)

    @property
    def _platform(self) -> str:
        """Where a value in this device's memory lives here."""
        return "cpu" if self._memory == OrtDeviceMemoryType.HOST_ACCESSIBLE else self._kind.name.lower()


class OrtMemoryInfo:
    """A device's memory. Only the device has an effect, since JAX does the allocating."""

    def __init__(self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType, /) -> None:
        if name not in ("Cpu", "Cuda", "CudaPinned"):
            raise InputError(f"memory is named 'Cpu', 'Cuda' or 'CudaPinned', got {name!r}; create_v2 takes any name")
        self.name, self.allocator_type, self.mem_type = name, allocator_type, mem_type
        self._device = OrtDevice.make("cpu", 0) if name == "Cpu" else OrtDevice.make("cuda", device_id)
        if name == "CudaPinned":
            self._device = dataclasses.replace(self._device, _memory=OrtDeviceMemoryType.HOST_ACCESSIBLE)

    @classmethod
    def create_v2(
        cls,
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
        /,
    ) -> "OrtMemoryInfo":
        is_default = device_mem_type == OrtDeviceMemoryType.DEFAULT
        info = cls("Cpu", allocator_type, 0, OrtMemType.DEFAULT if is_default else OrtMemType.CPU)
        info.name, info._device = name, OrtDevice(device_type, vendor_id, device_id, device_mem_type)
        return info

    @property
    def device_id(self) -> int:
        return self._device.device_id()

    @property
    def device_vendor_id(self) -> int:
        return self._device.device_vendor_id()

    @property
    def device_mem_type(self) -> OrtDeviceMemoryType:
        return self._device._memory
