"""Sets of options for XLA's CPU compiler. Here `apply()` gives the options."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxops._kernels.interface import Kernel, always, never
from jaxops._kernels.problems import Program

Options = dict[str, int | str | bool]
Rule = Callable[[Program], bool]

VECTOR_WIDTH = "xla_cpu_prefer_vector_width"  # a preference: it changes nothing where vectors are narrower
EMITTERS = "xla_cpu_use_fusion_emitters"
LIBRARY = "xla_cpu_experimental_ynn_fusion_type"


def _set(name: str, options: Options, pays: Rule, supports: Rule = always) -> Kernel[Program]:
    @functools.cache
    def is_accepted() -> bool:
        """Options come and go between XLA's releases."""
        try:
            jax.jit(lambda x: x).lower(np.float32(0)).compile(options)  # type: ignore[arg-type]
        except jax.errors.JaxRuntimeError:
            return False
        return True

    is_known = pays is not never  # the built-in rule's options are in every supported release
    return Kernel(name, lambda: dict(options) if is_known or is_accepted() else {}, supports=supports, pays=pays)


# Level 3 copies loops for each value of their conditions. That takes up to twice as long, and gains nothing here.
_BASE: Options = {VECTOR_WIDTH: 512, "xla_backend_optimization_level": 2}
_NO_CONVOLUTIONS: Options = _BASE | {LIBRARY: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"}
_MANY_LAYERS = 1000  # nodes
KERNELS = (
    _set("default", {}, always),
    _set("wide_vectors", _BASE, always),
    _set("eigen_convolutions", _NO_CONVOLUTIONS, lambda program: jax.__version_info__ < (0, 12)),
    # XLA's older code generator takes about a third less time for a loop, and its loops are as fast, but for scatters.
    # Only the newer one compiles a loop that repeats in every layer once.
    _set(
        "old_emitters",
        _NO_CONVOLUTIONS | {EMITTERS: False},
        lambda program: program.nodes < _MANY_LAYERS,
        lambda program: jax.__version_info__ < (0, 11),
    ),
    _set("eigen", _BASE | {LIBRARY: ""}, never),
)
