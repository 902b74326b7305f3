"""Reading a model's file, and saying what it is when it is not one."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import onnx

from onnx_bridge._graph.errors import InputError, ModelError
from onnx_bridge._graph.signals import reraise_if_from_handler
from onnx_bridge._graph.types import HostArray
from onnx_bridge._loading.hub import HubPath
from onnx_bridge._loading.skim import skim
from onnx_bridge._loading.structure import all_tensors

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


@dataclasses.dataclass(frozen=True)
class ModelFile:
    proto: onnx.ModelProto
    label: str  # how messages refer to it
    path: Path | None = None  # absolute, with the file's own link left unresolved
    weights: Mapping[str, HostArray] = dataclasses.field(default_factory=dict)  # initializers that `proto` leaves empty


def read_model(source: ModelSource, *, weights_apart: bool = False) -> ModelFile:
    """Parse a model, leaving external data where it is. `weights_apart` saves memory, but leaves `proto` incomplete.

    A path may be hf://owner/repo/file.onnx.
    """
    if isinstance(source, onnx.ModelProto):
        return _checked(ModelFile(source, "the model"), b"")
    if isinstance(source, (bytes, bytearray, memoryview)):
        return _parse(bytes(source), "protobuf", "the model's bytes", None)
    if not isinstance(source, (str, os.PathLike)):
        raise InputError(f"a model is a path, bytes or an onnx.ModelProto, got {type(source).__name__}")
    label = f"'{os.fspath(source)}'"
    if (remote := HubPath.parse(source)) is None:
        return _read(Path(source), label, weights_apart)
    _download_data(file := _read(remote.download(), label, weights_apart), remote)
    return file


def download_model(remote: HubPath) -> Path:
    """A model of the Hub in the cache, with its external data beside it."""
    _download_data(_read(path := remote.download(), f"'{path}'", weights_apart=True), remote)
    return path


def _download_data(file: ModelFile, remote: HubPath) -> None:
    entries = (entry for tensor in all_tensors(file.proto) for entry in tensor.external_data)
    for location in sorted({PurePosixPath(entry.value) for entry in entries if entry.key == "location"}):
        if not location.is_absolute() and ".." not in location.parts:  # loading refuses the others
            remote.at(remote.path.parent / location).download()


def _read(path: Path, label: str, weights_apart: bool) -> ModelFile:
    if path.is_dir():
        inside = ", ".join(sorted(file.name for file in path.glob("*.onnx"))[:5])
        raise ModelError(f"{label} is a folder, not a model file" + (f"; it holds {inside}" if inside else ""))
    form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"
    if weights_apart and form == "protobuf" and os.path.isfile(path):
        try:
            with path.open("rb") as file:
                proto, weights = skim(file)
            return _checked(ModelFile(proto, label, path.absolute(), weights), b"")
        except Exception as error:  # whatever is wrong with the file, reading it whole says so
            reraise_if_from_handler(error)
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        reraise_if_from_handler(error)
        raise ModelError(f"cannot read {label}: {getattr(error, 'strerror', None) or error}") from None
    return _parse(data, form, label, path.absolute())


def _parse(data: bytes, form: str, label: str, path: Path | None) -> ModelFile:
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # "onnxtxt is experimental"
            content = data if form == "protobuf" else data.decode("utf-8-sig")
            proto = onnx.load_model_from_string(content, form)
    except Exception as error:  # each of the four parsers has exceptions of its own
        reraise_if_from_handler(error)
        detail = "it is truncated, damaged or another kind of file" if form == "protobuf" else str(error)[:300]
        raise ModelError(f"{label} is not an ONNX model: {_recognise(data) or detail}") from None
    if not data:
        raise ModelError(f"{label} is not an ONNX model: it is empty")
    return _checked(ModelFile(proto, label, path), data)


def _checked(file: ModelFile, data: bytes) -> ModelFile:
    if not file.proto.HasField("graph"):
        raise ModelError(f"{file.label} is not an ONNX model: {_recognise(data) or 'it has no graph'}")
    if not file.proto.opset_import and file.proto.ir_version >= 3:
        raise ModelError(f"{file.label} names no opset: it is truncated or incomplete")
    return file


def _recognise(data: bytes) -> str | None:
    start = data[:512].lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
    if b"<html" in start or b"<!doctype html" in start:
        return "it is an HTML page; download the file itself, not the page that shows it"
    if data[4:8] == b"ORTM":
        return "it is in ONNX Runtime's .ort format; use the .onnx file that it was made from"
    if start.startswith(b"pk\x03\x04"):
        return "it is a zip archive, such as a PyTorch checkpoint"
    return None
