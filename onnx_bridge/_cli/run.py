"""`jaxops run`."""

import statistics
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from onnx_bridge._api.session import InferenceSession
from onnx_bridge._api.stores import CompiledFolder
from onnx_bridge._cli import arguments
from onnx_bridge._cli.console import Steps, duration, say, show_table
from onnx_bridge._cli.tools.diagnose import first_non_finite
from onnx_bridge._cli.tools.machine import device_name
from onnx_bridge._cli.tools.options import OptionsWithDevice
from onnx_bridge._cli.tools.text import shape_text
from onnx_bridge._compile.placement import find_device
from onnx_bridge._graph.inputs import Feed, Value
from onnx_bridge._graph.types import HostArray
from onnx_bridge._loading.writing import atomic_write

_REPEAT_SECONDS = 1.0
_MOST_REPEATS = 20


def run(
    model: arguments.Model,
    inputs: arguments.Inputs = None,
    dim: arguments.Dimensions = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz.")
    ] = None,
    device: arguments.Device = None,
    precision: arguments.Precision = "float32",
    schedule: arguments.Schedules = None,
    check_finite: Annotated[
        bool, typer.Option("--check-finite", help="Name the first node that gives NaN or infinity, and exit with 1.")
    ] = False,
) -> None:
    """Run a model, and show its outputs and times."""
    sizes, chosen = arguments.dimensions(dim), find_device(device)
    options: OptionsWithDevice = {"device": chosen, "precision": precision, "schedule": schedule or None}
    path, compiled = arguments.model_path(model), CompiledFolder.find(Path(model).expanduser())
    with Steps() as steps:
        steps.begin(f"Loading {path.name}")
        started = time.perf_counter()
        session = InferenceSession(compiled.path if compiled else path, **options)
        loading = time.perf_counter() - started
    feed = arguments.make_feed(path, session._inputs, arguments.read_inputs(inputs, session._inputs), sizes)
    with Steps() as steps:
        steps.begin("Compiling")
        started = time.perf_counter()
        results = dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))
        first, warm = time.perf_counter() - started, []  # type: ignore[var-annotated]
        while sum(warm) < _REPEAT_SECONDS and len(warm) < _MOST_REPEATS:
            started = time.perf_counter()
            session.run(None, feed)
            warm.append(time.perf_counter() - started)
    say(f"Device: {chosen.platform}:{chosen.id} ({device_name(chosen)})", "")
    show_table(
        ["output", "type", "shape", "first values"], [[name, *_summary(value)] for name, value in results.items()]
    )
    say(
        f"Load {duration(loading)}, compile and first run {duration(first)}, "
        f"warm run {duration(statistics.median(warm))} (median of {len(warm)})"
    )
    if output is not None:
        _save(results, output.expanduser())
        say(f"Saved the outputs in {output}")
    if check_finite:
        with Steps() as steps:
            steps.begin("Checking every node")
            findings = first_non_finite(path, feed, options)
        say(*findings or ["Every value is finite."])
        raise typer.Exit(bool(findings))


def _summary(value: Value) -> list[str]:
    if isinstance(value, np.ndarray):
        shown = [f"{x:.4g}" if isinstance(x, float) else repr(x) for x in value.flat[:5].tolist()]
        return [
            "string" if value.dtype == object else value.dtype.name,
            shape_text(value.shape),
            " ".join(shown) + " ..." * (value.size > 5),
        ]
    if isinstance(value, list):
        return ["maps" if value and isinstance(value[0], dict) else "sequence", f"[{len(value)}]", ""]
    return ["none" if value is None else "map", "", ""]


def _arrays(name: str, value: Value) -> Iterator[tuple[str, HostArray]]:
    """A value as arrays that load without pickle."""
    maps = value if isinstance(value, list) else [value]
    if maps and isinstance(maps[0], dict):
        yield f"{name}.keys", np.array(list(maps[0]))
        yield f"{name}.values", np.array([list(each.values()) for each in maps])
    elif isinstance(value, list):
        yield from (each for at, item in enumerate(value) for each in _arrays(f"{name}.{at}", item))
    elif value is not None:  # NumPy's files cannot name the narrow types, which float32 holds exactly
        yield (
            name,
            value.astype(str if value.dtype == object else np.float32)
            if value.dtype.isbuiltin != 1 or value.dtype == object
            else value,
        )


def _save(results: Feed, path: Path) -> None:
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:  # np.savez reserves some names
        for name, array in (each for item in results.items() for each in _arrays(*item)):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
