"""Loops and branches. Their bodies are padded like the rest, and a scan stops at its true length."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import control
from jaxops._core.padded import Tensor
from jaxops._core.padding import fill, on_device, padded, raw, refit, require_static
from jaxops._jit.padding.site import Rule, Site, capacity, is_open


def _like(arrays: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    return [refit(x, jnp.shape(other)) for x, other in zip(arrays, others, strict=True)]


def _scan(site: Site, *operands: Tensor) -> list[Array]:
    (length,), (body,), given = site.numbers, site.bodies, site.params
    arrays, carried = list(map(raw, operands)), given["carried"]
    fixed, start, stacked = (
        arrays[: given["fixed"]],
        arrays[given["fixed"] :][:carried],
        arrays[given["fixed"] + carried :],
    )

    def advance(state: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = body(*fixed, *state, *rows)
        return _like(results[:carried], state), results[carried:]

    if not is_open(length):
        state, outputs = lax.scan(advance, start, stacked, capacity(length), given["reverse"], given["unroll"])
        return [*state, *outputs]
    count = on_device(length)

    def at(place: Array, state: list[Array]) -> tuple[list[Array], list[Array]]:
        return advance(
            state, [lax.dynamic_index_in_dim(x, place, keepdims=False, allow_negative_indices=False) for x in stacked]
        )

    if site.is_batched:  # a loop whose end differs within a batch would copy all its outputs in every step

        def while_real(state: list[Array], place: Array) -> tuple[list[Array], list[Array]]:
            new, rows = at(jnp.minimum(place, count - 1), state)
            return [lax.select(place < count, *pair) for pair in zip(new, state, strict=True)], rows

        state, outputs = control.scan(
            while_real, start, jnp.arange(capacity(length), dtype="i"), reverse=given["reverse"]
        )
        return [*state, *outputs]

    def step(turn: Array, both: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
        state, rows = at(place := count - 1 - turn if given["reverse"] else turn, both[0])
        pairs = ((x, refit(row, x.shape[1:])) for x, row in zip(both[1], rows, strict=True))
        return state, [lax.dynamic_update_index_in_dim(*pair, place, 0, allow_negative_indices=False) for pair in pairs]

    each_output = zip(site.shapes[carried:], site.dtypes[carried:], strict=True)
    empty = [lax.full(tuple(map(capacity, shape)), 0, dtype) for shape, dtype in each_output]
    state, outputs = control.fori_loop(jnp.int32(0), count, step, (start, empty))
    return [*state, *outputs]


def _while(site: Site, *operands: Tensor) -> list[Array]:
    (test, body), arrays = site.bodies, list(map(raw, operands))
    first, second = site.params["cond_nconsts"], site.params["cond_nconsts"] + site.params["body_nconsts"]

    def goes_on(state: list[Array]) -> Array:
        (flags,) = test(*arrays[:first], *state)
        return fill(padded(jnp.asarray(flags), site.shape[: flags.ndim]), False)

    return control.while_each(goes_on, lambda state: _like(body(*arrays[first:second], *state), state), arrays[second:])


def _cond(site: Site, index: Array, *operands: Tensor) -> list[Array]:
    branches = [functools.partial(each, *map(raw, operands)) for each in site.bodies]
    if (platforms := site.params.get("branches_platforms")) is None:
        return lax.switch(index, branches)
    named = {name: branch for names, branch in zip(platforms, branches, strict=True) for name in names or ["default"]}
    return lax.platform_dependent(**named)


def _recurrence(site: Site, projected: Tensor, weights: Tensor, extra: Any, lengths: Any, *state: Tensor) -> Any:
    require_static(weights)
    if is_open(steps := projected.shape[0]):
        lengths = on_device(steps) if lengths is None else jnp.minimum(raw(lengths).astype("i"), on_device(steps))
        lengths = jnp.broadcast_to(lengths, raw(projected).shape[1])
    return site.bind(projected, weights, extra, lengths, *state)


RULES: dict[str, Rule] = {"cond": _cond, "scan": _scan, "while": _while, "jaxops_recurrence": _recurrence}
