"""Named JAX primitives, which the lowering pass can see. Each has a definition in plain JAX, which gives its rules."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from jaxops._core.settings import Settings

T = TypeVar("T")
_MANY_ROWS = 32  # from here on, a kernel for each element of a `vmap` beats one batched definition
by_definition = jax.make_user_context(default_value=False)  # it gives what the kernels are tested against


class Shaped(Protocol):
    """An array, or what stands for one."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...


class Operation:
    """The static part of a call of a primitive. Each subclass is a frozen dataclass, and has a primitive of its own.

    Attributes:
        has_kernel: whether something faster than the definition may compute it.
    """

    primitive: ClassVar[Primitive]
    has_kernel: ClassVar[bool] = True
    define: Callable[..., Any]  # from the operands to an array, or a tuple of them

    def __init_subclass__(cls) -> None:
        cls.primitive = primitive = Primitive("jaxops" + re.sub("([A-Z])", r"_\1", cls.__name__).lower())
        primitive.multiple_results = True
        primitive.def_impl(lambda *arrays, call: call.define(*arrays))
        primitive.def_abstract_eval(_types)
        mlir.register_lowering(primitive, lambda context, *arrays, call: mlir.lower_fun(call.define)(context, *arrays))
        ad.primitive_jvps[primitive] = _jvp
        ad.primitive_transposes[primitive] = _transpose
        batching.primitive_batchers[primitive] = _batch

    def __call__(self, *operands: ArrayLike | None) -> Any:
        call = Call(self, tuple(each is not None for each in operands), Settings.current())
        arrays = [each for each in operands if each is not None]
        results = call.define(*map(jnp.asarray, arrays)) if by_definition.value else call(*arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def result(self, *operands: Any) -> Shaped | tuple[Shaped, ...]:
        """The type of what `define` gives for operands that are `Shaped` or None."""
        return operands[0]

    def is_per_sample(self, *operands: Any) -> bool:
        """Whether the first axis of the first operand and of the result is a batch that no other operand has."""
        return False


@dataclasses.dataclass(frozen=True)
class Call:
    """A primitive's one parameter. Its arrays are the operands that are `present`."""

    operation: Operation
    present: tuple[bool, ...]
    settings: Settings

    def __repr__(self) -> str:
        return repr(self.operation)

    def operands(self, arrays: Iterable[T]) -> list[T | None]:
        remaining = iter(arrays)
        return [next(remaining) if is_present else None for is_present in self.present]

    def define(self, *arrays: Array) -> list[Array]:
        with self.settings.active():
            return jax.tree.leaves(self.operation.define(*self.operands(arrays)))

    def __call__(self, *arrays: ArrayLike) -> list[Array]:
        """JAX's caches hold a parameter only weakly if it is callable, and an operation may hold a model's weights."""
        return self.operation.primitive.bind(*arrays, call=self)


def typed(shape: Iterable[int], dtype: np.dtype | type) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(tuple(shape), dtype)


def is_static(*sizes: Any) -> bool:
    """Whether a kernel can take these sizes: none is zero, and none is symbolic."""
    return all(isinstance(size, int) and size > 0 for size in sizes)


def is_on_mesh(types: Iterable[Any]) -> bool:
    return not jax.sharding.get_abstract_mesh().empty or any(not each.sharding.mesh.empty for each in types)


def replaced(items: Sequence[T], new: Mapping[int, T] | Iterable[tuple[int, T]]) -> list[T]:
    """`items`, with others at some positions."""
    return list((dict(enumerate(items)) | dict(new)).values())


def _types(*types: Any, call: Call) -> list[Any]:
    if is_on_mesh(types):  # there a type also says how the array is split
        return jax.make_jaxpr(call.define)(*types).out_avals
    results = call.operation.result(*call.operands(types))
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in jax.tree.leaves(results)]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[list[Array], list[Any]]:
    moving = {at: tangent for at, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    results, changes = jax.jvp(
        lambda given: call.define(*replaced(primals, given)), [{at: primals[at] for at in moving}], [moving]
    )
    return results, [ad.Zero(jax.typeof(each)) if each.dtype == jax.float0 else each for each in changes]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Array | None]:
    """Only `jax.linear_transpose` of a whole operator comes here."""
    linear = {at: each.aval for at, each in enumerate(operands) if ad.is_undefined_primal(each)}
    zeros = {at: jnp.zeros(each.shape, each.dtype) for at, each in linear.items()}
    _, backwards = jax.vjp(lambda given: call.define(*replaced(operands, given)), zeros)
    return list(map(backwards(list(map(ad.instantiate_zeros, cotangents)))[0].get, range(len(operands))))


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> tuple[list[Array], list[int]]:
    mapped = {at: jnp.moveaxis(arrays[at], axis, 0) for at, axis in enumerate(axes) if axis is not None}
    one = call.operands(replaced(arrays, {at: typed(x.shape[1:], x.dtype) for at, x in mapped.items()}))
    operation = call.operation
    if list(mapped) == [0] and operation.is_per_sample(*one):
        count, samples, *rest = mapped[0].shape
        (result,) = call(mapped[0].reshape(count * samples, *rest), *arrays[1:])
        return [result.reshape(count, samples, *result.shape[1:])], [0]
    rows = math.prod(jax.tree.leaves(operation.result(*one))[0].shape[:-1])
    is_alone = call.settings.platform == "cpu" and not is_on_mesh(map(jax.typeof, arrays))
    if operation.has_kernel and is_alone and isinstance(rows, int) and rows >= _MANY_ROWS:
        results = lax.map(lambda own: call(*replaced(arrays, own)), mapped)
    else:
        results = jax.vmap(call.define, tuple(axes))(*arrays)
    return results, [0] * len(results)
