"""A session's constants on the device, in the forms that lowerings ask for, each made once."""

import contextlib
import functools
import mmap
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops.extend import Constant
from onnx_bridge._compile.fingerprints import array_digest, as_bytes
from onnx_bridge._compile.placement import Placement
from onnx_bridge._graph.types import HostArray
from onnx_bridge._tracing.weights import Weights

_WORTH_SPILLING = 2**16  # bytes in one weight...
_WORTH_A_FILE = 2**24  # ...and in all of them


class ResidentWeights(Weights):
    """Keeps a session's constants on the device. Its executables take them as arguments, and so share them."""

    def __init__(self, constants: dict[str, HostArray], placement: Placement) -> None:
        self._constants, self._placement = constants, placement
        self._names = {id(value): (name, weakref.ref(value)) for name, value in constants.items()}
        self._forms: dict[tuple[object, ...], Any] = {}
        self._placed: dict[tuple[object, ...], tuple[weakref.ref[HostArray], Array]] = {}
        self._resident: dict[int, Array] = {}
        self._restored: dict[str, Array] = {}  # by the digests of their content
        self._lock = threading.RLock()
        self._spill_file = _SpillFile(constants)

    def holds(self, array: object) -> bool:
        return id(array) in self._resident

    def _reader(self, value: HostArray) -> Callable[[], HostArray]:
        """By its name, so that a jaxpr does not keep a weight in memory once it is packed."""
        return functools.partial(self._constants.__getitem__, name) if (name := self._name(value)) else lambda: value

    def restore(self, content: str, read: Callable[[], HostArray]) -> Array:
        """The prepared weight with the digest `content`, which an earlier process has saved."""
        with self._lock:
            if not self._restored:
                for name in list(self._constants):
                    self._spill(name)
            if content not in self._restored:
                placed = self._restored[content] = self._placement.weight(read(), "", False)
                self._resident[id(placed)] = placed
            return self._restored[content]

    def _name(self, value: HostArray) -> str:
        name, alive = self._names.get(id(value), ("", None))
        return name if alive is not None and alive() is value else ""

    def _replace(self, name: str, same: HostArray) -> None:
        self._names[id(same)] = name, weakref.ref(same)
        self._constants[name] = same

    def _spill(self, name: str) -> None:
        if (same := self._spill_file.take(name, self._constants[name])) is not None:
            self._replace(name, same)

    def _prepare_constants(
        self, function: Callable[..., Any], weights: Sequence[Any], options: Mapping[str, object]
    ) -> Any:
        with self._lock:
            names = [None if weight is None else self._name(weight) for weight in weights]
            if "" in names:  # computed on the host during this trace, so it belongs to this executable alone
                return super()._prepare_constants(function, weights, options)
            key = (function, *names, *sorted(options.items()))
            if key not in self._forms:
                with jax.ensure_compile_time_eval():
                    keep = functools.partial(self._keep, name=names[0] or "", source=weights[0])
                    self._forms[key] = jax.tree.map(keep, function(*weights, **options))
                if any(map(self.holds, jax.tree.leaves(self._forms[key]))):
                    for name in filter(None, names):
                        self._spill(name)
            return self._forms[key]

    def _keep(self, form: object, *, name: str, source: HostArray) -> object:
        if not isinstance(form, (np.ndarray, jax.Array)):
            return form
        if (form := np.asarray(form)).size <= Constant.FEW:
            return form
        if self._restored and (restored := self._restored.get(array_digest(form))) is not None:
            return restored
        # Tied weights, such as an embedding and its transpose, come to the same view of the same memory.
        view = (form.ctypes.data, form.shape, form.strides, form.dtype)
        owner, placed = self._placed.get(view, (None, None))
        if placed is None or owner is None or owner() is None:
            placed = self._placement.weight(form, name, form is source)
            self._placed[view] = weakref.ref(form.base if isinstance(form.base, np.ndarray) else form), placed
            self._resident[id(placed)] = placed
        shares = self._placement.shares_host_memory and not self._placement.is_mesh
        if shares and name and (same := _seen_through(np.asarray(placed), form, source)) is not None:
            self._replace(name, same)  # the host's own copy can go
            self._spill_file.leave(name)
        return placed


class _SpillFile:
    """A nameless temporary file for weights that have been prepared.

    A later trace may want another form of one, and the model's own file may have changed by then. Here the weight stays
    at hand, and takes memory only while it is read.
    """

    def __init__(self, constants: Mapping[str, HostArray]) -> None:
        self._offsets: dict[str, int] = {}
        self._size = 0
        for name, value in constants.items():
            if value.nbytes >= _WORTH_SPILLING and value.dtype != object:
                self._offsets[name] = self._size
                self._size += value.nbytes + -value.nbytes % mmap.ALLOCATIONGRANULARITY
        self._spilled: dict[str, int] = {}
        self._mapping: mmap.mmap | None = None

    def leave(self, name: str) -> None:
        self._offsets.pop(name, None)

    def take(self, name: str, value: HostArray) -> HostArray | None:
        """`value` as a view of the file, unless it is one already or should stay where it is."""
        if self._mapping is not None and name in self._spilled and hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED, self._spilled[name], value.nbytes)
        if self._size < _WORTH_A_FILE or (offset := self._offsets.pop(name, None)) is None:
            return None
        is_transposed = value.flags.f_contiguous and not value.flags.c_contiguous
        with contextlib.suppress(OSError):  # without room for the file, the weight stays in memory
            if self._mapping is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115  it lasts as long as this object
                weakref.finalize(self, self._file.close)
                self._file.truncate(self._size)
                self._mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
            self._file.seek(offset)
            self._file.write(as_bytes(value.T if is_transposed else value))  # type: ignore[call-overload, arg-type]
            self._file.flush()
            self._spilled[name] = offset
            return np.ndarray(value.shape, value.dtype, self._mapping, offset, order="F" if is_transposed else "C")
        self._offsets.clear()
        return None


def _seen_through(copy: HostArray, form: HostArray, source: HostArray) -> HostArray | None:
    """`source` as a view of `copy`, if `form`, which it is a copy of, only rearranges the axes of `source`."""
    if (form.ctypes.data, form.size, form.dtype) != (source.ctypes.data, source.size, source.dtype):
        return None
    form_order, source_order = (np.argsort(np.negative(each.strides), kind="stable") for each in (form, source))
    if not (form.transpose(form_order).flags.c_contiguous and source.transpose(source_order).flags.c_contiguous):
        return None
    same = copy.transpose(form_order).reshape(source.transpose(source_order).shape)
    return same.transpose(np.argsort(source_order)) if np.may_share_memory(same, copy) else None
