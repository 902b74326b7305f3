"""Starting, as a session is made, on the work that its first call is certain to need."""

import weakref
from collections.abc import Mapping

from jaxops.extend import Fit
from onnx_bridge._compile.arguments import Outline
from onnx_bridge._compile.environment import Environment
from onnx_bridge._graph.types import FLOAT6, ValueType
from onnx_bridge._serve.background import Job
from onnx_bridge._serve.forecast import Forecast
from onnx_bridge._serve.program import Program
from onnx_bridge._serve.stage import Stage

_WORTH_A_THREAD = 2**20  # bytes of weights


def start_ahead(program: Program, environment: Environment, inputs: Mapping[str, ValueType]) -> None:
    """Load the saved stages, or else prepare the weights and compile the first stage if its shapes are fixed."""
    if not environment.background:
        return
    if saved := [weakref.ref(stage) for stage in program.stages() if stage.cache.executables]:

        def load(job: Job) -> None:
            for owner in reversed(saved):  # the first call begins to load from the other end
                if (stage := owner()) is not None:
                    stage.load_ahead(job)

        Job(load, "loading saved stages", unless=environment.ended, urgent=True)
    elif sum(value.nbytes for value in environment.model.constants.values()) >= _WORTH_A_THREAD:
        fixed = {name: outline for name, declared in inputs.items() if (outline := _outline(declared)) is not None}
        if isinstance(first := next(iter(program.steps), None), Stage):
            first.start_early(Forecast(fixed), Fit.EXACT)


def _outline(declared: ValueType) -> Outline | None:
    shape = tuple(size for size in declared.shape or () if isinstance(size, int))
    is_fixed = shape and shape == declared.shape and declared.dtype is not None and declared.dtype not in FLOAT6
    return Outline(shape, shape, declared.dtype) if is_fixed else None  # type: ignore[arg-type]
