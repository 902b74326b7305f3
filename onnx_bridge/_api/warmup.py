"""Compiling ahead of traffic, for whole ranges of sizes."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from onnx_bridge._api.samples import sample_inputs, sample_outlines
from onnx_bridge._compile.environment import Call, Environment
from onnx_bridge._graph.types import HostArray, ValueType
from onnx_bridge._serve.program import Program

Progress = Callable[[int, int], None]

_RATIO = 4  # between the capacities that cover a range; those between them are compiled if traffic earns them
_SHORT = 32  # below this, a dimension of a long range gets no stage of its own
_MOST_GAPS = 16


def warm_up(
    run: Callable[[Mapping[str, HostArray], Call], object],
    program: Program,
    environment: Environment,
    types: Mapping[str, ValueType],
    example: Mapping[str, HostArray] | None,
    sizes: Mapping[str, Sequence[int]],
    progress: Progress | None,
) -> None:
    """Run a few of the combinations of `sizes`, so that the stages that they compile serve them all."""
    padded = {name for name in sizes if environment.padding and name not in environment.buckets}
    call = Call(announced=frozenset(name for name in padded if len(sizes[name]) > 1))
    rungs = {name: _rungs(each) if name in padded else each for name, each in sizes.items()}
    combinations = [dict(zip(rungs, each, strict=True)) for each in itertools.product(*rungs.values())]
    for done, combination in enumerate(combinations):
        if progress is not None:
            progress(done, len(combinations))
        run(sample_inputs(types, combination, example), call)
    # A stage may hold only for some sizes, such as the even ones.
    unserved = (
        each
        for each in (_others(sizes, combinations) if call.announced else ())
        if not program.can_serve(sample_outlines(types, each, example))
    )
    for combination in itertools.islice(unserved, _MOST_GAPS):
        run(sample_inputs(types, combination, example), call)
    if progress is not None:
        progress(len(combinations), len(combinations))


def _rungs(sizes: Sequence[int]) -> list[int]:
    """The sizes to compile for, from the smallest. A short range is most likely a batch, where 1 is worth its own.

    >>> _rungs(range(1, 513)), _rungs(range(1, 33)), _rungs([100])
    ([32, 128, 512], [1, 8, 32], [100])
    """
    rungs = list(sizes[-1:])
    is_short = max(sizes, default=0) < 2 * _SHORT
    for size in reversed(sizes):
        if size * _RATIO <= rungs[0] and size >= (4 if is_short else _SHORT):
            rungs.insert(0, size)
    return sorted({*rungs, *(size for size in sizes if size <= is_short)})


def _others(sizes: Mapping[str, Sequence[int]], combinations: Sequence[Mapping[str, int]]) -> Iterator[dict[str, int]]:
    """Each size of each dimension, from the largest, with the other dimensions at their largest and their smallest."""
    for name, each in sizes.items():
        for size, rest in itertools.product(reversed(each), [*combinations[-1:], *combinations[:1]]):
            yield {**rest, name: size}
