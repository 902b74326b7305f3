"""`lax`'s loops and branches, made to work under `jax.shard_map`.

There, an array's type says over which mesh axes it varies. `lax` refuses a loop whose state starts as zeros, the
same on every device, and then takes in a device's own data. These functions first find out what the state will vary
over, by tracing the body. Outside `shard_map` they are `lax`'s own.
"""

from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

State = TypeVar("State")
X = TypeVar("X")
Y = TypeVar("Y")
_Axes = frozenset[Hashable]


def scan(step: Callable[[State, X], tuple[State, Y]], start: State, xs: X, *, reverse: bool = False) -> tuple[State, Y]:
    if not _in_shard_map():
        return lax.scan(step, start, xs, reverse=reverse)

    def first_step(state: State) -> State:
        row = jax.tree.map(lambda x: jnp.sum(x, 0, x.dtype), xs)  # unlike x[0], it has a row's type even without rows
        return step(state, row)[0]

    def advance(state: State, row: X) -> tuple[State, Y]:
        state, result = step(state, row)
        return _varying_as(state, start), result

    start = _settled(first_step, start)
    return lax.scan(advance, start, xs, reverse=reverse)


def while_loop(goes_on: Callable[[State], Array], step: Callable[[State], State], start: State) -> State:
    if not _in_shard_map():
        return lax.while_loop(goes_on, step, start)
    start = _settled(lambda state: vary_together(step(state), like=goes_on(state)), start)
    return lax.while_loop(goes_on, lambda state: _varying_as(step(state), start), start)


def while_each(goes_on: Callable[[State], Array], step: Callable[[State], State], start: State) -> State:
    """What `vmap` makes of a loop: `goes_on` may have the first axes of the state, and each element ends by itself."""
    if not (ndim := jax.eval_shape(goes_on, start).ndim):
        return while_loop(goes_on, step, start)

    def advance(both: tuple[State, Array]) -> tuple[State, Array]:
        def chosen(new: Array, old: Array) -> Array:
            return lax.select(lax.broadcast_in_dim(both[1], jnp.shape(new), range(ndim)), new, old)

        return (state := jax.tree.map(chosen, step(both[0]), both[0])), goes_on(state)

    return while_loop(lambda both: both[1].any(), advance, (start, goes_on(start)))[0]


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    step: Callable[[Array, State], State],
    start: State,
    *,
    unroll: int | None = None,
) -> State:
    if not _in_shard_map():
        return lax.fori_loop(lower, upper, step, start, unroll=unroll)
    if _axes(upper):
        lower, start = vary_together((jnp.asarray(lower, jnp.result_type(upper)), start), like=upper)
    start = _settled(lambda state: step(jnp.asarray(lower), state), start)
    return lax.fori_loop(lower, upper, lambda at, state: _varying_as(step(at, state), start), start, unroll=unroll)


def cond(predicate: Array, if_true: Callable[..., Y], if_false: Callable[..., Y], *operands: object) -> Y:
    """A value that a branch closes over, and that has a gradient, must already vary as `predicate` does.

    Otherwise its gradient is summed over the devices inside the branch, where those that took the other never come.
    """
    if not _in_shard_map():
        return lax.cond(predicate, if_true, if_false, *operands)
    operands = vary_together(operands, like=predicate)
    found = [_result_axes(branch, *operands) for branch in (if_true, if_false)]
    axes = [_axes(predicate).union(*each) for each in zip(*found, strict=False)]

    def widened(branch: Callable[..., Y]) -> Callable[..., Y]:
        return lambda *given: _varying(branch(*given), axes)

    return lax.cond(predicate, widened(if_true), widened(if_false), *operands)


def vary_together(arrays: X, *, like: object) -> X:
    """A pytree of `arrays`, each marked as varying over every mesh axis that one in the pytree `like` does."""
    if not _in_shard_map():
        return arrays
    axes = frozenset().union(*map(_axes, jax.tree.leaves(like)))
    return _varying(arrays, [axes] * len(jax.tree.leaves(arrays)))


def varies_within(x: ArrayLike, other: ArrayLike) -> bool:
    """Whether `other` varies over every mesh axis that `x` does."""
    return _axes(x) <= _axes(other)


def _in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _axes(x: ArrayLike) -> _Axes:
    return jax.typeof(x).manual_axis_type.varying


def _varying(tree: X, axes: list[_Axes]) -> X:
    leaves, structure = jax.tree.flatten(tree)
    lacking = [tuple(wanted - _axes(x)) for x, wanted in zip(leaves, axes, strict=True)]
    return jax.tree.unflatten(
        structure, [lax.pcast(x, more, to="varying") if more else x for x, more in zip(leaves, lacking, strict=True)]
    )


def _varying_as(tree: X, other: X) -> X:
    return _varying(tree, list(map(_axes, jax.tree.leaves(other))))


def _result_axes(function: Callable[..., object], *arguments: object) -> list[_Axes]:
    found: list[_Axes] = []
    jax.eval_shape(lambda: found.extend(map(_axes, jax.tree.leaves(function(*arguments)))))
    return found


def _settled(advance: Callable[[State], State], state: State) -> State:
    """`state`, varying over all that it would after any number of steps."""
    while True:
        axes = _result_axes(advance, state)
        if all(after <= _axes(x) for x, after in zip(jax.tree.leaves(state), axes, strict=True)):
            return state
        state = _varying(state, axes)
