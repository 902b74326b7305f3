"""`jaxops tune`."""

import functools
import json
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxops
from jaxops import Schedule
from onnx_bridge._api.session import InferenceSession
from onnx_bridge._cli import arguments
from onnx_bridge._cli.console import Steps, duration, say, show_table
from onnx_bridge._cli.tools.machine import describe_machine
from onnx_bridge._cli.tools.timing import interleaved
from onnx_bridge._cli.tools.tuning import find_trials, run_trial, workload_key
from onnx_bridge._graph.errors import InputError
from onnx_bridge._graph.inputs import Feed
from onnx_bridge._loading.writing import atomic_write


def tune(
    model: arguments.Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The schedule to write or extend.")
    ] = Path("schedule.json"),
    inputs: arguments.Inputs = None,
    dim: arguments.Sweeps = None,
    device: arguments.Device = None,
    precision: arguments.Precision = "float32",
) -> None:
    """Time each workload's lowerings on this device, and write the fastest as a schedule.

    The file is written after each workload. Run the command again to go on after an interruption.
    """
    combinations, output = arguments.sweep(dim), output.expanduser()
    path = arguments.model_path(model)
    session = InferenceSession(path, device=device, precision=precision)
    environment = session._environment
    schedule = _opened(output, Schedule.blank_file(environment.placement.device))
    given, trials = arguments.read_inputs(inputs, session._inputs), {}
    feeds = [arguments.make_feed(path, session._inputs, given, sizes) for sizes in combinations]
    for feed in feeds:
        with Steps() as steps:
            steps.begin("Finding the workloads")
            session.run(None, feed)
            trials.update(find_trials(session, feed))
    entries = schedule["entries"]
    done = {workload_key(entry.get("kind", "").lower(), entry.get("workload", {})) for entry in entries}
    pending, rows = [trial for key, trial in trials.items() if key not in done], []
    _write(schedule, output)
    with Steps(len(pending)) as steps:
        for trial in pending:
            workload = trial.workload
            steps.begin(f"Timing {workload.kind} at {workload.node or 'the whole model'}")
            entries.append(entry := run_trial(trial, environment, entries))
            _write(schedule, output)
            if entry["lowering"] != workload.default:
                gain = entry["milliseconds"][workload.default] / entry["milliseconds"][entry["lowering"]]
                rows.append([workload.node or "the whole model", workload.default, entry["lowering"], f"{gain:.2f}"])
    if rows:
        show_table(["first used at", "built-in rule", "fastest", "times faster"], rows, numbers_from=3)
    with Steps() as steps:
        steps.begin("Timing the whole model")
        sessions = [
            InferenceSession(path, schedule=each, device=device, precision=precision, buckets=False)
            for each in (None, output)
        ]
        times = [_before_and_after(sessions, *each) for each in zip(feeds, combinations, strict=True)]
    say(
        f"Timed {len(pending)} workloads ({len(trials) - len(pending)} were in the file already); "
        f"{len(rows)} beat the built-in rule.",
        *times,
        f"Use the schedule with --schedule {output}, or InferenceSession(..., schedule={str(output)!r}).",
    )


def _before_and_after(sessions: list[InferenceSession], feed: Feed, sizes: dict[str, int]) -> str:
    calls = {session: functools.partial(session.run, None, feed) for session in sessions}
    before, after = (duration(each.median) for each in interleaved(calls, rounds=5, burst=0.1, settle=False).values())
    title = " ".join(["The model", *(f"{name}={size}" for name, size in sizes.items())])
    return f"{title} takes {before} with the built-in rules, and {after} with the schedule."


def _opened(path: Path, empty: dict[str, Any]) -> dict[str, Any]:
    """The schedule at `path` if there is one, which must be for the device of `empty`; else a new one."""
    if not path.exists():
        return {**empty, "about": describe_machine()}
    jaxops.Schedule(path)
    schedule = json.loads(path.read_bytes(), object_hook=lambda each: {k.strip().lower(): v for k, v in each.items()})
    if any(
        name.strip().lower() != empty["device"][field].lower() for field, name in schedule.get("device", {}).items()
    ):
        raise InputError(f"'{path}' is a schedule for another device; choose another --output")
    return schedule


def _write(schedule: dict[str, Any], path: Path) -> None:
    """JSON with a line for each field and each entry."""
    fields = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in schedule.items() if name != "entries"]
    entries = ",\n".join(f"    {json.dumps(entry)}" for entry in schedule["entries"])
    with atomic_write(path) as file:
        file.write(("{\n" + ",\n".join([*fields, f'  "entries": [\n{entries}\n  ]']) + "\n}\n").encode())
