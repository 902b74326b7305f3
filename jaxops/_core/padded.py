"""An array at a static capacity that knows its true size."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike, DTypeLike

from jaxops._core.axes import normalize_axis
from jaxops._core.size import Dim, Size, resolved

_Leaves: TypeAlias = tuple[Array, list[Array], Array | bool]  # the data, the run-time sizes and the overflow
_Method: TypeAlias = Literal["arithmetic", "indexing", "map", "matmul"]
F = TypeVar("F", bound=Callable[..., Any])
_OPERATORS: dict[_Method, Callable[..., Any]] = {}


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


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    """An array whose true size is known only at run time. It is a pytree, so it passes through `jit` and `vmap`.

    Every operator of `jaxops` takes it, and gives what the exact array would give. So do arithmetic, comparisons, `@`,
    and indexing by integers, slices and `None`. The padding reaches neither results nor gradients.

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

    def map(self, function: Callable[[Array], Array]) -> "Padded":
        """Apply an elementwise JAX function, such as `jnp.exp`. One that mixes padded rows is a `ValueError`."""
        return _OPERATORS["map"](function, self)

    def __getitem__(self, key: object) -> "Tensor":
        return _OPERATORS["indexing"](self, key)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("NumPy and jax.numpy do not take a Padded: use an operator of jaxops, .map() or .trim()")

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
        if is_float0(self.overflowed):
            raise ValueError(
                "this gradient has lost its sizes on the way out of a jit: call jax.grad outside that jit, "
                "or use Padded(gradient.data, x.sizes)"
            )
        if any(isinstance(each, (jax.core.Tracer, Size)) for each in (*self.sizes, self.overflowed)):
            raise ValueError("trim() needs concrete sizes: under jit use .data with .mask(), and trim outside")
        if self.data.ndim != len(self.sizes):
            raise ValueError("trim() cannot cut a batch from vmap: pick one with jax.tree.map(lambda x: x[i], padded)")
        if self.overflowed:
            raise OverflowError(
                f"the result did not fit its capacity {self.data.shape}; pass a larger capacity. "
                "If that is not the cause, run-time sizes on the way to it did not fit each other"
            )
        window = tuple(slice(int(size)) for size in self.sizes)
        if not all(0 <= each.stop <= capacity for each, capacity in zip(window, self.data.shape, strict=True)):
            raise OverflowError(f"the sizes {[each.stop for each in window]} do not fit the capacity {self.data.shape}")
        if is_float0(self.data):  # only NumPy has arrays of this type
            return self.data[window]
        if all(each.stop == capacity for each, capacity in zip(window, self.data.shape, strict=True)):
            return jnp.asarray(self.data)
        data = jnp.asarray(self.data)
        if isinstance(data, jax.core.Tracer) or len(data.devices()) > 1:
            return data[window]
        # A slice on the device would compile once for every size, which is what padding is there to avoid.
        return jax.device_put(np.asarray(data)[window], data.sharding if data.committed else None)

    def tree_flatten(self) -> tuple[_Leaves, _StaticSizes]:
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


Tensor: TypeAlias = Array | Padded
TensorLike: TypeAlias = ArrayLike | Padded
