"""Running a model, and reading what the pass made of it."""

import onnx_bridge
from tests.harness import explained


def decisions_of(model, feed, **options):
    """The outputs, and what `explain()` then lists."""
    session = onnx_bridge.InferenceSession(model, device="cpu", **options)
    return session.run(None, feed), explained(session)


def names(decisions):
    """Such as "conv (winograd)", or "xla" for a run of XLA's work. The kernel "native" goes without saying."""
    return [each.kind + f" ({each.kernel})" * (each.kernel not in ("", "native")) for each in decisions]


def kernels_of(model, feed, **options):
    outputs, decisions = decisions_of(model, feed, **options)
    return outputs, names(decisions)
