"""Running an operator on any kind of mesh."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

A = TypeVar("A")
R = TypeVar("R")


def call_auto_sharded(function: Callable[[A], R], arguments: A) -> R:
    """Call `function(arguments)`, letting XLA choose shardings even where the mesh has Explicit axes.

    Gathers, convolutions and reshapes raise on Explicit axes, which `jax.make_mesh` gives by default.
    A result whose first axis is as long as a sharded argument's is sharded alike; others are replicated.
    """
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    explicit = [each for each in types if AxisType.Explicit in each.sharding.mesh.axis_types]
    if not explicit:
        return function(arguments)
    mesh = explicit[0].sharding.mesh
    leading = {each.shape[0]: each.sharding.spec[0] for each in explicit if each.shape and each.sharding.spec[0]}

    def sharding_of(result: jax.ShapeDtypeStruct) -> NamedSharding:
        axis = leading.get(result.shape[0]) if result.shape else None
        return NamedSharding(mesh, PartitionSpec(axis) if axis else PartitionSpec())

    with jax.sharding.use_abstract_mesh(mesh):
        replicated = jax.sharding.auto_axes(function, out_sharding=NamedSharding(mesh, PartitionSpec()))
        shardings = jax.tree.map(sharding_of, jax.eval_shape(replicated, arguments))
        return jax.sharding.auto_axes(function, out_sharding=shardings)(arguments)
