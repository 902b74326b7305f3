"""The files in a store. Each carries digests of its content, so one that is damaged is noticed before it is used."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxops.extend import cpu
from onnx_bridge._compile.fingerprints import array_digest, as_bytes, digest
from onnx_bridge._compile.metadata import Json
from onnx_bridge._graph.types import HostArray
from onnx_bridge._loading.reading import read_into
from onnx_bridge._loading.writing import atomic_write

FORMAT_VERSION = 1


class Damaged(Exception):
    """A file of a store is missing, cut short, altered, or made for something else."""


def write_entry(path: Path, key: str, content: Json, code: bytes = b"") -> None:
    """An entry is a line with the digest of the next line, a line of JSON, and then XLA's bytes."""
    header = json.dumps({"version": FORMAT_VERSION, "key": key, "code": digest(code), "content": content})
    with atomic_write(path, durable=False) as file:
        file.writelines([f"{digest(header)}\n{header}\n".encode(), code])


def read_entry(path: Path, key: str, *, with_code: bool = False) -> tuple[Json, bytes]:
    try:
        with path.open("rb") as file:
            expected, line, code = file.readline(), file.readline(), file.read() if with_code else b""
    except OSError as error:
        raise Damaged(f"cannot read '{path}': {error.strerror}") from None
    if digest(line.removesuffix(b"\n")).encode() + b"\n" != expected:
        raise Damaged(f"'{path}' is damaged")
    header = json.loads(line)
    if (header["version"], header["key"]) != (FORMAT_VERSION, key):
        raise Damaged(f"'{path}' was made for another model or release")
    if with_code and digest(code) != header["code"]:
        raise Damaged(f"'{path}' is damaged")
    return header["content"], code


class Place(NamedTuple):
    """Where an array lies: in which file of arrays, and at which byte."""

    content: str  # its digest
    file: str
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def from_json(cls, data: Sequence[Json]) -> "Place":
        content, file, offset, dtype, shape = data
        return cls(content, file, offset, dtype, tuple(shape))


class Arrays:
    """The files of arrays in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, place: Place) -> HostArray:
        """A copy. A mapping would change with the file, and kill the process if that was cut short."""
        path = self._folder / Path(place.file).name
        with contextlib.suppress(OSError, EOFError, TypeError, ValueError), path.open("rb") as file:
            read_into(file, [(place.offset, array := cpu.aligned_empty(place.shape, np.dtype(place.dtype)))])
            if array_digest(array) == place.content:
                return array
        raise Damaged(f"'{path}' is missing or damaged")

    def write(self, arrays: Mapping[str, HostArray]) -> dict[str, Place]:
        """Put `arrays`, which are given by their digests, into a new file that is named after them."""
        name, places = f"{digest(' '.join(arrays))}.arrays", {}
        with atomic_write(self._folder / name, durable=False) as file:
            for content, array in arrays.items():
                places[content] = Place(content, name, file.tell(), array.dtype.name, array.shape)
                file.write(as_bytes(array))  # type: ignore[call-overload, arg-type]
        return places
