"""Packed copies of JAX arrays. An array never changes, so its copy is kept for as long as the array lives."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import Array

from jaxops._core.padding import Plain
from jaxops._core.settings import Settings
from jaxops._primitives.constant import FEW, Constant

T = TypeVar("T")


class WhileAlive(Generic[T]):
    """Values by the identities of some arrays. Each is dropped as soon as one of its arrays is."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[T, list[weakref.ref[Plain]]]] = {}

    def get(self, arrays: Iterable[Plain], key: Hashable = None) -> tuple[T, list[weakref.ref[Plain]]] | None:
        return self._entries.get((key, *map(id, arrays)))

    def put(self, arrays: Sequence[Plain], value: T, key: Hashable = None) -> tuple[T, list[weakref.ref[Plain]]]:
        owner, whole = weakref.ref(self), (key, *map(id, arrays))

        def drop(_: object) -> None:
            if (alive := owner()) is not None:
                alive._entries.pop(whole, None)

        self._entries[whole] = entry = value, [weakref.ref(each, drop) for each in arrays]
        return entry


_packed: WhileAlive[Any] = WhileAlive()


@dataclasses.dataclass(frozen=True)
class Task:
    """One call of a function that packs. A source is an array, or the position of one among a call's arguments."""

    function: Callable[..., object]
    sources: Sequence[Plain | int]
    options: Mapping[str, Hashable]
    settings: Settings
    may_keep: bool

    def run(self, arguments: Sequence[Any]) -> Any:
        arrays = [arguments[each] if isinstance(each, int) else each for each in self.sources]
        key = self.function, *self.options.items(), self.settings._replace(schedule=None, threads=0)
        if (found := _packed.get(arrays, key)) is not None:
            return found[0]
        views = list(map(np.asarray, arrays))
        device = next((each.sharding for each in arrays if isinstance(each, Array) and each.committed), None)

        def placed(form: object) -> object:
            if not isinstance(form, (np.ndarray, Array)):
                return form
            # A view of its source would keep that alive.
            is_view = any(np.may_share_memory(form, each) for each in views)
            return jax.device_put(np.array(form) if is_view else form, device)

        with self.settings.active():
            forms = jax.tree.map(placed, self.function(*views, **self.options))
        return _packed.put(arrays, forms, key)[0] if self.may_keep else forms


class Packer:
    """Serves the pass while it lowers one call, and notes what must be done again for other arguments."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.tasks: list[tuple[Task, Any]] = []  # those that read arguments, with what they gave
        self._arguments = arguments
        self._sources: dict[int, tuple[np.ndarray, Plain | int]] = {}

    def constant(self, source: Any) -> Constant | None:
        """For an array that the function closes over, or for the position of an argument."""
        array = self._arguments[source] if isinstance(source, int) else source
        if not isinstance(array.dtype, np.dtype) or array.size <= FEW:
            return None

        def read() -> np.ndarray:
            view = np.asarray(array).view()
            self._sources[id(view)] = view, source
            return view

        return Constant(array.shape, array.dtype, read, is_argument=isinstance(source, int))

    def prepare(
        self, function: Callable[..., object], weights: Sequence[np.ndarray], options: Mapping[str, Hashable]
    ) -> Any:
        sources = [self._sources.get(id(each), (None, each))[1] for each in weights]
        # The user may write to a NumPy array that the function closes over, unlike to an imported model's constant.
        may_keep = all(
            each is given or isinstance(each, (int, Array)) for each, given in zip(sources, weights, strict=True)
        )
        task = Task(function, sources, options, Settings.current(), may_keep)
        forms = task.run(self._arguments)
        if any(isinstance(each, int) for each in sources):
            self.tasks.append((task, forms))
        return forms
