"""`jaxops compile`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from onnx_bridge._api.compat.options import SessionOptions
from onnx_bridge._api.generation.model import LanguageModel
from onnx_bridge._api.generation.signature import takes_a_cache, takes_tokens
from onnx_bridge._api.generation.warmup import warm_up
from onnx_bridge._api.session import InferenceSession
from onnx_bridge._api.stores import CompiledFolder
from onnx_bridge._api.warmup import Progress
from onnx_bridge._cli import arguments
from onnx_bridge._cli.console import Steps, complain, say, show_table, size
from onnx_bridge._cli.tools.replacing import replacing
from onnx_bridge._cli.tools.targets import Absent, Report, compile_for, session_for
from onnx_bridge._graph.errors import InputError


def compile(
    model: arguments.Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FOLDER", help="The folder to make or replace.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="h100 or tpu-v5e: only report on a device that is not here.")
    ] = None,
    dim: Annotated[
        list[str] | None,
        typer.Option("--dim", "-d", metavar="NAME=LOW:HIGH", help="A dimension's range, or its sizes with commas."),
    ] = None,
    inputs: arguments.Inputs = None,
    device: arguments.Device = None,
    precision: arguments.Precision = "float32",
    schedule: arguments.Schedules = None,
    threads: Annotated[int, typer.Option(min=0, help="The sessions' intra_op_num_threads; 0 for every core.")] = 0,
) -> None:
    """Compile a model for ranges of sizes, into a folder that InferenceSession opens without compiling.

    A language model's folder is compiled for LanguageModel.
    With --target, the exit status is 1 if a stage does not compile.
    """
    if target is not None:
        if output or device:
            raise InputError("--target writes nothing and runs on no device, so it takes neither --output nor --device")
        absent, path = Absent(target), arguments.model_path(model)
        session = session_for(absent, path, precision=precision, schedule=schedule or None)
        largest = {name: max(each) for name, each in arguments.ranges(dim).items()}
        feed = arguments.make_feed(path, session._inputs, arguments.read_inputs(inputs, session._inputs), largest)
        with Steps() as steps:
            steps.begin(f"Compiling for {target}")
            found = compile_for(absent, session, feed)
        raise typer.Exit(not _report(target, *found))
    if output is None:
        raise InputError("give a folder with --output, or a device to report on with --target")
    sizes, options = arguments.ranges(dim), SessionOptions()
    options.intra_op_num_threads = threads
    settings = {
        "device": device,
        "precision": precision,
        "schedule": schedule or None,
        "background": False,
        "sess_options": options,
    }
    with replacing(output.expanduser()) as scratch:
        export = arguments.find_model(model)
        types = arguments.input_types(export.later)
        if arguments.is_folder(model) and (takes_a_cache(types) or export.encoder):
            if inputs:
                raise InputError("--input is for a model's file; a folder is compiled for generation")
            sessions = _for_generation(export.copy_into(scratch), sizes, settings)
        elif takes_tokens(types):  # `LanguageModel` may open it too
            sessions = [_for_sessions(export.copy_into(scratch), sizes, inputs, settings)]
        else:
            sessions = [_for_sessions(CompiledFolder.create(scratch, export.later), sizes, inputs, settings)]
        total = sum(path.stat().st_size for path in scratch.rglob("*") if path.is_file())
    say(*(line for session in sessions for line in session.explain().splitlines()))
    say(f"Wrote {output} ({size(total)})")


def _for_sessions(
    folder: CompiledFolder, sizes: Mapping[str, list[int]], inputs: Sequence[str] | None, settings: Mapping[str, Any]
) -> InferenceSession:
    session = InferenceSession(folder, **settings)  # type: ignore[arg-type]
    example = arguments.read_inputs(inputs, session._inputs)
    settled = {name: [each] for name, each in arguments.cache_sizes(folder.model, session._inputs, example).items()}
    with _progress() as show:
        session.warmup(example, progress=show, **{**settled, **sizes})
    assert session._environment.store is not None
    folder.seal(session._environment.store.made_for)
    return session


def _for_generation(
    folder: CompiledFolder, sizes: Mapping[str, list[int]], settings: Mapping[str, Any]
) -> Sequence[InferenceSession]:
    model = LanguageModel(folder, **settings)  # type: ignore[arg-type]
    with _progress() as show:
        warm_up(model, sizes, show)
    for session in model._sessions:
        session.seal()
    folder.seal({})  # it has no stages for a plain session
    return model._sessions


@contextlib.contextmanager
def _progress() -> Iterator[Progress]:
    with contextlib.ExitStack() as stack:
        shown: list[Steps] = []

        def show(done: int, planned: int) -> None:
            shown.extend([] if shown else [stack.enter_context(Steps(planned))])
            if done < planned:
                shown[0].begin("Compiling")

        yield show


def _report(target: str, reports: Sequence[Report], calls: int) -> bool:
    """Returns whether all compiled."""
    headings = ["stage that ends with", "memory", "launches", "branches by the host", "loops by the host"]
    rows = [
        [each.ends_with, size(each.bytes), each.counts.launches, each.counts.branches, each.counts.loops]
        for each in reports
        if not each.failure
    ]
    show_table(headings, rows, numbers_from=1)
    if failed := [each for each in reports if each.failure]:
        for each in failed:
            complain("error", f"the stage that ends with {each.ends_with}: {each.failure}")
        say(f"{len(failed)} of {len(reports)} stages do not compile for {target}.")
        return False
    trips, loops = calls + sum(each.counts.branches for each in reports), sum(each.counts.loops for each in reports)
    say(
        f"It compiles for {target}. Its largest stage needs {size(max((each.bytes for each in reports), default=0))}.",
        f"Round trips to the host in a run: {trips}" + (f", and one for each turn of {loops} loops." if loops else "."),
    )
    return True
