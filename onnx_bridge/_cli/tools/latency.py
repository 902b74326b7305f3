"""What a user waits for, from a fresh process: the first answer, and the slowest calls of a stream of varying sizes."""

import multiprocessing
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from onnx_bridge._api.compat.install import uninstalled
from onnx_bridge._api.imported import Imported
from onnx_bridge._api.samples import open_dimensions, sample_inputs
from onnx_bridge._cli.tools.contest import Contestant
from onnx_bridge._cli.tools.options import Options
from onnx_bridge._cli.tools.results import OURS, PEER, Result
from onnx_bridge._graph.inputs import Value
from onnx_bridge._graph.types import ValueType
from onnx_bridge._loading.files import read_model

STREAM_CALLS = 100
_STREAM_SECONDS = 20


class Waits(NamedTuple):
    first_answer: float
    calls: list[float]  # those after the first


def add_latency(results: Sequence[Result], model: Path, feed: Mapping[str, Value], options: Options) -> None:
    """Fill in each result's latencies. jaxops starts twice: with an empty cache, and with what that start has left."""
    types = Imported(read_model(model)).inputs
    for result in results:
        if result.failure or result.runtime not in (OURS, PEER):
            continue
        with tempfile.TemporaryDirectory() as cache:
            entrant, stream = Contestant(result.runtime, result.device), varying_sizes(types, feed)
            cold = in_new_process(entrant, model, feed, options, stream, cache)
            again = in_new_process(entrant, model, feed, options, [], cache) if result.runtime == OURS else cold
        if cold is not None and again is not None:
            result.cold_start_seconds, result.restart_seconds = cold.first_answer, again.first_answer
            result.p99_seconds = float(np.percentile(cold.calls, 99)) if cold.calls else None


def varying_sizes(types: Mapping[str, ValueType], feed: Mapping[str, Value]) -> list[dict[str, int]]:
    """Sizes for the last open dimension of the first input that has one: from half to twice what it is in `feed`."""
    for name, declared in types.items():
        if name in feed and (dimensions := open_dimensions({name: declared})):
            axes = {declared.dimension_name(name, axis): size for axis, size in enumerate(np.shape(feed[name]))}
            size = max(axes[dimensions[-1]], 2)
            drawn = np.random.default_rng(0).integers(size // 2, 2 * size + 1, STREAM_CALLS)
            return [{dimensions[-1]: each} for each in drawn.tolist()]
    return [{}] * STREAM_CALLS


def in_new_process(
    entrant: Contestant,
    model: Path,
    feed: Mapping[str, Value],
    options: Options,
    stream: Sequence[Mapping[str, int]],
    cache: str,
) -> Waits | None:
    """None if a second process cannot run the model, as on an accelerator whose memory this one holds."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_serve, entrant, model, feed, options, stream, cache).result()


@uninstalled()
def _serve(
    entrant: Contestant,
    model: Path,
    feed: Mapping[str, Value],
    options: Options,
    stream: Sequence[Mapping[str, int]],
    cache: str,
) -> Waits | None:
    jax.config.update("jax_compilation_cache_dir", cache)  # this process exists for the one measurement
    try:
        if entrant.runtime == OURS:  # starting a runtime is not timed
            jax.devices()
        else:
            import onnxruntime  # noqa: F401
        started = time.perf_counter()
        session = entrant.load(model, options)
        session.run(None, feed)
    except Exception:
        return None
    waits, types = Waits(time.perf_counter() - started, []), Imported(read_model(model)).inputs
    for sizes in stream:
        varied, started = sample_inputs(types, sizes, feed), time.perf_counter()
        try:
            session.run(None, varied)
        except Exception:  # the model does not take this size, whatever its signature says
            continue
        waits.calls.append(time.perf_counter() - started)
        if sum(waits.calls) > _STREAM_SECONDS:
            break
    return waits
