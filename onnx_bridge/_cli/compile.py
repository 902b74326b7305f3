"""`jaxops compile`."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from onnx_bridge._api.compat.options import SessionOptions
from onnx_bridge._api.session import InferenceSession
from onnx_bridge._api.stores import MANIFEST, CompiledFolder
from onnx_bridge._cli import arguments
from onnx_bridge._cli.console import Steps, complain, say, show_table, size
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
    with _replacing(output.expanduser()) as scratch:
        folder = CompiledFolder.create(scratch, arguments.model_path(model))
        settings = {"device": device, "precision": precision, "schedule": schedule or None, "background": False}
        session = InferenceSession(folder, options, **settings)  # type: ignore[arg-type]
        example = arguments.read_inputs(inputs, session._inputs)
        with contextlib.ExitStack() as stack:
            shown: list[Steps] = []

            def show(done: int, planned: int) -> None:
                shown.extend([] if shown else [stack.enter_context(Steps(planned))])
                if done < planned:
                    shown[0].begin("Compiling")

            session.warmup(example, progress=show, **sizes)
        assert session._environment.store is not None
        folder.seal(session._environment.store.made_for)
        total = sum(path.stat().st_size for path in scratch.rglob("*") if path.is_file())
    say(session.explain())
    say(f"Wrote {output} ({size(total)})")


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


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """An empty folder that takes `target`'s place once the block has ended without an error."""
    own = {MANIFEST, "model", "stages"}
    found = {path.name for path in target.iterdir()} if target.is_dir() else set()
    if target.is_file() or (found and not (MANIFEST in found and found <= own)):
        raise InputError(f"'{target}' exists and holds more than a compiled model, so it is not replaced")
    target.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=target, prefix=".") as scratch:  # the target may be a mounted volume
            yield Path(scratch)
            for name in sorted(own, key=lambda name: name == MANIFEST):
                shutil.rmtree(target / name, ignore_errors=True)
                if Path(scratch, name).exists():
                    Path(scratch, name).replace(target / name)
    finally:
        with contextlib.suppress(OSError):  # only if it is still empty
            target.rmdir()
