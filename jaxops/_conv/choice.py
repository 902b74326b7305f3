"""The one place where a convolution's lowering is chosen."""

from types import ModuleType

from jaxops._conv import direct, direct_nchw, matmul
from jaxops._conv.problem import PARAMS, Problem
from jaxops._lowerings import declare_kind
from jaxops._settings import current_platform

LOWERINGS: dict[str, ModuleType] = {"direct": direct, "direct_nchw": direct_nchw, "matmul": matmul}
_KIND = declare_kind("conv", params=PARAMS, lowerings=list(LOWERINGS))


def choose(problem: Problem, *, exact: bool = False) -> str:
    """The lowering to use. With `exact`, only those that add plain products, so that whole numbers stay whole."""
    if problem.is_empty(problem.window.output_sizes(problem.size)):
        return "direct"
    candidates = [name for name, lowering in LOWERINGS.items() if lowering.fits(problem)]
    default = "matmul" if current_platform() == "cpu" and problem.taps == 1 else "direct"
    return _KIND.choose(problem.params, candidates, default)
