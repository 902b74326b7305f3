"""Adapters from ONNX operators to `jaxops`, by family."""

import importlib
import pkgutil


def declare_all() -> None:
    """Import every family, which fills the registry."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
