"""Making nodes. Moves that cancel are never made."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.arithmetic import Divide
from jaxops._core.operation import Operation, Shaped, typed
from jaxops._lower.graph import Node, Origin, Value
from jaxops._lower.known import Known, propagated
from jaxops._primitives.constant import FEW, Constant


def constant(array: Any) -> Value:
    """A value that the program holds. A small one is known, unless it is being traced."""
    aval = jax.typeof(array)
    value = Value(aval.shape, aval.dtype, array=array)
    if value.is_numeric and not isinstance(array, jax.core.Tracer) and value.size <= FEW:
        value.known = Known.of_literal(np.asarray(array, aval.dtype))
    return value


def finished(node: Node, results: Iterable[Shaped]) -> list[Value]:
    """Give `node` its outputs."""
    node.origin.made.append(node)
    node.outputs = [Value(getattr(each, "shape", ()), getattr(each, "dtype", None), node) for each in results]  # type: ignore[arg-type]
    if isinstance(node.operation, Constant):
        node.output.known = Known.of_constant(node.operation)
    elif len(node.outputs) == 1 and node.inputs and all(each is not None and each.known for each in node.inputs):
        node.output.known = propagated(node.kind, node.params, [each.known for each in node.inputs], node.output.dtype)
    return node.outputs


def operation_node(operation: Operation, inputs: Sequence[Value | None], origin: Origin) -> Node:
    kind = "div" if isinstance(operation, Divide) else operation.primitive.name
    return Node(kind, _defined if operation.has_kernel else bound, list(inputs), {"operation": operation}, origin)


def bound(*operands: Array | None, operation: Operation) -> Any:
    return operation(*operands)


@functools.partial(jax.jit, static_argnames="operation")
def _defined(*operands: Array | None, operation: Operation) -> Any:
    return operation.define(*operands)


def _as_vector(*sizes: Array | int) -> Array:
    return jnp.stack([jnp.asarray(each, np.int32) for each in sizes])


def long_axes(shape: Sequence[int], order: Iterable[int]) -> list[int]:
    """The axes in `order` whose size is not 1. Where the others lie makes no difference in memory."""
    return [axis for axis in order if shape[axis] != 1]


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(permutation.index, range(len(permutation))))


@dataclasses.dataclass(frozen=True)
class Builder:
    """It makes nodes on behalf of one equation."""

    origin: Origin

    def node(
        self, kind: str, function: Callable[..., Any], inputs: Iterable[Any], result: Shaped, **params: Any
    ) -> Value:
        return finished(Node(kind, function, list(inputs), params, self.origin), [result])[0]

    def apply(self, operation: Operation, *inputs: Value | None) -> Value:
        """Its first result."""
        results = operation.result(*inputs)
        node = operation_node(operation, inputs, self.origin)
        return finished(node, results if isinstance(results, tuple) else [results])[0]

    def arithmetic(self, kind: str, *inputs: Value | float) -> Value:
        """The function of `lax` of that name. The last array gives the type, to the numbers too."""
        dtype = [each.dtype for each in inputs if isinstance(each, Value)][-1]
        values = [each if isinstance(each, Value) else constant(np.asarray(each, dtype)) for each in inputs]
        shape = jnp.broadcast_shapes(*(each.shape for each in values))
        if kind == "select_n":
            values = [self.broadcast(each, shape) for each in values]
        return self.node(kind, getattr(lax, f"bitwise_{kind}", None) or getattr(lax, kind), values, typed(shape, dtype))

    def vector(self, sizes: Sequence[Value | int]) -> Value:
        """Scalars as one array of int32."""
        scalars = [each if isinstance(each, Value) else constant(np.int32(each)) for each in sizes]
        return self.node("stack", _as_vector, scalars, typed([len(sizes)], np.int32))

    def converted(self, x: Value, dtype: np.dtype) -> Value:
        if x.dtype == dtype:
            return x
        return self.node("convert_element_type", lax.convert_element_type, [x], typed(x.shape, dtype), new_dtype=dtype)

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        source, shape = node.inputs[0] if (node := x.made_by("reshape")) else x, tuple(shape)
        if shape in (source.shape, x.shape):
            return source if source.shape == shape else x
        return self.node("reshape", lax.reshape, [source], typed(shape, x.dtype), new_sizes=shape)

    def merged(self, x: Value, *groups: Sequence[int]) -> Value:
        """`x` with one axis for each group of its axes."""
        moved = self.transpose(x, [axis for group in groups for axis in group])
        return self.reshape(moved, [math.prod(x.shape[axis] for axis in group) for group in groups])

    def transpose(self, x: Value, permutation: Iterable[int]) -> Value:
        order = tuple(permutation)
        if node := x.made_by("transpose"):
            x, order = node.inputs[0], tuple(node.params["permutation"][axis] for axis in order)
        shape = tuple(x.shape[axis] for axis in order)
        if (moved := long_axes(x.shape, order)) == sorted(moved):
            return x if shape == x.shape else self.reshape(x, shape)
        if x.made_by("broadcast_in_dim"):
            return self.broadcast(self.transpose(self.unbroadcast(x), order), shape)
        if node := x.made_by("iota"):
            params = node.params | {"shape": shape, "dimension": order.index(node.params["dimension"])}
            return self.node("iota", node.function, [], typed(shape, x.dtype), **params)
        return self.node("transpose", lax.transpose, [x], typed(shape, x.dtype), permutation=order)

    def broadcast(self, x: Value, shape: Iterable[int], axes: Iterable[int] | None = None) -> Value:
        """By default `x` is a scalar, or has the rank of `shape`."""
        shape, axes = tuple(shape), tuple(range(x.ndim) if axes is None else axes)
        sizes = dict(zip(axes, x.shape, strict=True))
        if all(sizes.get(axis, 1) == size for axis, size in enumerate(shape)):
            return self.reshape(x, shape)
        params = {"shape": shape, "broadcast_dimensions": axes}
        return self.node("broadcast_in_dim", lax.broadcast_in_dim, [x], typed(shape, x.dtype), **params)

    def unbroadcast(self, x: Value) -> Value:
        """`x` with size 1 on the axes along which it only repeats."""
        shape, axes = [1] * x.ndim, tuple(range(x.ndim))
        if node := x.made_by("transpose"):
            return self.transpose(self.unbroadcast(node.inputs[0]), node.params["permutation"])
        while node := x.made_by("broadcast_in_dim"):
            x, axes = node.inputs[0], tuple(axes[axis] for axis in node.params["broadcast_dimensions"])
        for axis, size in zip(axes, x.shape, strict=True):
            shape[axis] = size
        return x if x.shape == tuple(shape) else self.reshape(x, shape)

    def flipped(self, x: Value, axes: Iterable[int]) -> Value:
        flips = set(long_axes(x.shape, axes))
        if node := x.made_by("rev"):
            x, flips = node.inputs[0], flips ^ set(long_axes(x.shape, node.params["dimensions"]))
        return self.node("rev", lax.rev, [x], x, dimensions=tuple(sorted(flips))) if flips else x

    def padded(self, x: Value, amounts: Sequence[tuple[int, int, int]]) -> Value:
        """With zeros before, after and between the elements of each axis. A negative amount cuts."""
        if not any(map(any, amounts)):
            return x
        shape = [size + low + high + (size - 1) * gap for size, (low, high, gap) in zip(x.shape, amounts, strict=True)]
        zero = constant(np.zeros((), x.dtype))
        return self.node("pad", lax.pad, [x, zero], typed(shape, x.dtype), padding_config=tuple(amounts))
