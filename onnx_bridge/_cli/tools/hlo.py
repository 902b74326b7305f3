"""Counting what a GPU's program asks of the host, from its optimised HLO."""

import dataclasses
import re
from collections.abc import Iterator

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = .*?[\])}] ([\w-]+)\((.*)$", re.MULTILINE)
_CALLEES = re.compile(r"(?:body|condition|to_apply|calls|_computations?)=(\{[^}]*\}|[%\w.-]+)")
_CONTROL = frozenset({"while", "conditional", "call", "async-start"})
_FREE = frozenset({"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "async-done", "opt-barrier"})


@dataclasses.dataclass(frozen=True)
class Counts:
    """The body of a loop, and each branch, counts once."""

    launches: int = 0  # kernels and library calls
    moves: int = 0  # those among them that only copy or transpose
    branches: int = 0  # conditions that the host must read, each once in a call...
    loops: int = 0  # ...or once in each turn


def count(text: str) -> Counts:
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def instructions(computation: str) -> Iterator[tuple[str, str, str]]:
        for name, kind, rest in _INSTRUCTION.findall(bodies[computation]):
            yield name, kind, rest
            for callee in re.findall(r"[\w.-]+", " ".join(_CALLEES.findall(rest))) if kind in _CONTROL else ():
                yield from instructions(callee)

    every = [each for is_entry, name, _ in found if is_entry for each in instructions(name)]
    return Counts(
        sum(kind not in _FREE | _CONTROL for _, kind, _ in every),
        sum(kind == "copy" or name.startswith(("wrapped_transpose", "wrapped_copy")) for name, kind, _ in every),
        sum(kind == "conditional" for _, kind, _ in every),
        sum(kind == "while" and "known_trip_count" not in rest for _, kind, rest in every),
    )
