"""Merging the checks that the device tests into one fault: the vector (number of the check from 1, value, limit).

XLA compiles each reduction as several kernels, which for small arrays costs far more than running them. So all the
checks on arrays of one size share one reduction.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

FEW = 255  # elements; the shared reduction is not vectorised, and keeps its operands alive
_Found: TypeAlias = tuple[Array, Array]  # the number of a check, and the value that failed it


class Report(NamedTuple):
    """Where a check has `failed`, in a vector, with the `values` that were tested."""

    number: int
    failed: Array
    values: Array
    limit: Array


def reported(number: int, ok: ArrayLike, values: ArrayLike, limit: ArrayLike) -> Report:
    return Report(number, *_flattened(ok, values, limit))


@jax.jit
def _flattened(ok: Array, values: Array, limit: Array) -> tuple[Array, Array, Array]:
    failed, values = (each.ravel() for each in jnp.broadcast_arrays(~ok, values.astype(int)))
    if failed.size > FEW:
        worst = jnp.max(jnp.where(failed, values, jnp.iinfo(values.dtype).min), keepdims=True)
        failed, values = jnp.any(failed, keepdims=True), worst
    return failed, values, limit.astype(int).reshape(())


def first_fault(earlier: Array | None, reports: Sequence[Report]) -> Array:
    """`earlier` if that is a fault, else that of the first check that failed, with its greatest value; or zeros."""
    by_size: dict[int, list[Report]] = defaultdict(list)
    for report in reports:
        by_size[report.failed.size].append(report)
    passed = reports[-1].number + 1
    number, value = functools.reduce(_sooner, [_first_among(alike, passed) for alike in by_size.values()])
    limit = lax.full_like(number, 0)
    for report in reports:
        limit = lax.select(lax.eq(number, lax.full_like(number, report.number)), report.limit, limit)
    fault = jnp.where(number == passed, 0, jnp.stack([number, value, limit]))
    return fault if earlier is None else jnp.where(earlier[0] == 0, fault, earlier)


def _first_among(reports: Sequence[Report], passed: int) -> _Found:
    values = reports[-1].values
    numbers = lax.full_like(values, passed)
    for report in reversed(reports):
        numbers = lax.select(report.failed, lax.full_like(values, report.number), numbers)
        values = lax.select(report.failed, report.values, values)
    if values.size == 1:
        return numbers.reshape(()), values.reshape(())
    kind = values.dtype.type
    return lax.reduce((numbers, values), (kind(passed), kind(jnp.iinfo(kind).min)), _sooner, [0])


def _sooner(a: _Found, b: _Found) -> _Found:
    wins = lax.bitwise_or(lax.lt(a[0], b[0]), lax.bitwise_and(lax.eq(a[0], b[0]), lax.gt(a[1], b[1])))
    return lax.min(a[0], b[0]), lax.select(wins, a[1], b[1])
