"""`jaxops bench`."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import jax
import typer

from onnx_bridge._api.imported import Imported
from onnx_bridge._cli import arguments
from onnx_bridge._cli.console import Steps, complain, duration, say, show_table, size
from onnx_bridge._cli.tools.chart import check_chart, draw_chart
from onnx_bridge._cli.tools.contest import contestants, measure, settings_of
from onnx_bridge._cli.tools.latency import add_latency
from onnx_bridge._cli.tools.machine import describe_machine
from onnx_bridge._cli.tools.options import Options
from onnx_bridge._cli.tools.results import OURS, TORCH, TORCH_COMPILE, Run, labelled, read_runs, write_runs
from onnx_bridge._cli.tools.suite import operator_suite
from onnx_bridge._cli.tools.tolerance import BY_PRECISION
from onnx_bridge._graph.errors import InputError
from onnx_bridge._graph.inputs import Feed
from onnx_bridge._loading.files import read_model


def bench(
    models: Annotated[
        list[str] | None, typer.Argument(help="Models; without one, the operator suite.", show_default=False)
    ] = None,
    inputs: arguments.Inputs = None,
    dim: arguments.Sweeps = None,
    device: Annotated[
        list[str] | None, typer.Option(help="A device to run on. By default, every kind present.")
    ] = None,
    precision: arguments.Precision = "float32",
    schedule: arguments.Schedules = None,
    only: Annotated[str, typer.Option(metavar="TEXT", help="Only workloads whose name contains this.")] = "",
    rounds: Annotated[int, typer.Option(min=1, help="How often the contestants take turns.")] = 7,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="The largest error, as a share of the largest value. The default suits the model."),
    ] = None,
    memory: Annotated[bool, typer.Option(help="Measure peak memory, in a process for each contestant.")] = True,
    latency: Annotated[
        bool, typer.Option(help="For models, time the first answer and a stream of sizes, in new processes.")
    ] = True,
    json: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the results.")] = None,
    chart: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw a chart: .png, .svg or .pdf.")] = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Measure nothing: the arguments are result files to combine.")
    ] = False,
) -> None:
    """Time models or the operator suite on every device, beside ONNX Runtime where it is installed.

    The exit status is 1 if jaxops fails or gives another answer on any workload.
    """
    if chart is not None:
        check_chart(chart)
    for file in filter(None, (json, chart)):
        if not file.absolute().parent.is_dir():
            raise InputError(f"cannot write '{file}': its folder does not exist")
    if merge:
        if not models:
            raise InputError("--merge needs result files as arguments")
        runs = [run for file in models for run in read_runs(Path(file).expanduser())]
    else:
        if precision not in BY_PRECISION:
            raise InputError(f"precision must be one of {', '.join(BY_PRECISION)}, got {precision!r}")
        jax.config.update("jax_enable_compilation_cache", False)  # the first run should show what compiling costs
        entrants, options = contestants(device), Options(precision=precision, schedule=schedule or None)
        settings = settings_of(entrants, precision, rounds=rounds) | {
            "schedules": [path.name for path in schedule or ()]
        }
        runs = [Run(describe_machine(), settings, [])]
        workloads = [each for each in _workloads(models, inputs, dim) if only.lower() in each[0].lower()]
        if not workloads:
            raise InputError(f"no workload's name contains {only!r}")
        with Steps(len(workloads)) as steps:
            for name, model, feed in workloads:
                steps.begin(f"Measuring {name}")
                results = measure(
                    name, model, feed, entrants, options, rounds=rounds, tolerance=tolerance, memory=memory
                )
                if latency and isinstance(model, Path):
                    add_latency(results, model, feed, options)
                runs[0].results += results
                if json is not None:  # an interrupted run keeps what it has measured
                    write_runs(runs, json)
    report(runs)
    if json is not None:
        write_runs(runs, json)
    if chart is not None:
        draw_chart(runs, chart)
    if not merge and any(result.failure and result.runtime == OURS for result in runs[0].results):
        raise typer.Exit(1)


def _workloads(
    models: Sequence[str] | None, inputs: Sequence[str] | None, dim: Sequence[str] | None
) -> Iterator[tuple[str, Path | bytes, Feed]]:
    if not models:
        if inputs or dim:
            raise InputError("--input and --dim need a model; the operator suite has fixed inputs")
        yield from operator_suite()
    for model in models or ():
        path = arguments.model_path(model)
        types = Imported(read_model(path)).inputs
        given = arguments.read_inputs(inputs, types)
        title = model if model.startswith("hf://") else f"{path.absolute().parent.name}/{path.name}"
        for sizes in arguments.sweep(dim):
            name = " ".join([title, *(f"{dimension}={each}" for dimension, each in sizes.items())])
            yield name, path, arguments.make_feed(path, types, given, sizes)


def report(runs: Sequence[Run]) -> None:
    def shown(value: float | None, form: Callable[[float], str]) -> str:
        return "-" if value is None else form(value)

    rows = []
    for label, run, result in labelled(runs):
        if result.failure:
            complain("warning", f"{label} on {result.workload}: {result.failure}")
        quartiles = (result.median_seconds, result.low_seconds, result.high_seconds)
        spread = (quartiles[2] - quartiles[1]) / quartiles[0] / 2 if all(quartiles) else None  # type: ignore[operator]
        times = [
            shown(each, duration) for each in (result.load_seconds, result.first_run_seconds, result.median_seconds)
        ]
        rates = [shown(spread, "±{:.0%}".format), shown(result.rows_per_second, "{:,.1f}".format)]
        rows.append(
            [
                result.workload,
                label,
                *times,
                *rates,
                shown(result.peak_bytes, size),
                shown(run.ratio(result), "{:.2f}".format),
            ]
        )
    show_table(
        ["workload", "runtime", "load", "first run", "warm", "spread", "rows/s", "peak memory", "ratio"],
        rows,
        numbers_from=2,
    )
    waits = [
        [result.workload, label, *(shown(each, duration) for each in figures)]
        for label, _, result in labelled(runs)
        if any(figures := (result.cold_start_seconds, result.restart_seconds, result.p99_seconds))
    ]
    if waits:
        show_table(["workload", "runtime", "first answer, cold", "restarted", "99th percentile"], waits, numbers_from=2)
    say(*dict.fromkeys(f"CPU kernels: {run.machine['kernels']}" for run in runs if "kernels" in run.machine))
    ratios: dict[str, list[float]] = {}
    for label, run, result in labelled(runs):
        if ratio := run.ratio(result):
            ratios.setdefault(label, []).append(ratio)
        for other in (TORCH, TORCH_COMPILE) if result.runtime == OURS else ():
            if ratio := run.ratio(result, other):
                ratios.setdefault(f"{label}, over {other}", []).append(ratio)
    for label, each in ratios.items():
        say(f"{label}: geometric mean of the ratios {statistics.geometric_mean(each):.2f}, worst {max(each):.2f}")
    if not any(result.checked or result.failure for run in runs for result in run.results):
        say('The answers were not checked, for lack of a peer: `pip install ".[bench]"` adds ONNX Runtime.')
