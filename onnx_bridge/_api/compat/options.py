"""ONNX Runtime's option and description classes. `docs/session.md` says which options have an effect."""

import dataclasses
import enum
import os
from collections.abc import Callable, Sequence

import numpy as np

from onnx_bridge._api.compat.ort_value import OrtValue
from onnx_bridge._graph.errors import InputError, UnsupportedError
from onnx_bridge._graph.types import HostArray


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclasses.dataclass(slots=True)
class _Logged:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise InputError(f"no configuration entry {key!r} has been added")
        return self._entries[key]


@dataclasses.dataclass(slots=True)
class SessionOptions(_Logged):
    """Accepted so that programs written for ONNX Runtime run unchanged. Many have no effect here."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _dimensions: dict[str, int] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, HostArray] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _denotations: dict[str, int] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _external_values: dict[str, HostArray] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _external_files: dict[str, memoryview] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix a named dimension of the model's inputs."""
        self._dimensions[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fix the open dimensions of the model's inputs that have this denotation, such as "DATA_BATCH"."""
        self._denotations[denotation.lower()] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Use an `OrtValue` in place of the file's initializer `name`."""
        self._initializers[name] = np.array(value.numpy())

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Give `OrtValue`s for initializers that the model keeps in other files, which then need not exist."""
        if len(names) != len(values):
            raise InputError(f"there are {len(names)} names, but {len(values)} values")
        self._external_values.update(zip(names, (value.numpy() for value in values), strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[bytes | bytearray | memoryview], lengths: Sequence[int]
    ) -> None:
        """Give the contents of the files that the model names as its external data."""
        if not len(names) == len(buffers) == len(lengths):
            raise InputError(f"there are {len(names)} names, {len(buffers)} buffers and {len(lengths)} lengths")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._external_files[os.path.normpath(name)] = memoryview(buffer).cast("B")[:length]

    def register_custom_ops_library(self, path: str) -> None:
        raise UnsupportedError(
            f"cannot load the native operators in '{path}'; supply them with onnx_bridge.register_op"
        )


@dataclasses.dataclass(slots=True)
class RunOptions(_Logged):
    """Set `terminate` from another thread to stop the runs that were given this object."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)


@dataclasses.dataclass(frozen=True)
class NodeArg:
    """An input or output. A dimension is a number, a name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _without_effect(name: str) -> Callable[..., None]:
    def accept(*args: object, **kwargs: object) -> None:
        """Accepted for ONNX Runtime's sake. The bridge has no log, telemetry, thread pool or DLLs of its own."""

    accept.__name__ = accept.__qualname__ = name
    return accept


set_default_logger_severity = _without_effect("set_default_logger_severity")
set_default_logger_verbosity = _without_effect("set_default_logger_verbosity")
set_global_thread_pool_sizes = _without_effect("set_global_thread_pool_sizes")
disable_telemetry_events = _without_effect("disable_telemetry_events")
enable_telemetry_events = _without_effect("enable_telemetry_events")
preload_dlls = _without_effect("preload_dlls")
