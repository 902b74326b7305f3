"""`IOBinding`: a thin layer over `InferenceSession.run_on_device`."""

import ctypes
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from numpy.typing import DTypeLike

from onnx_bridge._api.compat.devices import OrtDevice
from onnx_bridge._api.compat.ort_value import OrtValue, element_dtype, unwrapped
from onnx_bridge._compile.values import to_owned_numpy
from onnx_bridge._graph.errors import InputError, UnsupportedError
from onnx_bridge._graph.inputs import Value
from onnx_bridge._graph.types import FLOAT6, HostArray, ValueType


def _at_address(device_type: str, element_type: DTypeLike | int | None, shape: Sequence[int], address: int) -> OrtValue:
    if device_type != "cpu":
        raise UnsupportedError("JAX cannot adopt a raw device pointer; bind OrtValue.from_dlpack(tensor) instead")
    dtype = element_dtype(element_type)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(shape))


class _UnknownName(InputError, RuntimeError):
    """ONNX Runtime raises a `RuntimeError` for it."""


class _Session(Protocol):
    _inputs: dict[str, ValueType]
    _also_accepted: set[str]
    _positions: dict[str, int]


class IOBinding:
    """Inputs and outputs that stay on the device between runs. Get one from `session.io_binding()`.

    A value that is bound to an input and to an output, such as a key/value cache, is updated in place.
    """

    def __init__(self, session: _Session) -> None:
        self._input_names, self._output_names = [*session._inputs, *session._also_accepted], list(session._positions)
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._allocated: set[str] = set()  # the outputs for which the caller has given no memory

    def bind_cpu_input(self, name: str, arr_on_cpu: HostArray) -> None:
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        _check_name(name, self._input_names, "input")
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.bind_ortvalue_input(name, _at_address(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        _check_name(name, self._output_names, "output")
        if ortvalue._borrowed:
            raise UnsupportedError(
                f"output '{name}' cannot be written into a JAX array, or into another library's memory on a device. "
                "Bind it with bind_output(name), and take the result from get_outputs() through DLPack"
            )
        self._outputs[name] = ortvalue
        self._allocated.discard(name)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, OrtValue(None))
            self._allocated.add(name)
        elif shape is None or element_type is None:
            raise InputError(f"output '{name}' is bound to an address, so it needs an element_type and a shape")
        else:
            self.bind_ortvalue_output(name, _at_address(device_type, element_type, shape, buffer_ptr))

    def get_outputs(self) -> list[OrtValue]:
        """The bound values, which each run refreshes. Those of `bind_output` are empty until the first."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Value]:
        return [to_owned_numpy(unwrapped(value)) for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._allocated.clear()

    def synchronize_inputs(self) -> None:
        jax.block_until_ready(list(map(unwrapped, self._inputs.values())))

    def synchronize_outputs(self) -> None:
        jax.block_until_ready(list(map(unwrapped, self._outputs.values())))

    def _run(self, run_on_device: Callable[..., list[Value]], run_options: object) -> None:
        if not self._outputs:
            raise InputError("no output is bound; call bind_output first")
        uses = Counter(self._inputs.values())
        given = (each for name, each in self._outputs.items() if name not in self._allocated)
        shared = {each for each in given if uses[each] == 1 and _is_numbers(each)}
        with jax.enable_x64(True):
            donated = {name: each._for_overwriting() for name, each in self._inputs.items() if each in shared}
        results = run_on_device(list(self._outputs), self._inputs | donated, run_options, donate=donated.keys())
        holders = Counter(map(id, [*results, *(each._value for each in self._inputs.values())]))
        for (name, value), result in zip(self._outputs.items(), results, strict=True):
            if name in self._allocated:
                value._refresh(result)
            elif value in shared and isinstance(old := value._value, jax.Array) and old.aval == result.aval:
                value._value = result
            else:
                value.update_inplace(result)
            if value._value is result:
                value._exclusive = holders[id(result)] == 1


class SessionIOBinding(IOBinding):
    """ONNX Runtime's native form of `IOBinding`, whose methods take an `OrtDevice`."""

    def bind_input(self, name: str, source: HostArray | OrtDevice, *place: Any) -> None:  # type: ignore[override]
        """Bind an array, or else a device with the element type, shape and address."""
        if isinstance(source, OrtDevice):
            super().bind_input(name, source._platform, source.device_id(), *place)
        else:
            self.bind_cpu_input(name, source)

    def bind_output(self, name: str, device: OrtDevice, *place: Any) -> None:  # type: ignore[override]
        super().bind_output(name, device._platform, device.device_id(), *place)


def _check_name(name: str, known: Sequence[str], role: str) -> None:
    if name not in known:
        raise _UnknownName(f"cannot bind {name!r}: the model has no such {role}; it has {list(known)}")


def _is_numbers(value: OrtValue) -> bool:
    return value.is_tensor() and value._value.dtype != object and value._value.dtype not in FLOAT6
