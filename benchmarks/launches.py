"""What a run asks of an accelerator, counted by its real compiler with no device.

    python -m benchmarks.launches [--target h100] [MODEL.onnx[,INPUTS.npz] ...]

Without models, it takes the two networks of `jaxops doctor`. The exit status is 1 if a stage does not compile.
"""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np

from onnx_bridge._cli.arguments import make_feed
from onnx_bridge._cli.tools.networks import networks
from onnx_bridge._cli.tools.targets import TARGETS, Absent, compile_for, session_for


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--target", choices=TARGETS, default="h100")
    options = parser.parse_args()
    target, failed = Absent(options.target), False
    given = [(Path(path), inputs) for path, _, inputs in (each.partition(",") for each in options.models)]
    workloads = [
        (f"{path.parent.name}/{path.stem}", path, dict(np.load(inputs)) if inputs else {}) for path, inputs in given
    ]
    print(f"{'':32}{'stages':>7}{'launches':>10}{'moves':>7}{'round trips':>13}{'loops':>7}{'MiB':>7}")
    for name, model, feed in workloads or networks((1,)):
        session = session_for(target, model)
        reports, calls = compile_for(target, session, feed or make_feed(model, session._inputs, {}, {}))
        if failures := [each.failure for each in reports if each.failure]:
            failed = True
            print(f"{name:32}failed: {failures[0]}", flush=True)
            continue
        launches, moves, branches, loops = (
            sum(getattr(each.counts, field) for each in reports) for field in ("launches", "moves", "branches", "loops")
        )
        memory = max((each.bytes for each in reports), default=0) >> 20
        print(f"{name:32}{len(reports):7}{launches:10}{moves:7}{calls + branches:13}{loops:7}{memory:7}", flush=True)
        jax.clear_caches()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
