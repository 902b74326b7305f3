"""Checking a session's keywords, and putting them into the forms that the compiler takes."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import jaxops
from onnx_bridge._api.samples import check_dimensions
from onnx_bridge._graph.errors import InputError
from onnx_bridge._graph.types import ValueType

_ScheduleSource: TypeAlias = str | os.PathLike[str] | Mapping[str, object] | Callable[[jaxops.Workload], str | None]
ScheduleSources: TypeAlias = _ScheduleSource | Sequence[_ScheduleSource] | None


def checked_sizes(name: str, given: object) -> list[int]:
    sizes: list[Any] = list(given) if isinstance(given, Iterable) else [None]
    if not all(isinstance(size, (int, np.integer)) and size >= 0 for size in sizes):
        raise InputError(f"the sizes for {name!r} must be a list of whole numbers, got {given!r}")
    return sorted(set(map(int, sizes)))


def checked_buckets(buckets: object, inputs: Mapping[str, ValueType]) -> dict[str, list[int]]:
    if buckets is None or isinstance(buckets, bool):
        return {}
    if not isinstance(buckets, Mapping):
        raise InputError(f"buckets must be False, or map dimensions' names to lists of sizes; got {buckets!r}")
    check_dimensions(inputs, buckets)
    return {name: checked_sizes(name, given or ()) for name, given in buckets.items() if given is not True}


def checked_schedule(sources: ScheduleSources) -> jaxops.Schedule | None:
    if sources is None:
        return None
    try:
        return jaxops.Schedule(
            *(sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources])
        )
    except jaxops.ScheduleError as error:
        raise InputError(str(error)) from None
