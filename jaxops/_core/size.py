"""Run-time sizes: numbers that one executable leaves open.

A `Size` records how it is computed from the roots, such as the inputs' varying dimensions. It also carries
the value that it has in the call being traced, so Python code can branch on it as on an int. Each such branch
leaves a guard on the `Tape`, and the executable is reused only for calls that pass every guard. The host shape
pass is a replay of that tape. So a rule written with Sizes cannot be wrong about one; it can only recompile.

A size that never leaves the device is "traced". It pretends to be at its capacity, and its guards are checked
on the device.
"""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, Protocol, TypeAlias, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arithmetic import exact_divide

T = TypeVar("T")


class NeedsExact(Exception):
    """Raised while tracing when `sizes` cannot stay open. They are then compiled exactly."""

    def __init__(self, *sizes: object) -> None:
        super().__init__("it needs a size that is known only at run time")
        self.roots = [each for each in ancestors(sizes) if each.op == "root"]
        self.node: Any = None  # for a front end: the place in its graph
        self.numbers: list[int] = []  # for a front end: the roots' places among its numbers


def _host_cast(value: float, dtype: np.dtype) -> "Scalar":
    scalar = np.array(value).astype(dtype).flat[0]
    return scalar if dtype.kind == "f" else scalar.item()


def _device_cast(value: Array, dtype: np.dtype) -> Array:
    value = value.astype(jax.dtypes.canonicalize_dtype(dtype))
    return value.astype(int) if dtype.kind in "iu" else value


def _host_quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# How the host and the device compute each operation. Integers are Python's, floats are NumPy scalars.
OPERATIONS: dict[str, tuple[Callable[..., "Scalar"], Callable[..., Array]]] = {
    **{
        name: (getattr(operator, name),) * 2
        for name in ("add", "sub", "mul", "floordiv", "mod", "eq", "ne", "lt", "le")
    },
    "quotient": (_host_quotient, lambda a, b: lax.div(jnp.asarray(a, int), jnp.asarray(b, int))),
    "divide": (np.divide, exact_divide),
    "min": (min, jnp.minimum),
    "max": (max, jnp.maximum),
    "and": (operator.and_, jnp.logical_and),
    "or": (operator.or_, jnp.logical_or),
    "not": (operator.not_, jnp.logical_not),
    "select": (lambda condition, a, b: a if condition else b, jnp.where),
    "floor": (np.floor, jnp.floor),
    "ceil": (np.ceil, jnp.ceil),
    "sqrt": (np.sqrt, jnp.sqrt),
    "cast": (_host_cast, _device_cast),
}


class _Arithmetic(Protocol):
    @overload
    def __call__(self, other: "Dim", /) -> "Dim": ...
    @overload
    def __call__(self, other: Array | np.ndarray, /) -> Array: ...
    @overload
    def __call__(self, other: "Scalar", /) -> "Number": ...


class _Comparison(Protocol):
    @overload
    def __call__(self, other: "Number", /) -> "Condition": ...
    @overload
    def __call__(self, other: Array | np.ndarray, /) -> Array: ...


def _arithmetic(op: str, *, swap: bool = False) -> _Arithmetic:
    """A method of `Size`."""
    return cast(_Arithmetic, (lambda a, b: _binary(op, b, a)) if swap else (lambda a, b: _binary(op, a, b)))


def _comparison(op: str, *, swap: bool = False) -> _Comparison:
    return cast(_Comparison, _arithmetic(op, swap=swap))


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Size:
    """A run-time number. It supports + - * // % and comparisons, and JAX takes it as a scalar.

    `int()` of it raises `NeedsExact`.
    """

    tape: "Tape"
    index: int
    op: str
    args: tuple["Number | np.dtype", ...]
    hint: Any  # its value in the call being traced; None if that is not known
    ceiling: Any  # its value when every root is at its capacity; None if one has none
    traced: bool
    alias: "Dim | None" = None  # an earlier size, or an int, that a guard has shown it to equal
    __array_ufunc__ = None

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __rsub__ = _arithmetic("sub", swap=True)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv"), _arithmetic("floordiv", swap=True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", swap=True)
    __lt__, __gt__ = _comparison("lt"), _comparison("lt", swap=True)
    __le__, __ge__ = _comparison("le"), _comparison("le", swap=True)

    __sub__ = cast(_Arithmetic, lambda a, b: a + -int(b) if isinstance(b, (int, np.integer)) else _binary("sub", a, b))

    def roots(self) -> list["Size"]:
        """The roots that it is computed from, in order."""
        return [each for each in ancestors([self]) if each.op == "root"]

    def __neg__(self) -> "Dim":
        return self * -1

    def __eq__(self, other: object) -> "Condition":  # type: ignore[override]
        return _binary("eq", self, other)

    def __ne__(self, other: object) -> "Condition":  # type: ignore[override]
        return _binary("ne", self, other)

    def __truediv__(self, other: "Number | Array | np.ndarray") -> Array:
        return self.__jax_array__() / other  # type: ignore[operator]

    def __rtruediv__(self, other: "Number | Array | np.ndarray") -> Array:
        return jnp.asarray(other) / self.__jax_array__()

    def __pow__(self, other: float | Array) -> Array:
        return self.__jax_array__() ** other

    def __jax_array__(self) -> Array:
        value = resolved(self)
        return self.tape.owner.size_on_device(value) if isinstance(value, Size) else jnp.asarray(value)

    def __bool__(self) -> bool:
        if self.hint is None:
            raise NeedsExact(self)
        self.tape.guard(self, bool(self.hint))
        return bool(self.hint)

    def __index__(self) -> int:
        raise NeedsExact(self)

    def __hash__(self) -> int:  # it was about to become a static argument
        raise NeedsExact(self)

    def __repr__(self) -> str:
        return "?" if self.traced else str(self.hint)


Dim: TypeAlias = int | Size
Condition: TypeAlias = bool | Size
Scalar: TypeAlias = int | float | np.generic
Number: TypeAlias = Size | Scalar


def _binary(op: str, a: object, b: object) -> Any:
    """Beside an array, a Size is a device scalar."""
    if not (getattr(a, "ndim", 0) or getattr(b, "ndim", 0) or isinstance(a, Array) or isinstance(b, Array)):
        return apply(op, a, b)
    return OPERATIONS[op][1](*(each.__jax_array__() if isinstance(each, Size) else each for each in (a, b)))


@overload
def resolved(value: Dim) -> Dim: ...  # type: ignore[overload-overlap]
@overload
def resolved(value: T) -> T: ...
def resolved(value: object) -> object:
    while isinstance(value, Size) and value.alias is not None:
        value = value.alias
    return value.item() if isinstance(value, (np.integer, np.bool_)) else value


def apply(op: str, *args: Any) -> Any:
    """One of `OPERATIONS` on numbers and Sizes. Without a Size among them, the result is a plain number."""
    args = tuple(map(resolved, args))
    first = next((arg for arg in args if isinstance(arg, Size)), None)
    if first is None:
        if op in ("min", "max", "quotient") and not all(np.isscalar(arg) for arg in args):  # jax.export's symbols
            return {"min": jax.core.min_dim, "max": jax.core.max_dim, "quotient": operator.floordiv}[op](*args)
        return resolved(OPERATIONS[op][0](*args))
    if op in ("add", "mul") and args[0] is not first:
        args = args[::-1]
    if op == "select" and args[0] is not first:
        return args[1] if args[0] else args[2]
    if len(args) == 2 and type(last := args[1]) is int:
        if (op, last) in (("add", 0), ("sub", 0), ("mul", 1), ("floordiv", 1), ("quotient", 1)):
            return first
        if (op, last) in (("mul", 0), ("mod", 1)):
            return 0
        if first.op in ("add", "mul") and type(first.args[1]) is int:
            if op == first.op:
                return apply(op, first.args[0], apply(op, first.args[1], last))
            if (first.op, op) == ("mul", "floordiv") and last and first.args[1] % last == 0:
                return apply("mul", first.args[0], first.args[1] // last)
    if len(args) == 2 and args[0] is args[1] and op in ("min", "max", "eq", "ne", "le", "lt"):
        return {"min": first, "max": first, "eq": True, "le": True}.get(op, False)
    return first.tape.record(op, args)


def minimum(a: Dim, b: Dim) -> Dim:
    return apply("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return apply("max", a, b)


def select(condition: Condition, a: Dim, b: Dim) -> Dim:
    """`a if condition else b`, without a guard."""
    return apply("select", condition, a, b)


def hint(size: Number) -> Any:
    """The value in the call being traced, without a guard: for choices that are right either way."""
    return size.hint if isinstance(size, Size) else size


def is_one(size: Dim) -> bool:
    """Whether it is 1 in every call. It leaves no guard."""
    return not isinstance(size := resolved(size), Size) and size == 1


def equal(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal. If so, the later one is replaced by the earlier from here on."""
    a, b = resolved(a), resolved(b)
    sizes = sorted((each for each in (a, b) if isinstance(each, Size)), key=lambda size: size.index)
    if a is b or not sizes:
        return bool(a == b)
    if any(size.traced for size in sizes):
        # Capacities say nothing about traced sizes: take them to be equal, unless one is the 1 that broadcasts.
        if len(sizes) == 1 and 1 in (hint(a), hint(b)) and hint(a) != hint(b):
            return False
        sizes[0].tape.guard(a == b, True)
        return True
    if a != b:
        return False
    sizes[-1].alias = a if sizes[-1] is b else b
    return True


def ancestors(values: Iterable[object], known: Container[int] = ()) -> list[Size]:
    """The Sizes among `values` and all that they are computed from, in order, leaving out indices in `known`."""
    found: dict[int, Size] = {}
    pending = list(values)
    while pending:
        size = pending.pop()
        if isinstance(size, Size) and size.index not in found and size.index not in known:
            found[size.index] = size
            pending.extend(size.args)
    return [found[index] for index in sorted(found)]


def compute_on_device(size: Size, values: dict[int, Array]) -> Array:
    """`size` as a device scalar. `values` holds the roots, and keeps what is computed on the way."""
    bounds = jnp.iinfo(jax.dtypes.canonicalize_dtype(int))

    def operand(arg: object) -> object:
        if isinstance(arg, Size):
            return values[arg.index]
        return min(max(arg, bounds.min), bounds.max) if type(arg) is int else arg  # "to the end", in 32 bits

    for each in ancestors([size], values):
        values[each.index] = OPERATIONS[each.op][1](*map(operand, each.args))
    return values[size.index]


class Device(Protocol):
    """What a tape needs from the trace that owns it."""

    def size_on_device(self, size: Size) -> Array: ...

    def assume(self, condition: Size, expected: bool) -> None:
        """Take a guard that only the device can check."""


class Tape:
    """The sizes of one trace, and the guards on them."""

    def __init__(self, owner: Device) -> None:
        # A tape and its sizes refer to each other, so it lives until a garbage collection. The owner's arrays must not.
        self.owner: Device = weakref.proxy(owner)
        self._recorded: dict[object, Size] = {}
        self.guards: dict[int, tuple[Size, bool]] = {}

    def root(self, value: int | None, capacity: int | None, *, traced: bool = False) -> Size:
        index = len(self._recorded)
        self._recorded[index] = Size(self, index, "root", (), value, capacity, traced)
        return self._recorded[index]

    def record(self, op: str, args: tuple[Number | np.dtype, ...]) -> Dim:
        key = (op, *(arg.index if isinstance(arg, Size) else (type(arg), arg) for arg in args))
        if key not in self._recorded:
            value, ceiling = (_estimate(op, args, field) for field in ("hint", "ceiling"))
            traced = any(isinstance(arg, Size) and arg.traced for arg in args)
            if value is None and not traced:
                raise NeedsExact(*args)
            self._recorded[key] = Size(self, len(self._recorded), op, args, value, ceiling, traced)
        return resolved(self._recorded[key])

    def guard(self, condition: Size | bool, expected: bool) -> None:
        if not isinstance(condition, Size):
            assert bool(condition) == expected
        elif condition.traced:
            self.owner.assume(condition, expected)
        else:
            self.guards[condition.index] = (condition, expected)


def _estimate(op: str, args: tuple[Number | np.dtype, ...], field: str) -> Scalar | None:
    values = [getattr(arg, field) if isinstance(arg, Size) else arg for arg in args]
    try:
        return None if any(value is None for value in values) else resolved(OPERATIONS[op][0](*values))
    except ArithmeticError:
        return None
