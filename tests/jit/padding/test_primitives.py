"""Every primitive of the installed JAX, and of ours, has a padding rule or is known to need exact sizes."""

import jax
from jax.extend.core import Primitive, primitives

from jaxops._core.operation import Operation
from jaxops._jit.padding.inlining import BY_DEFINITION
from jaxops._jit.padding.rules import RULES

INLINED = """call closed_call custom_jvp_call custom_linear_solve custom_vjp_call eval_jaxpr jaxops_constant jit
    remat2"""
EXACT = {
    "collectives": """all_gather all_to_all axis_index pmax pmin ppermute psum psum_invariant ragged_all_to_all""",
    "generators whose numbers depend on how many are drawn": "rng_bit_generator rng_uniform",
    "mutable arrays": "get swap",
    "what takes no array, or is gone once derivatives are taken": "after_all create_token custom_lin dce_sink empty2",
    "a selection by a function of one's own, which no function of JAX binds": "select_and_scatter",
}


def test_no_primitive_is_forgotten():
    public = [getattr(module, name) for module in (primitives, jax.lax, jax.lax.linalg) for name in vars(module)]
    ours = [each.primitive for each in Operation.__subclasses__() if each not in BY_DEFINITION]
    names = {each.name for each in (*public, *ours) if isinstance(each, Primitive)}
    exact = {name for each in EXACT.values() for name in each.split()}
    assert len(names) > 150
    assert names - {*RULES, *INLINED.split(), *exact} == set()
    assert exact.isdisjoint(RULES)
