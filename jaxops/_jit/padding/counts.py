"""Finding means along padded axes. Their divisors are operands, in which the lowering pass could not see a count."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxops._core.padded import Tensor
from jaxops._core.padding import Plain, holds, is_padded
from jaxops._core.size import Dim, Size, hint
from jaxops._core.true_sizes import Count
from jaxops._jit.padding.template import Instruction

_KEEPING = ("broadcast_in_dim", "convert_element_type", "reshape")


class Counts:
    """It follows the instructions in order. `scalars` are the constants that change, as they are in the call at hand.

    Attributes:
        assumed: the constants that were taken for counts. Only a call in which they are equal to those may be served.
    """

    def __init__(self, scalars: Mapping[int, Plain]) -> None:
        self.assumed: list[tuple[int, Size]] = []
        self._scalars = scalars
        self._summed: dict[int, Any] = {}  # for a sum, how many elements it is of
        self._sizes: dict[int, Dim] = {}  # the arrays that hold a symbolic size

    def marked(self, instruction: Instruction, operands: list[Any], numbers: Sequence[Dim]) -> list[Any]:
        """The operands, with a `Count` for a divisor that is one."""
        name, inputs = instruction.equation.primitive.name, instruction.inputs
        if name == "reduce_sum" and is_padded(operands[0], axes := instruction.fixed["axes"]):
            self._summed[instruction.outputs[0]] = math.prod(operands[0].shape[axis] for axis in axes)
        elif name == "dim_as_value":
            self._sizes[instruction.outputs[0]] = numbers[0]
        elif name in _KEEPING:
            is_exact = name != "convert_element_type" or instruction.fixed["new_dtype"] == "float32"
            for known in (self._summed, self._sizes):
                known.update({instruction.outputs[0]: known[inputs[0]]} if is_exact and inputs[0] in known else {})
        elif name == "div" and inputs[0] in self._summed and self._is_count(inputs[1], operands[1], inputs[0]):
            return [operands[0], Count()(operands[1])]
        return operands

    def _is_count(self, at: int, divisor: Tensor, total: int) -> bool:
        count = self._summed[total]
        if divisor.ndim or divisor.dtype != "float32":
            return False
        if at in self._sizes:
            return hint(self._sizes[at]) == hint(count) and holds(self._sizes[at] == count)
        if is_count := isinstance(count, Size) and at in self._scalars and self._scalars[at].item() == hint(count):
            self.assumed.append((at, count))
        return is_count
