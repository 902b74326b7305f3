"""The XLA options that a stage is compiled with."""

from typing import Any

from onnx_bridge._runtime.planner import StagePlan


def compiler_options(plan: StagePlan, jaxpr: Any, device: Any) -> dict[str, Any] | None:
    return None
