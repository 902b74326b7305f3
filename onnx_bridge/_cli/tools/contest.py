"""One workload on every device and runtime: answers first, then times and memory."""

import dataclasses
import functools
import multiprocessing
import re
import time
import types
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from onnx_bridge._api.compat.install import uninstalled
from onnx_bridge._api.session import InferenceSession
from onnx_bridge._cli.tools.machine import device_name
from onnx_bridge._cli.tools.networks import in_torch
from onnx_bridge._cli.tools.options import Options
from onnx_bridge._cli.tools.oracle import Runs, difference, has_onnxruntime, onnxruntime_session
from onnx_bridge._cli.tools.results import OURS, PEER, TORCH_COMPILE, Result
from onnx_bridge._cli.tools.timing import interleaved
from onnx_bridge._cli.tools.tolerance import tolerance_for
from onnx_bridge._compile.placement import devices_of, find_device
from onnx_bridge._graph.inputs import Feed, Value
from onnx_bridge._loading.files import read_model

_STATUS = Path("/proc/self/status")


@dataclasses.dataclass(frozen=True)
class Contestant:
    runtime: str
    device: str

    def precision(self, asked: str) -> str:
        """The nearest that it has to the precision that jaxops was asked for."""
        if self.runtime == OURS:
            return asked
        return "tf32" if self.runtime == PEER and self.device.startswith("gpu") and asked != "float32" else "float32"

    def load(self, model: Path | bytes, options: Options) -> Runs:
        """Something with a session's `run`. PyTorch takes only the models of `networks`."""
        platform, _, number = self.device.partition(":")
        if self.runtime == OURS:
            return InferenceSession(model, device=self.device, **options)
        if self.runtime != PEER:
            assert isinstance(model, bytes)
            where = "cpu" if platform == "cpu" else f"cuda:{number or 0}"
            forward = in_torch(model, where, compiled=self.runtime == TORCH_COMPILE)
            return types.SimpleNamespace(run=lambda _, feed: [forward(*feed.values())])
        if platform == "cpu":
            return onnxruntime_session(model, optimise=True)
        has_tf32 = self.precision(options.get("precision", "float32")) == "tf32"  # its default is to round so
        return onnxruntime_session(
            model, optimise=True, provider=("CUDAExecutionProvider", {"use_tf32": int(has_tf32)})
        )


def settings_of(entrants: Sequence[Contestant], precision: str, *, rounds: int) -> dict[str, Any]:
    precisions = {f"{each.runtime} {each.device}": each.precision(precision) for each in entrants}
    return {"precision": precision, "precisions": precisions, "rounds": rounds}


@uninstalled()
def has_cuda_provider() -> bool:
    import onnxruntime

    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()


@uninstalled()
def contestants(devices: Sequence[str] | None) -> list[Contestant]:
    """ONNX Runtime where it is installed, then jaxops on `devices`, by default one device of each model present."""
    present = {each.device_kind: each for kind in ("cpu", "gpu", "tpu") for each in reversed(devices_of(kind))}
    chosen = list(map(find_device, devices)) if devices else list(present.values())
    names = [f"{each.platform}:{devices_of(each.platform).index(each)}" for each in chosen]
    peers = ["cpu:0"] + ["gpu:0"] * ("gpu:0" in names and has_cuda_provider()) if has_onnxruntime() else []
    return [Contestant(PEER, name) for name in peers] + [Contestant(OURS, name) for name in names]


def measure(
    workload: str,
    model: Path | bytes,
    feed: Feed,
    entrants: Sequence[Contestant],
    options: Options,
    *,
    rounds: int,
    memory: bool,
    tolerance: float | None = None,
) -> list[Result]:
    """A result for each entrant. One whose answer differs from the first entrant's is not timed."""
    results, calls = {}, {}
    expected: list[Value] | None = None
    allowed = tolerance_for(read_model(model).proto, options.get("precision", "float32"), tolerance)
    for entrant in entrants:
        result = results[entrant] = Result(
            workload, entrant.runtime, entrant.device, device_name(find_device(entrant.device))
        )
        try:
            started = time.perf_counter()
            session = entrant.load(model, options)
            result.load_seconds = time.perf_counter() - started
            answer = session.run(None, feed)
            result.first_run_seconds = time.perf_counter() - started - result.load_seconds
        except Exception as error:  # one runtime's refusal must not cost the others their results
            result.failure = " ".join(str(error).split())[:300]
            continue
        found = None if expected is None else difference(answer, expected, has_codes=allowed.has_codes)
        if found is not None and found.share > allowed.share:
            result.failure = f"its answer differs: {found}; the tolerance is {allowed.share:g}"
            continue
        result.checked, expected = expected is not None, answer if expected is None else expected
        calls[entrant] = functools.partial(session.run, None, feed)
    rows = next((np.shape(value)[0] for value in feed.values() if np.ndim(value)), 1)
    for entrant, timing in interleaved(calls, rounds=rounds, burst=0.15).items():
        result = results[entrant]
        result.median_seconds, result.low_seconds, result.high_seconds = timing.median, timing.low, timing.high
        result.rows_per_second = rows / timing.median
        result.peak_bytes = _peak_memory(entrant, model, feed, options) if memory else None
    return list(results.values())


def _peak_memory(entrant: Contestant, model: Path | bytes, feed: Feed, options: Options) -> int | None:
    if not entrant.device.startswith("cpu"):
        stats = find_device(entrant.device).memory_stats() if entrant.runtime == OURS else None
        return (stats or {}).get("peak_bytes_in_use")
    if not _STATUS.exists():
        return None
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_growth_in_own_process, entrant, model, feed, options).result()


@uninstalled()
def _growth_in_own_process(entrant: Contestant, model: Path | bytes, feed: Feed, options: Options) -> int:
    """How far resident memory rises above a runtime's fixed cost, through loading and two runs."""

    def resident(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[0]) * 1024

    jax.config.update("jax_platforms", "cpu")  # this process exists for the one measurement
    if entrant.runtime == OURS:
        jax.jit(lambda x: jax.nn.relu(x @ x))(np.ones((8, 8), np.float32)).block_until_ready()
    else:
        import onnxruntime  # noqa: F401
    before = resident("VmRSS")
    session = entrant.load(model, options)
    session.run(None, feed)
    session.run(None, feed)
    return resident("VmHWM") - before
