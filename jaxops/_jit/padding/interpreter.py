"""Running a template on padded arrays, with a rule in place of each equation that meets padding."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util

from jaxops._core.padded import Padded, Tensor
from jaxops._core.padding import raw, refit
from jaxops._core.size import Dim, NeedsExact, Size, resolved
from jaxops._core.size_trace import active_trace, skips_padding
from jaxops._core.true_sizes import with_unread_padding
from jaxops._jit.padding.counts import Counts
from jaxops._jit.padding.rules import RULES
from jaxops._jit.padding.rules.random import DEFAULT_KEY
from jaxops._jit.padding.site import Site, capacity, is_open
from jaxops._jit.padding.template import Block, Instruction, Template
from jaxops._lower.reading import bind
from jaxops._primitives.constant import Constant

_WORTH_SKIPPING = 2**12  # elements
_PRODUCTS = ("conv_general_dilated", "dot_general", "jaxops_convolution", "jaxops_product")
_PRODUCTS_PER_ELEMENT = 5  # multiplications that take as long as an element of a fused loop


class CannotPad(Exception):
    """The message names the primitive and the user's line."""


def require_batchable(template: Template) -> None:
    """Refuse a program of which `vmap` would not give each element the answer that it would get alone."""
    inner = {id(each) for outer in template.instructions for body in outer.bodies for each in body.instructions}
    for each in template.instructions:
        name, types = each.equation.primitive.name, [template.types[at] for at in each.inputs]
        has_other_keys = any(
            str(getattr(x, "dtype", "")).startswith("key<") and str(x.dtype) != DEFAULT_KEY for x in types
        )
        # Under `vmap` a body also runs for the elements that have no need of it, and a loop in it may then never end.
        if name not in (*RULES, "platform_index") or has_other_keys or (name == "while" and id(each) in inner):
            raise CannotPad(f"{each} may act otherwise in a batch")


class Interpreter:
    """It works inside an active `SizeTrace`.

    Args:
        sizes: an int or a root for each of the template's numbers. The ceiling of a dimension's root is its capacity.
        constants: arrays at their capacities, in place of some that the template holds.
        counts: what finds the divisors of means.

    Attributes:
        work: how many elements its padded results have, with more for those of products.
    """

    def __init__(
        self,
        template: Template,
        sizes: Sequence[Dim],
        constants: Mapping[int, Array],
        *,
        counts: Counts | None = None,
        is_batched: bool = False,
    ) -> None:
        self.work, self._counts = 0, counts
        self._template, self._sizes, self._is_batched = template, sizes, is_batched
        self._open, self._trips = {at for at, size in enumerate(sizes) if isinstance(size, Size)}, 1
        self._arrays: dict[int, Any] = dict(constants)
        self._arrays.update({at: self._held(at) for at in template.constants if at not in constants})

    def __call__(self, *inputs: Array) -> list[Tensor]:
        """The results, for inputs at their capacities."""
        block = self._template.block
        self._run(block, inputs)
        return [self._result(at) for at in block.outputs]

    def _held(self, at: int) -> Any:
        value, aval = self._template.constants[at], self._template.types[at]
        if isinstance(value, Constant):
            return value()
        return value if isinstance(value, (jax.Array, jax.Ref)) else np.asarray(value, aval.dtype)

    def _shape(self, at: int) -> tuple[Dim, ...]:
        return tuple(resolved(self._sizes[each]) for each in self._template.shapes[at])

    def _tensor(self, at: int) -> Any:
        """It is fitted when it is read, since a rule may have shown since that two sizes are one."""
        if not (shape := self._shape(at)):
            return self._arrays[at]
        data = self._arrays[at] = refit(self._arrays[at], list(map(capacity, shape)))
        return Padded(data, shape) if any(map(is_open, shape)) else data

    def _result(self, at: int) -> Tensor:
        x, aval = self._tensor(at), self._template.types[at]
        if isinstance(x, Padded) or getattr(aval, "weak_type", False) == getattr(jax.typeof(x), "weak_type", False):
            return x
        return lax.convert_element_type_p.bind(x, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)

    def _run(self, block: Block, inputs: Sequence[Array]) -> None:
        self._arrays.update(zip(block.inputs, inputs, strict=True))
        names = source_info_util.current_name_stack()
        for instruction in block.instructions:
            equation, scopes = instruction.equation, names
            for each in (*instruction.calls, equation):
                scopes += each.source_info.name_stack
            with source_info_util.user_context(equation.source_info.traceback, name_stack=scopes), equation.ctx.manager:
                self._arrays.update(zip(instruction.outputs, self._results(instruction), strict=True))

    def _body(self, block: Block, trips: int, *inputs: Array) -> list[Array]:
        outer = self._arrays, self._trips
        self._arrays, self._trips = dict(self._arrays), self._trips * trips
        with active_trace().inner_scope(), source_info_util.reset_name_stack():
            self._run(block, inputs)
            results = [raw(self._tensor(at)) for at in block.outputs]
        self._arrays, self._trips = outer
        return results

    def _results(self, instruction: Instruction) -> Sequence[Any]:
        equation, primitive = instruction.equation, instruction.equation.primitive
        operands, shapes = list(map(self._tensor, instruction.inputs)), list(map(self._shape, instruction.outputs))
        numbers = [resolved(self._sizes[at]) for at in instruction.numbers]
        operands = operands if self._counts is None else self._counts.marked(instruction, operands, numbers)
        places = [at for each in (*instruction.inputs, *instruction.outputs) for at in self._template.shapes[each]]
        if not instruction.bodies and self._open.isdisjoint((*places, *instruction.numbers)):
            results = bind(primitive, *operands, **equation.params)
            return results if primitive.multiple_results else [results]
        if primitive.name not in RULES:
            raise CannotPad(f"{instruction} has no padding rule")
        trips = capacity(numbers[0]) if primitive.name == "scan" else 1
        bodies = [functools.partial(self._body, each, trips) for each in instruction.bodies]
        dtypes: list[Any] = [getattr(self._template.types[at], "dtype", None) for at in instruction.outputs]
        site = Site(primitive, instruction.fixed, shapes, dtypes, numbers, bodies, self._is_batched)
        if "call" in instruction.fixed:
            operands = instruction.fixed["call"].operands(operands)
        try:
            results = RULES[primitive.name](site, *operands)
        except Exception as error:  # the exact program will still do, and `explain` shows this
            cause = "cannot take padding there" if isinstance(error, NeedsExact) else f"cannot be padded: {error}"
            raise CannotPad(f"{instruction} {cause}") from error
        results = results if isinstance(results, (list, tuple)) else [results]
        if primitive.name in _PRODUCTS and all(isinstance(raw(x).size, int) for x in operands[:2]):
            sizes = [raw(x).size for x in (*operands[:2], results[0])]
            self.work += math.isqrt(math.prod(sizes)) // _PRODUCTS_PER_ELEMENT * self._trips
        return [self._marked(*each) for each in zip(results, shapes, strict=True)]

    def _marked(self, data: Array, shape: Sequence[Dim]) -> Array:
        """Tell the kernels that may compute it which part of it is read."""
        if not any(map(is_open, shape)):
            return data
        data, size = refit(data, capacities := list(map(capacity, shape))), math.prod(capacities)
        self.work += size * self._trips
        is_worth_it = (
            skips_padding() and size >= _WORTH_SKIPPING and len(shape) > 1 and isinstance(data.dtype, np.dtype)
        )
        return raw(with_unread_padding(data, shape)) if is_worth_it else data
