"""Giving this package to programs that import `onnxruntime`, and reaching the real one behind it."""

import contextlib
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_NAME = "onnxruntime"
_SUBMODULES = (
    "",
    ".backend",
    ".capi",
    ".capi._pybind_state",
    ".capi.onnxruntime_inference_collection",
    ".capi.onnxruntime_pybind11_state",
    ".transformers",
    ".transformers.io_binding_helper",
)
_TOOLS = ("quantization", "tools", "transformers")  # they prepare model files, and stay ONNX Runtime's own
# It has a module, and metadata in the old form of one file, since a wheel cannot hold a second .dist-info folder.
_STAND_IN = str(Path(__file__).with_name("stand_in"))
_real: dict[str, ModuleType] = {}  # ONNX Runtime's modules while ours have their names; it cannot be loaded twice


def install() -> None:
    """From here on, `import onnxruntime` gives this package, submodules included.

    Call it before importing the library that uses ONNX Runtime, which need not be installed. It holds for this
    process and for its `multiprocessing` workers. Its tools, such as `onnxruntime.quantization`, stay the real ones.
    """
    if not _is_installed() and sys.modules.get(_NAME) is not None:
        warnings.warn(
            "onnxruntime was imported before onnx_bridge.install(), and the modules that imported it will keep it",
            stacklevel=2,
        )
    _put_in_place()


@contextlib.contextmanager
def uninstalled() -> Iterator[None]:
    """Within this block, `import onnxruntime` gives the real one or fails, as if `install` had not been called."""
    if not _is_installed():
        yield
        return
    _take_modules()
    sys.modules.update(_real)
    sys.path[:] = [entry for entry in sys.path if entry != _STAND_IN]
    try:
        yield
    finally:
        _put_in_place()


class _ToolImporter:
    """Imports ONNX Runtime's tools from the real package. They run on it too, since they need its optimiser."""

    @classmethod
    def find_spec(cls, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, cls) if _is_tool(name) and _is_installed() else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(placeholder: ModuleType) -> None:
        name = f"{_NAME}.{placeholder.__name__.partition('.')[2]}"
        with uninstalled():
            if importlib.util.find_spec(_NAME) is None:
                message = f"{name} is ONNX Runtime's own, and onnx_bridge has none; `pip install onnxruntime` brings it"
                raise ModuleNotFoundError(message, name=_NAME)
            module = importlib.import_module(name)
        sys.modules[placeholder.__name__] = module


def _is_tool(name: str) -> bool:
    """`from onnxruntime import tools` asks for it under our package's name."""
    package, _, inner = name.partition(".")
    return package in (_NAME, "onnx_bridge") and inner.partition(".")[0] in _TOOLS and f".{inner}" not in _SUBMODULES


def _is_installed() -> bool:
    return sys.modules.get(_NAME) is sys.modules["onnx_bridge"]


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == _NAME}


def _put_in_place() -> None:
    ours = {_NAME + each: importlib.import_module(f"onnx_bridge{each}") for each in _SUBMODULES}
    if not _is_installed():
        _real.update(_take_modules())
    tools = {name: module for name, module in _real.items() if _is_tool(name)}
    sys.modules.update(ours | tools)
    for name, module in tools.items():
        parent, _, child = name.rpartition(".")
        if parent in ours:
            setattr(ours[parent], child, module)
    if _ToolImporter not in sys.meta_path:
        sys.meta_path.insert(0, _ToolImporter)
    if _STAND_IN not in sys.path:
        # No earlier than it must be: programs take the first entry for their own folder.
        holders = (at for at, entry in enumerate(sys.path) if PathFinder.find_spec(_NAME, [entry]))
        sys.path.insert(next(holders, len(sys.path)), _STAND_IN)
