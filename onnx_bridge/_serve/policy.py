"""Which numbers a stage leaves open, with what room, and which compiled stages may serve a call."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping

from jaxops.extend import Fit
from onnx_bridge._compile.arguments import Arguments, Outline, holds_sizes
from onnx_bridge._compile.capacities import ROOMY
from onnx_bridge._compile.environment import Environment
from onnx_bridge._compile.lowering import every_node, is_heavy
from onnx_bridge._compile.metadata import Capacities, StageMetadata
from onnx_bridge._compile.planner import StagePlan
from onnx_bridge._graph.traits import Trait

_LITTLE = 2**22  # elements in the inputs
_MANY_NODES, _FEW = 2000, 2**12  # a stage that takes many seconds to compile, with so few elements in its inputs
_MOST_REACH = 16  # how many times the waiting call's size a stage may have, so as to serve earlier calls too


class History:
    """What a stage has learnt about the numbers of calls with one form.

    Attributes:
        names, axes: for each number, its name and its axis; the axis is None for a host integer.
        expected: the numbers that are likely to vary, though they may not have yet.
        growing: the lengths of inputs that the stage appends to, such as a key/value cache.
        pinned: the numbers that must be exact, with the reasons.
    """

    def __init__(self, plan: StagePlan, environment: Environment, arguments: Arguments) -> None:
        self._environment, self._heavy = environment, is_heavy(plan)
        self._is_dear = len(plan.nodes) >= _MANY_NODES
        self._first, self._largest = arguments.numbers, list(arguments.numbers)
        self.names: list[str] = []
        self.axes: list[int | None] = []
        self.expected: set[int] = set()
        self.growing: set[int] = set()
        self.pinned: dict[int, str] = {}
        tensors = list(zip(arguments.owners(plan), arguments.tensors, strict=True))
        fed = [(owner, tensor) for owner, tensor in tensors if owner in environment.model.graph.inputs]
        # A later call seldom fits in two tight dimensions at once, and open sizes take longer to compile.
        is_hopeless = any(sum(x.shape[axis] > 1 for axis in self._open_axes(owner, x)) > 1 for owner, x in fed)
        self._donated: list[int] = []  # the dimensions of buffers, such as a key/value cache
        self._passed_on: set[int] = set()  # those that an earlier stage pads: any other room would mean a copy
        appended = {
            (node.inputs[0], node.attributes.get("axis")) for node in every_node(plan) if node.has(Trait.APPENDS)
        }
        for owner, tensor in tensors:
            if owner in arguments.donated:
                self._donated += range(len(self.names), len(self.names) + len(tensor.shape))
            # Padding an array that a caller keeps on the device would copy it, so that too waits until it varies.
            waits = (is_hopeless or tensor.on_device) and owner in environment.model.graph.inputs
            open_axes = () if waits else self._open_axes(owner, tensor)
            for axis in range(ndim := len(tensor.shape)):
                if axis and axis in self._open_axes(owner, tensor) and appended & {(owner, axis), (owner, axis - ndim)}:
                    self.growing.add(len(self.names))
                if axis in open_axes and tensor.on_device:
                    self._passed_on.add(len(self.names))
                self._add(environment.dimension_name(owner, axis), axis, axis in open_axes)
        for at, (name, value) in enumerate(zip(plan.host_inputs, arguments.host, strict=True)):
            is_count = at in arguments.computed and value.size == 1 and name not in environment.model.graph.inputs
            measured = environment.open_elements.get(name, ())
            for element in range(value.size * holds_sizes(value)):
                self._add(f"the value of '{name}'", None, is_count or element in measured)
        # A cache that holds one token is about to hold two, so a stage for that size alone would serve one call.
        self.varying = {at for at in self.growing if self._first[at] == 1 and self._may_pad(at)}

    def _open_axes(self, name: str, tensor: Outline) -> list[int]:
        return [axis for axis in self._environment.open_places.get(name, ()) if axis < len(tensor.shape)]

    def _add(self, name: str, axis: int | None, is_expected: bool) -> None:
        if is_expected and not self._environment.placement.is_mesh:
            self.expected.add(len(self.names))
        self.names.append(name)
        self.axes.append(axis)

    def note(self, numbers: tuple[int, ...]) -> None:
        self.varying.update(at for at, number in enumerate(numbers) if number != self._first[at])
        self._largest = list(map(max, self._largest, numbers))

    def recall(self, metadata: StageMetadata) -> None:
        """Take over what an earlier process had learnt."""
        self.pinned |= metadata.pinned
        self.varying.update(metadata.varying)
        self.note(metadata.numbers)

    def pin(self, positions: Iterable[int], reason: str) -> None:
        self.pinned = self.pinned | dict.fromkeys(positions, reason)

    def is_prescribed(self, metadata: StageMetadata) -> bool:
        """Whether the caller has chosen all that is open, so that no other stage may take its place."""
        environment = self._environment
        chosen = all(self.names[at] in environment.buckets for at in metadata.capacities)
        return chosen or environment.placement.is_mesh or not environment.padding

    def allows(self, metadata: StageMetadata, arguments: Arguments) -> bool:
        """Whether the session's settings let this stage serve the call, if it can."""
        environment, numbers = self._environment, arguments.numbers
        for at, room in metadata.capacities.items():
            if room is None:
                if not environment.padding:
                    return False
            elif not numbers[at] and not _padded_sizes(arguments)[at]:  # a model often treats an empty input apart
                return False
            elif self.names[at] in environment.buckets or not environment.padding:
                given = self._given(at, numbers[at])
                if (given or not self._may_pad(at)) and room != self._for_mesh(at, numbers[at], given):
                    return False
        return True

    def _given(self, at: int, size: int) -> int | None:
        return min(
            (each for each in self._environment.buckets.get(self.names[at], ()) if each >= size > 0), default=None
        )

    def _may_pad(self, at: int) -> bool:
        return self._environment.padding and bool(self._environment.buckets.get(self.names[at], True))

    def _can_be_open(self, at: int, size: int) -> bool:
        """Sizes 0 and 1 broadcast and squeeze unlike the others, so they are compiled exactly."""
        return size > 1 or (size == 1 and at in self.growing)

    def _for_mesh(self, at: int, size: int, room: int | None) -> int | None:
        multiple = self._environment.placement.batch_multiple
        if self.axes[at] == 0 and size > 1 and (room or size) % multiple:
            return math.ceil((room or size) / multiple) * multiple
        return room

    def room(self, at: int, size: int, fit: Fit) -> int:
        return fit.capacity(size, heavy=self._heavy, is_batch=self.axes[at] == 0)

    def capacities(self, arguments: Arguments, fit: Fit, announced: Collection[str] = ()) -> Capacities:
        """What a new stage for this call should leave open. The `announced` dimensions are known to vary."""
        numbers, padded = arguments.numbers, _padded_sizes(arguments)
        varying = self.varying.union(at for at, name in enumerate(self.names) if name in announced)
        wanted = varying if fit is Fit.SMALLER else varying | self.expected
        wide = self._wide(arguments, varying) if fit is Fit.WIDE and not announced else {}
        if fit is Fit.TIGHT and self._is_dear:  # a second compilation would cost more than any padding
            roomy = {at: ROOMY for at in wanted if self.axes[at] and 1 < numbers[at] <= ROOMY}
            wide = roomy if _elements(arguments, roomy) <= _FEW else {}
        chosen: dict[int, int | None] = {}
        for at, number in enumerate(numbers if fit is not Fit.EXACT else ()):
            if at in self.pinned or not self._environment.buckets.get(self.names[at], True):
                continue
            if self.axes[at] is None:
                chosen |= {at: None} if at in wanted and self._may_pad(at) else {}
                continue
            room = self._given(at, number)
            if room is None and self._can_be_open(at, number):
                is_full = fit is Fit.TIGHT and at in self._passed_on and self._may_pad(at)
                if is_full or (padded[at] != number and fit is not Fit.SMALLER):
                    room = padded[at]
                elif (at in wanted or padded[at] != number) and self._may_pad(at):
                    room = wide.get(at) or self.room(at, number, fit if fit is Fit.SMALLER else Fit.TIGHT)
            chosen |= {at: room} if (room := self._for_mesh(at, number, room)) else {}
        return chosen

    def _wide(self, arguments: Arguments, varying: Collection[int]) -> dict[int, int]:
        numbers = arguments.numbers
        moving = [at for at in varying if self.axes[at] is not None and self._can_be_open(at, numbers[at])]
        moving = [at for at in moving if at not in self.pinned]
        sizes = {at: self._largest[at] for at in moving}
        if math.prod(most / size for most, size in {(sizes[at], numbers[at]) for at in moving}) > _MOST_REACH:
            sizes = {at: numbers[at] for at in moving}
        # A cache and its mask, one longer, would otherwise cross each bucket's edge in two calls, and compile twice.
        seen = set(sizes.values())
        wide = {at: self.room(at, size + (size + 1 in seen), Fit.WIDE) for at, size in sizes.items()}
        # One token beside donated buffers: what varies is a mask, which will grow as long as they are.
        is_decoding = any(axis and numbers[at] == 1 and at not in self._donated for at, axis in enumerate(self.axes))
        if self._donated and is_decoding and len(moving) == 1 and self.axes[moving[0]]:
            longest = {at: max(room, *(numbers[each] for each in self._donated)) for at, room in wide.items()}
            if _elements(arguments, longest) - _elements(arguments, {}) <= _LITTLE:
                return longest
        roomy = {at: room if self._heavy and self.axes[at] == 0 else max(room, ROOMY) for at, room in wide.items()}
        multiplies = any(sum(roomy.get(at) != wide.get(at) for at in each) > 1 for each in _places(arguments))
        return wide if multiplies or _elements(arguments, roomy) > _LITTLE else roomy


def _places(arguments: Arguments) -> list[list[int]]:
    """For each tensor, the positions of its dimensions among the numbers."""
    position = itertools.count()
    return [[next(position) for _ in tensor.shape] for tensor in arguments.tensors]


def _elements(arguments: Arguments, capacities: Mapping[int, int]) -> int:
    return sum(math.prod(capacities.get(at, arguments.numbers[at]) for at in each) for each in _places(arguments))


def _padded_sizes(arguments: Arguments) -> list[int]:
    return [size for tensor in arguments.tensors for size in tensor.padded_shape]
