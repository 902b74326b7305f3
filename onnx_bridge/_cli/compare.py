"""`jaxops compare`."""

from typing import Annotated

import typer

from onnx_bridge._api.session import InferenceSession
from onnx_bridge._cli import arguments
from onnx_bridge._cli.console import Steps, say, show_table
from onnx_bridge._cli.tools.diagnose import first_difference
from onnx_bridge._cli.tools.options import OptionsWithDevice
from onnx_bridge._cli.tools.oracle import Oracle, difference


def compare(
    model: arguments.Model,
    inputs: arguments.Inputs = None,
    dim: arguments.Dimensions = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The largest error, as a share of a value's largest element.")
    ] = 1e-3,
    device: arguments.Device = None,
    precision: arguments.Precision = "float32",
    schedule: arguments.Schedules = None,
) -> None:
    """Run a model beside ONNX Runtime, or else onnx.reference, and name the first node that differs.

    The exit status is 0 if the outputs agree, 1 if they differ, and 2 if either side cannot run.
    """
    sizes, path = arguments.dimensions(dim), arguments.model_path(model)
    options: OptionsWithDevice = {"device": device, "precision": precision, "schedule": schedule or None}
    session, oracle = InferenceSession(path, **options), Oracle(path)
    feed = arguments.make_feed(path, session._inputs, arguments.read_inputs(inputs, session._inputs), sizes)
    with Steps() as steps:
        steps.begin(f"Running beside {oracle.name}")
        errors = list(map(difference, session.run(None, feed), oracle.run(feed)))
    names = [each.name for each in session.get_outputs()]
    show_table(["output", f"against {oracle.name}"], zip(names, errors, strict=True))
    if all(error.share <= tolerance for error in errors):
        say(f"Every output agrees with {oracle.name}, within {tolerance:g}.")
        return
    with Steps() as steps:
        steps.begin("Comparing every node")
        finding = first_difference(path, feed, options, oracle, tolerance)
    say(finding or "No node differs when each is computed apart, so the error comes from merging nodes at load.")
    raise typer.Exit(1)
