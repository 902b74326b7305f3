"""A node that calls a kernel."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._kernels.interface import Kernel
from jaxops._lower.graph import Node, Value
from jaxops._primitives.epilogue import Epilogue

LAUNCH = "launch"


@dataclasses.dataclass(eq=False)
class Launch:
    """`kernel.apply(x, weights, epilogue, sizes, problem)`. Those are pytrees, with a `Value` for each array.

    Attributes:
        shape: that of the kernel's own result. The node's may be a reshape of it.
        labels: those of the nodes whose work it does.
        refusal: why its epilogue ends before a node that looks like a step.
    """

    kind: str
    kernel: Kernel[Any]
    problem: Hashable
    x: Any
    weights: Any = None
    epilogue: Epilogue = ()
    sizes: Value | None = None
    takes_steps: bool = False
    shape: tuple[int, ...] = ()
    labels: list[str] = dataclasses.field(default_factory=list)
    refusal: str | None = None
    fused: "Launch | None" = None  # another whose work it does first

    def take_over(self, node: Node) -> None:
        """Make `node` call it. That must be done again after any change."""
        self.shape, self.labels = self.shape or node.output.shape, self.labels or [node.origin.label]
        node.inputs, structure = jax.tree.flatten((self.x, self.weights, self.epilogue, self.sizes))
        node.kind, node.function, node.sizes = LAUNCH, _run, ()
        node.params = {"launch": self, "structure": structure, "shapes": [each.shape for each in node.outputs]}


def launch_of(node: Node | None) -> Launch | None:
    return node.params["launch"] if node is not None and node.kind == LAUNCH else None


def _run(*arrays: Any, launch: Launch, structure: Any, shapes: list[tuple[int, ...]]) -> list[Array]:
    results = _apply(*structure.unflatten(arrays), kernel=launch.kernel, problem=launch.problem)
    return [_fitted(*each) for each in zip(jax.tree.leaves(results), shapes, strict=True)]


def _fitted(result: Array, shape: tuple[int, ...]) -> Array:
    """XLA's attention leaves out the leading axes along which its result does not vary."""
    return result.reshape(shape) if result.size == math.prod(shape) else jnp.broadcast_to(result, shape)


@functools.partial(jax.jit, static_argnames=("kernel", "problem"))  # so equal layers are traced and lowered once
def _apply(
    x: object, weights: object, epilogue: Epilogue, sizes: Array | None, *, kernel: Kernel[Any], problem: Hashable
) -> object:
    return kernel.apply(x, weights, epilogue, sizes, problem)
