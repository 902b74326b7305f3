"""A padding rule for each primitive, by its name.

Calls, custom derivatives and checkpoints need none, since they are inlined. Where a primitive without a rule meets
padding, the program is compiled exactly.
"""

from jaxops._jit.padding.rules import control, indexing, linear, moves, pointwise, random, reductions, windows
from jaxops._jit.padding.site import Rule

RULES: dict[str, Rule] = {
    name: rule
    for module in (control, indexing, linear, moves, pointwise, random, reductions, windows)
    for name, rule in module.RULES.items()
}
