"""The XLA options that a stage is compiled with. They are a workload of kind "compiler", so schedules can choose."""

from jax.extend.core import Jaxpr, subjaxprs

from jaxops.extend import COMPILER, EMITTERS, LIBRARY, VECTOR_WIDTH, Options, Program, core_count
from onnx_bridge._compile.environment import Environment
from onnx_bridge._compile.planner import StagePlan

_PARTS = "xla_cpu_parallel_codegen_split_count"  # each part costs milliseconds, so there are few more than cores
IN_ONE_PART: Options = {_PARTS: 1}  # so XLA takes one core
_ONE_THREAD: Options = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    LIBRARY: "",
}


def compiler_options(
    plan: StagePlan, shapes: list[tuple[int, ...]], jaxpr: Jaxpr, environment: Environment
) -> Options | None:
    if environment.placement.device.platform != "cpu":
        return None
    program = Program(len(plan.nodes), tuple(shapes[:4]))
    options: Options = {_PARTS: min(2 * core_count(), 32), **COMPILER.choose(program).apply()}
    if _has("atan", jaxpr, set()):  # JAX 0.10.2 gets it wrong in vectors of 512 bits
        options.pop(VECTOR_WIDTH, None)
    if _has("scatter", jaxpr, set()):  # the older code generator makes a slow loop of it
        options.pop(EMITTERS, None)
    return options | _ONE_THREAD | IN_ONE_PART if environment.threads == 1 else options


def _has(primitive: str, jaxpr: Jaxpr, seen: set[Jaxpr]) -> bool:
    if jaxpr in seen:
        return False
    seen.add(jaxpr)
    own = any(equation.primitive.name.startswith(primitive) for equation in jaxpr.eqns)
    return own or any(_has(primitive, inner, seen) for inner in subjaxprs(jaxpr))
