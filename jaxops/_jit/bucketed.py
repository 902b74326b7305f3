"""The host shape pass for a user's own function."""

import dataclasses
import functools
import sys
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jaxops._core.buckets import bucket
from jaxops._core.dispatch import is_on_tape
from jaxops._core.host import resized
from jaxops._core.padded import Padded
from jaxops._core.padding import is_padded, padded, refit
from jaxops._core.shape_pass import ShapePass
from jaxops._core.size import Dim, NeedsExact, Size, resolved
from jaxops._core.size_trace import SizeTrace
from jaxops._jit.in_axes import InAxes, Place, is_open, is_traced, varying_axes

P = ParamSpec("P")
_ADVICE = (
    "Inside bucketed, a function of jax.numpy takes neither a varying array nor its size. For the array, use an "
    "operator of jaxops, or .map(). For the size, write jnp.asarray(x.shape[0])."
)


def bucketed(function: Callable[P, object], in_axes: InAxes = 0) -> Callable[P, Any]:
    """Jit `function` so that some axes of its arguments may vary in size, with few compilations.

    Each varying axis is padded to a power of two, and `function` gets that argument as a `Padded`. It may use the
    operators of `jaxops`, and compute with `x.shape` or branch on it. The results come back at their true sizes.
    Where something needs a plain `int` for a size, that axis is compiled for each size that comes, as under `jit`.
    Given a `Padded` under `jit` or inside another such function, it only calls `function`.

    Args:
        in_axes: the varying axes of the positional arguments, as in `jax.vmap`: one for all, or a pytree prefix
            with one for each. None marks an argument that does not vary, and a tuple gives an array several axes.
            Keyword arguments do not vary. Strings and other objects that are not arrays are static.

    >>> centred = jaxops.bucketed(lambda x: x - jaxops.reduce_mean(x))
    >>> centred(jnp.array([1.0, 3.0])), centred(jnp.array([1.0, 2.0, 6.0]))  # one compilation serves both
    (Array([-1.,  1.], dtype=float32), Array([-2., -1.,  3.], dtype=float32))
    """
    if not callable(function):
        raise TypeError(f"bucketed needs a function, got {type(function).__name__}")
    return _Bucketed(function, in_axes)


class _Bucketed:
    """It acts as a function does: it can be a method, and is pickled without what it has compiled."""

    def __init__(self, function: Callable[..., object], in_axes: InAxes) -> None:
        functools.update_wrapper(self, function)
        self._function, self._in_axes = function, in_axes
        self._caches: dict[Hashable, _ExecutableCache] = {}

    def __call__(self, *args: object, **kwargs: object) -> object:
        leaves, structure = jax.tree.flatten((args, kwargs), is_padded)
        if any(map(is_open, leaves)):  # the caller's trace has the sizes already
            return self._function(*args, **kwargs)
        leaves = [x.trim() if isinstance(x, Padded) else x for x in leaves]
        places = [(at, axis) for at, axes in enumerate(varying_axes(self._in_axes, args)) for axis in axes]
        static = tuple(None if is_traced(x) else x for x in leaves)
        key, caches = (structure, static, tuple(places)), self._caches
        cache = caches.get(key) or caches.setdefault(key, _ExecutableCache(self._function, structure, static))
        return cache.call([x if is_traced(x) else None for x in leaves], places)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:  # a decorator has taken the function's name
            return name
        return bucketed, (self._function, self._in_axes)


@dataclasses.dataclass
class _ExecutableCache:
    """All that is compiled for arguments of one structure."""

    function: Callable[..., object]
    structure: PyTreeDef
    static: tuple[object, ...]
    exact: set[Place] = dataclasses.field(default_factory=set)
    executables: dict[Hashable, list["_Executable"]] = dataclasses.field(default_factory=dict)
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)

    def call(self, arrays: list[Any], varying: list[Place]) -> object:
        places = [place for place in varying if place not in self.exact]
        numbers = [arrays[at].shape[axis] for at, axis in places]
        capacities = [list(np.shape(x)) for x in arrays]
        for (at, axis), size in zip(places, numbers, strict=True):
            capacities[at][axis] = bucket(size)
        operands = [
            x if list(np.shape(x)) == shape else (refit if isinstance(x, jax.core.Tracer) else resized)(x, tuple(shape))
            for x, shape in zip(arrays, capacities, strict=True)
        ]
        roots = np.array(numbers, np.int32)
        key = tuple(places), *(None if x is None else jax.typeof(x) for x in operands)
        for executable in self.executables.get(key, ()):
            if (sizes := executable.shape_pass(numbers)) is not None:
                return executable.results(executable.jitted(roots, operands), sizes)
        with self.lock:
            executable = _Executable(self, places, numbers)
            try:
                outputs = executable.jitted(roots, operands)
            except NeedsExact as error:
                self.exact.update([places[root.index] for root in error.roots] or places)
                if not places:
                    raise
                return self.call(arrays, varying)
            except (TypeError, ValueError) as error:
                if "Padded" in str(error) or "__jax_array__" in str(error):
                    error.add_note(_ADVICE)
                raise
            self.executables.setdefault(key, []).append(executable)
        return executable.results(outputs, executable.shape_pass(numbers))


class _Trace(SizeTrace):
    """The function may hold JAX transformations of its own, so nothing computed inside one may be kept."""

    guards_gradients = True
    keeps_small_sizes = True

    def size_on_device(self, size: Size) -> Array:
        with self.inner_scope():
            return super().size_on_device(size)


class _Executable:
    """The function as it is traced for these true sizes. It serves all others that pass its shape pass."""

    def __init__(self, cache: _ExecutableCache, places: list[Place], numbers: list[int]) -> None:
        self.shape_pass: ShapePass
        self._structure: PyTreeDef
        self._cache, self._places, self._numbers = cache, places, numbers
        self.jitted = jax.jit(self._traced)

    def _traced(self, root_values: Array, operands: list[Any]) -> list[object]:
        with _Trace().active() as trace:
            shapes: dict[int, list[Dim]] = {at: list(operands[at].shape) for at, _ in self._places}
            roots = []
            for index, ((at, axis), number) in enumerate(zip(self._places, self._numbers, strict=True)):
                roots.append(trace.root(root_values[index], number, operands[at].shape[axis]))
                shapes[at][axis] = roots[-1]
            leaves = [
                fixed if x is None else padded(x, shapes[at]) if at in shapes else x
                for at, (x, fixed) in enumerate(zip(operands, self._cache.static, strict=True))
            ]
            args, kwargs = self._cache.structure.unflatten(leaves)
            results, self._structure = jax.tree.flatten(self._cache.function(*args, **kwargs), is_padded)
            # A gradient would leave its sizes behind, and a copy of it does not.
            results = [dataclasses.replace(x) if isinstance(x, Padded) else x for x in results]
            # The true sizes of each result that has some on the tape. None stands for the shape pass's next value.
            self._recipes: dict[int, list[int | None]] = {}
            wanted: list[Size] = []
            for at, x in enumerate(results):
                if isinstance(x, (Padded, Size)) and is_on_tape(x):
                    sizes = list(map(resolved, [x] if isinstance(x, Size) else x.shape))
                    self._recipes[at] = [None if isinstance(size, Size) else size for size in sizes]
                    wanted += [size for size in sizes if isinstance(size, Size)]
            self.shape_pass = ShapePass.recorded(trace.tape, roots, wanted)
            return [getattr(x, "data", None) if at in self._recipes else x for at, x in enumerate(results)]

    def results(self, outputs: list[Any], sizes: Sequence[int] | None) -> object:
        leaves, remaining = [], iter(sizes or ())
        for at, x in enumerate(outputs):
            if at in self._recipes:
                true = tuple(next(remaining) if size is None else size for size in self._recipes[at])
                x = jax.device_put(np.asarray(true[0])) if x is None else Padded(x, true)
            leaves.append(x.trim() if isinstance(x, Padded) else x)
        return self._structure.unflatten(leaves)
