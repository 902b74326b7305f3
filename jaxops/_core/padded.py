"""An array at a static capacity that knows its true size."""

import dataclasses
import functools
import inspect
import itertools
import math
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.axes import normalize_axis
from jaxops._core.host import cut
from jaxops._core.size import Dim, Size, resolved

_Leaves: TypeAlias = tuple[Array, list[Array], Array | bool]  # the data, the run-time sizes and the overflow
_Method: TypeAlias = Literal["arithmetic", "indexing", "map", "matmul", "reduction", "reshape", "update"]
F = TypeVar("F", bound=Callable[..., Any])
_OPERATORS: dict[_Method, Callable[..., Any]] = {}
_SCAN, _SCAN_DEPTH = inspect.unwrap(jax.lax.scan).__code__, 6  # calls from there to the flattening of its arguments


def implements(method: _Method) -> Callable[[F], F]:
    """Declare the operator behind one kind of `Padded`'s methods.

    Operators build `Padded` arrays, so they import this module, and it cannot import them.
    """

    def declare(function: F) -> F:
        _OPERATORS[method] = function
        return function

    return declare


def _unary(function: Callable[[Array], Array]) -> Callable[["Padded"], "Padded"]:
    return lambda x: _OPERATORS["arithmetic"]((x,), function=function)


def _binary(function: Callable[[Array, Array], Array], *, swap: bool = False) -> Callable[["Padded", object], "Padded"]:
    def method(x: "Padded", other: object) -> "Padded":
        if not isinstance(other, (Padded, Array, np.ndarray, np.generic, int, float, complex, Size)):
            return NotImplemented
        return _OPERATORS["arithmetic"]((other, x) if swap else (x, other), function=function)

    return method


def _both_ways(function: Callable[[Array, Array], Array]) -> tuple[Callable[["Padded", object], "Padded"], ...]:
    return _binary(function), _binary(function, swap=True)


def _reduction(name: str) -> Callable[..., "Tensor"]:
    def method(
        self: "Padded",
        axis: int | Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
    ) -> "Tensor":
        return _OPERATORS["reduction"](self, name=name, axis=axis, keepdims=keepdims, dtype=dtype)

    method.__name__, method.__doc__ = name, f"`jnp.{name}` of the real elements."
    return method


@functools.lru_cache(64)
def _to_the(exponent: int) -> Callable[[Array], Array]:
    return lambda x: x**exponent


def _off_tape(size: Dim | Array) -> int | Array:
    """A `Size` as a device scalar, which JAX's transformations can carry."""
    size = resolved(size) if isinstance(size, Size) else size  # a NumPy scalar is a run-time size, so it stays one
    return size.__jax_array__() if isinstance(size, Size) else size


class _StaticSizes(tuple[int | None, ...]):
    """The static part of a flattened `Padded`, with None for each run-time size.

    `jax.grad` builds its result from this, with a `float0` in place of each size. So it also knows the array that it
    came from, which has the gradient's sizes. JAX's caches compare only the tuple.
    """

    source: Callable[[], "Padded | None"] = type(None)
    jax_trace: object = None

    def __reduce__(self) -> tuple[object, ...]:
        return _StaticSizes, (tuple(self),)


def is_float0(x: object) -> bool:
    """Whether it is what JAX gives as the gradient of an integer."""
    return getattr(x, "dtype", None) == jax.dtypes.float0


class _NamesTheWayOut(type):
    def __str__(cls) -> str:
        """JAX refuses an argument by printing its type, and that is all it lets us say."""
        return "a Padded (for a Padded x, write x.map(function), or use an operator of jaxops or x.trim())"


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Padded(metaclass=_NamesTheWayOut):
    """An array whose true size is known only at run time. It is a pytree, so it passes through `jit` and `vmap`.

    Every operator of `jaxops` takes it, and gives what the exact array would give. So do arithmetic, comparisons, `@`,
    indexing, and any JAX function that is given to `map`. The padding reaches neither results nor gradients.

    Attributes:
        data: the array at its static capacity. What lies beyond the true size is unspecified.
        sizes: the true size of each axis: an `int` where it is static, else a scalar array.
        overflowed: whether the result needed more than the capacity, so that `data` lacks part of it, or met a
            run-time size that did not fit. Results inherit it, and a plain result is NaN, or its type's least value.
            Gradients through it are NaN.

    >>> rows = jaxops.Padded(jnp.array([7, 8, 0, 0]), (jnp.array(2),))
    >>> rows.mask(0)
    Array([ True,  True, False, False], dtype=bool)
    >>> rows.trim()
    Array([7, 8], dtype=int32)
    >>> jaxops.reduce_sum(rows * 2 + 1)
    Array(32, dtype=int32)
    """

    data: Array
    sizes: tuple[Dim | Array, ...]  # ints, and scalar arrays or, inside `bucketed` and sessions, Sizes
    overflowed: Array | bool = False
    _float0_leaves = None  # a gradient's leaves for its sizes and its overflow

    @property
    def shape(self) -> tuple[Dim, ...]:
        """The true sizes. The capacities are `data.shape`."""
        return self.sizes  # type: ignore[return-value]  # a padding rule meets no arrays among them

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def size(self) -> Dim:
        """The true number of elements."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def T(self) -> "Padded":
        """The array with its axes reversed."""
        return Padded(self.data.T, self.sizes[::-1], self.overflowed)

    @property
    def mT(self) -> "Padded":
        """The array with its last two axes swapped."""
        return Padded(self.data.mT, (*self.sizes[:-2], self.sizes[-1], self.sizes[-2]), self.overflowed)

    def astype(self, dtype: DTypeLike) -> "Padded":
        """The array in another element type."""
        return Padded(self.data.astype(dtype), self.sizes, self.overflowed)

    def map(self, function: Callable[..., Any], *others: Any) -> Any:
        """`function(self, *others)`, for any JAX function. The others may be or hold `Padded` arrays too.

        The function sees ordinary arrays, with a symbol for each run-time size. A result whose shape has one is a
        `Padded`. JAX refuses `len(x)` for such a size, and takes it to be unequal to every number.
        """
        return _OPERATORS["map"](function, self, *others)

    def reshape(self, *shape: Any) -> "Tensor":
        """`jaxops.reshape`. The shape is given as one tuple, or as several sizes."""
        return _OPERATORS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    @property
    def at(self) -> "_Indexer":
        """`x.at[key].set(value)` and its relatives, as for an array. The key may hold masks."""
        return _Indexer(self)

    sum, mean, max, min, any, all = (_reduction(name) for name in ("sum", "mean", "max", "min", "any", "all"))

    def __getitem__(self, key: object) -> "Tensor":
        return _OPERATORS["indexing"](self, key)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "NumPy and jax.numpy do not take a Padded: write x.map(function), or use an operator of jaxops or x.trim()"
        )

    def __len__(self) -> int:
        if not self.sizes or not isinstance(length := self.sizes[0], int):
            raise TypeError("len() needs a first axis of static size; for a run-time one, use .shape[0]")
        return length

    def __bool__(self) -> bool:
        raise TypeError("a Padded has no truth value; reduce it, or trim() it")

    __neg__, __pos__, __abs__ = _unary(jnp.negative), _unary(jnp.positive), _unary(jnp.abs)
    __invert__ = _unary(jnp.invert)
    __add__, __radd__ = _both_ways(jnp.add)
    __sub__, __rsub__ = _both_ways(jnp.subtract)
    __mul__, __rmul__ = _both_ways(jnp.multiply)
    __truediv__, __rtruediv__ = _both_ways(jnp.true_divide)
    __floordiv__, __rfloordiv__ = _both_ways(jnp.floor_divide)
    __mod__, __rmod__ = _both_ways(jnp.remainder)
    __and__, __rand__ = _both_ways(jnp.bitwise_and)
    __or__, __ror__ = _both_ways(jnp.bitwise_or)
    __xor__, __rxor__ = _both_ways(jnp.bitwise_xor)
    __lshift__, __rlshift__ = _both_ways(jnp.left_shift)
    __rshift__, __rrshift__ = _both_ways(jnp.right_shift)
    __lt__, __gt__ = _both_ways(jnp.less)
    __le__, __ge__ = _both_ways(jnp.less_equal)
    __eq__, __ne__ = _binary(jnp.equal), _binary(jnp.not_equal)  # type: ignore[assignment]
    __rpow__ = _binary(jnp.power, swap=True)

    def __pow__(self, exponent: object) -> "Padded":
        # JAX multiplies for a whole exponent that it can see, which is exact and suits negative numbers.
        return _unary(_to_the(exponent))(self) if isinstance(exponent, int) else _binary(jnp.power)(self, exponent)

    def __matmul__(self, other: "TensorLike") -> "Tensor":
        return _OPERATORS["matmul"](self, other)

    def __rmatmul__(self, other: "TensorLike") -> "Tensor":
        return _OPERATORS["matmul"](other, self)

    __hash__ = object.__hash__
    __iter__ = None  # or Python would index it without end
    __array_ufunc__ = None  # NumPy then leaves `array + padded` to this class

    def mask(self, axis: int = 0) -> Array:
        """A vector as long as the capacity of `axis`, true where it holds real data."""
        axis = normalize_axis(axis, len(self.sizes))
        size = jnp.asarray(_off_tape(self.sizes[axis]))[..., None]
        capacity = self.data.shape[axis - len(self.sizes)]
        return jax.lax.broadcasted_iota(size.dtype, (*size.shape[:-1], capacity), size.ndim - 1) < size

    def trim(self) -> Array:
        """The exact array. This waits for the device, so it cannot be called under `jit`."""
        return cut(self.data, true_shape(self))

    def tree_flatten(self) -> tuple[_Leaves, _StaticSizes]:
        _refuse_as_steps(self)
        sizes = list(map(_off_tape, self.sizes))
        static = _StaticSizes(size if isinstance(size, int) else None for size in sizes)
        if self._float0_leaves is not None:
            return (self.data, *self._float0_leaves), static
        static.source, static.jax_trace = weakref.ref(self), get_opaque_trace_state()
        return (self.data, [size for size in sizes if not isinstance(size, int)], self.overflowed), static

    @classmethod
    def tree_unflatten(cls, static: _StaticSizes, leaves: _Leaves) -> "Padded":
        data, dynamic, overflowed = leaves
        # Under another trace, `static` may come from a cache, and so from another array.
        if (
            is_float0(overflowed)
            and (source := static.source()) is not None
            and static.jax_trace == get_opaque_trace_state()
        ):
            gradient = cls(data, source.sizes, source.overflowed)
            object.__setattr__(gradient, "_float0_leaves", (dynamic, overflowed))
            return gradient
        remaining = iter(dynamic)
        return cls(data, tuple(next(remaining) if size is None else size for size in static), overflowed)


class _Indexer:
    """`x.at`, and `x.at[key]`."""

    def __init__(self, x: Padded, key: object = None) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: object) -> "_Indexer":
        return _Indexer(self._x, key)

    def __getattr__(self, name: str) -> Callable[..., "Tensor"]:
        if name not in ("add", "apply", "divide", "get", "max", "min", "multiply", "power", "set", "subtract"):
            raise AttributeError(f"at[...] has no method {name!r}")
        return functools.partial(_OPERATORS["update"], self._x, self._key, name)


def true_shape(x: Padded) -> tuple[int, ...]:
    """Its sizes as ints, provided that the host can know them and that they are right."""
    if is_float0(x.overflowed):
        raise ValueError(
            "this gradient has lost its sizes on the way out of a jit: call jax.grad outside that jit, "
            "or use Padded(gradient.data, x.sizes)"
        )
    if any(isinstance(each, (jax.core.Tracer, Size)) for each in (*x.sizes, x.overflowed)):
        raise ValueError("trim() needs concrete sizes: under jit use .data with .mask(), and trim outside")
    if x.data.ndim != len(x.sizes):
        raise ValueError("trim() cannot cut a batch from vmap: pick one with jax.tree.map(lambda x: x[i], padded)")
    if x.overflowed:
        raise OverflowError(
            f"the result did not fit its capacity {x.data.shape}; pass a larger capacity. "
            "If that is not the cause, run-time sizes on the way to it did not fit each other"
        )
    shape = tuple(map(int, x.sizes))
    if not all(0 <= size <= capacity for size, capacity in zip(shape, x.data.shape, strict=True)):
        raise OverflowError(f"the sizes {list(shape)} do not fit the capacity {x.data.shape}")
    return shape


def _refuse_as_steps(x: Padded) -> None:
    """`lax.scan` would take each leaf of `x` for a stack of steps, and fail on a size without saying why."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(1)), _SCAN_DEPTH):
        if frame.f_code is _SCAN and x.data.ndim == x.ndim:
            steps = jax.tree.leaves(frame.f_locals.get("xs"), lambda each: isinstance(each, Padded))
            if any(each is x for each in steps):
                raise TypeError("lax.scan cannot step through a Padded: write x.map(lambda xs: lax.scan(f, init, xs))")


Tensor: TypeAlias = Array | Padded
TensorLike: TypeAlias = ArrayLike | Padded
