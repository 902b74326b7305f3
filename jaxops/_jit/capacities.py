"""Finding the capacities for a call, by tracing the function at other sizes too."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxops._core.buckets import Fit, bucket
from jaxops._jit.padding.interpreter import CannotPad
from jaxops._jit.tracing import Invocation, Sizes, Tracer, first_line
from jaxops._jit.variation import Outline, Variation

_MOST_REACH = 16  # how many times the waiting call's size a program may have, so as to serve earlier calls too
_MOST_FAILURES = 3  # calls in a row that were compiled exactly, after which only one bucket is tried


class Capacities:
    """It remembers which sizes have come."""

    def __init__(self, tracer: Tracer, first: Sizes) -> None:
        self._tracer, self._first, self._largest = tracer, first, first
        self._varied: set[int] = set()
        self._failures = 0

    @property
    def fit(self) -> Fit:
        """That for a call which no program serves."""
        return Fit.WIDE if self._varied else Fit.TIGHT

    def note(self, sizes: Sizes) -> None:
        self._varied.update(at for at, size in enumerate(sizes) if size != self._first[at])
        self._largest = tuple(map(max, self._largest, sizes))

    def find(self, call: Invocation, sizes: Sizes, outline: Outline, fit: Fit) -> np.ndarray:
        """A capacity for each of the outline's numbers. Afterwards its variation knows which of them are open."""
        variation, twins = outline.variation, _Twins(self._tracer, call, sizes, outline)
        places, is_hopeless = _places(call, variation), self._failures >= _MOST_FAILURES
        has_strides = variation.template.has_strides
        farther = [each for each in _farther(sizes, has_strides) if each != sizes]
        # A size such as ceil(n / 2) is the same in two traces that lie close together, and would be taken for fixed.
        reach = 32 if has_strides else 2
        if has_strides and not self._varied and min(sizes, default=0) >= reach and twins.first(farther[:2]):
            twin = outline  # a third trace for a little room would not pay
        else:
            larger = self._larger(call, sizes, variation, fit)
            twin = twins.first(itertools.islice(larger, 1 if is_hopeless else None)) or outline
        spreads = zip(sizes, (variation.largest - variation.smallest)[places], strict=True)
        if not is_hopeless and any(size > 1 and spread < min(reach, size // 4 + 1) for size, spread in spreads):
            twins.first(farther)
        if max(sizes, default=0) > 1 and not variation.is_open[places].any():
            self._failures += 1
            raise CannotPad(twins.reason)
        self._failures = 0
        variation.is_irregular |= twin.numbers < outline.numbers
        capacities = np.maximum(outline.numbers, twin.numbers)
        for at in np.flatnonzero((variation.is_irregular | (capacities == 0)) & variation.is_open):
            capacities[variation.groups == variation.groups[at]] = bucket(int(variation.largest[at]))
        return capacities

    def _larger(self, call: Invocation, sizes: Sizes, variation: Variation, fit: Fit) -> Iterator[Sizes]:
        """The sizes to try as capacities, best first. A function may need them to keep their ratios or distances."""
        groups, heavy = variation.groups[_places(call, variation)].tolist(), variation.template.is_heavy
        ranks = [call.leaves[at].ndim for at, _ in call.places]
        batches = {
            each for each, (_, axis), rank in zip(groups, call.places, ranks, strict=True) if not axis and rank > 2
        }
        seen = [
            max(most for most, other in zip(self._largest, groups, strict=True) if other == each) for each in groups
        ]
        is_near = np.prod([most / max(size, 1) for most, size in {*zip(seen, sizes, strict=True)}]) <= _MOST_REACH
        needed = seen if fit is Fit.WIDE and is_near else sizes
        varied = {groups[at] for at in self._varied}

        def rounded(fit: Fit, least: Sequence[int], *, others: Fit = Fit.TIGHT) -> Sizes:
            return tuple(
                (fit if group in varied else others).capacity(room, heavy=heavy, is_batch=group in batches)
                if size > 1
                else size
                for size, room, group in zip(sizes, least, groups, strict=True)
            )

        yield (wanted := rounded(fit, needed))
        yield rounded(Fit.SMALLER if fit is Fit.WIDE else Fit.TIGHT, needed)  # a table of positions may end before
        yield rounded(fit, needed, others=Fit.EXACT)  # an axis may be declared, and yet be fixed
        yield rounded(Fit.TIGHT, sizes)
        step = -(-max(np.subtract(wanted, sizes), default=0) // 8) * 8
        yield tuple(size + int(step) * (size > 1) for size in sizes)
        if fit is Fit.WIDE:
            yield tuple(size * 2 if size > 1 else size for size in sizes)


def _places(call: Invocation, variation: Variation) -> list[int]:
    """Those of the varying axes among the numbers."""
    template = variation.template
    return [template.shapes[template.block.inputs[at]][axis] for at, axis in call.places]


def _farther(sizes: Sizes, has_strides: bool) -> Iterator[Sizes]:
    """Sizes that are well away from these, and that a function is likely to treat alike."""
    step = min((size for size in sizes if size > 1), default=0) // 16 * 8
    changes = [lambda size: size - step - 1] * has_strides  # it shows which pads follow the parity
    for change in (*changes, lambda size: size - step, lambda size: size * 2, lambda size: size - 1):
        yield tuple(change(size) if size > 1 else size for size in sizes)


class _Twins:
    """Traces at other sizes. `reason` says why the first that was of no use was not."""

    def __init__(self, tracer: Tracer, call: Invocation, sizes: Sizes, outline: Outline) -> None:
        self._tracer, self._call, self._outline = tracer, call, outline
        self._tried: dict[Sizes, Outline | None] = {sizes: outline}
        self._reasons: list[str] = []

    @property
    def reason(self) -> str:
        return next(iter(self._reasons), "no other size was tried")

    def first(self, candidates: Iterable[Sizes]) -> Outline | None:
        """The first that has the call's own structure."""
        for sizes in candidates:
            if sizes not in self._tried:
                self._tried[sizes] = self._traced(sizes)
            if (found := self._tried[sizes]) is not None:
                return found
        return None

    def _traced(self, sizes: Sizes) -> Outline | None:
        shown = ", ".join(map(str, sizes))
        try:
            twin = self._tracer.outline(self._call, sizes, self._outline.variation)
        except Exception as error:  # the user never asked for these sizes
            self._reasons.append(f"at the size {shown} the function raises {first_line(error)}")
            return None
        if twin.variation is self._outline.variation:
            return twin
        place = self._outline.variation.template.first_difference(twin.variation.template)
        self._reasons.append(
            f"the program changes with the size. At {shown} it differs" + f" first in {place}" * bool(place)
        )
        return None
