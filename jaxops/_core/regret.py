"""When a better program is worth compiling: once padding has cost a fair part of what the compiler would.

Work is counted in the elements of a program's padded results. So the same calls always lead to the same programs,
however busy the machine is.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from jaxops._core.buckets import Fit

Extents: TypeAlias = Sequence[tuple[int, int]]  # the true size and the capacity of each dimension that is padded

_PRICE_OF_A_NODE = 10**6  # about a twentieth of what compiling it takes
_NODES_AT_LEAST = 50
_UNSKIPPED = 8  # how much more padding costs where no kernel of ours skips it
_PER_CALL = 10**5  # copying into and out of padded arrays
_MASKS = 0.05  # the share of a program's work that open sizes add, even when they are full
HOT_CALLS, HOT_SHARE = 32, 4  # a shape is hot after this many calls that are at least one in so many of all
SMALLER_CALLS, SMALLER_FULLNESS, TIGHT_FULLNESS = 24, 0.7, 0.9


@dataclasses.dataclass(slots=True)
class Tally:
    """What one kind of call has lost, since call number `since`."""

    calls: int = 0
    lost: float = 0
    since: int = 0


@dataclasses.dataclass(slots=True)
class Losses:
    """The cost of padding per call, compared with exact shapes and with the smaller `bucket`, which `fit` gives."""

    exact: float
    smaller: float
    bucket: Hashable
    hot: Tally
    fit: Fit


class Regret:
    """The accounts of one function, or of one stage of a model.

    Args:
        waits: whether a call waits for the compiler. A smaller bucket then comes only once padding has cost about as
            much as that, and may be one of the finest.
    """

    Losses: TypeAlias = Losses

    def __init__(self, nodes: int, *, heavy: bool, skips_padding: bool, waits: bool = False) -> None:
        self._price, self._heavy = _PRICE_OF_A_NODE * (nodes + _NODES_AT_LEAST), heavy
        self._weight = 1 if (heavy and skips_padding) or waits else _UNSKIPPED
        self._ladders = {Fit.SMALLER: SMALLER_FULLNESS} | ({Fit.TIGHT: TIGHT_FULLNESS} if waits else {})
        self._waits = waits
        self._buckets: dict[Hashable, Tally] = defaultdict(Tally)

    @staticmethod
    def fullness(extents: Extents, room_for: Callable[[int], int] = lambda size: size) -> float:
        """The share of the padded arrays that is real, or would be if each size were `room_for(size)`.

        It is an estimate, since dimensions with the same capacity are taken to be the same.
        """
        largest: dict[int, int] = {}
        for size, capacity in extents:
            largest[capacity] = max(size, largest.get(capacity, 1))
        return math.prod(min(room_for(size) / capacity, 1) for capacity, size in largest.items())

    def is_too_wasteful(self, work: int, extents: Extents) -> bool:
        """Whether a single call would lose more than it takes to compile."""
        return work * self._weight > 20 * self._price and self.fullness(extents) < 1 / 32

    def losses(self, program: object, work: int, extents: Extents, call: int) -> Losses:
        work *= self._weight
        exact = work * (1 - self.fullness(extents) + _MASKS) + _PER_CALL
        for fit, most in self._ladders.items():
            room_for = functools.partial(self._bucket, fit)
            if (smaller := self.fullness(extents, room_for)) <= most:
                bucket = (id(program), fit, *{(room, room_for(size)) for size, room in sorted(extents)})
                return Losses(exact, work * (1 - smaller), bucket, Tally(since=call), fit)
        return Losses(exact, 0, None, Tally(since=call), Fit.SMALLER)

    def _bucket(self, fit: Fit, size: int) -> int:
        return max(size, 1) if size <= 1 else fit.capacity(size, heavy=self._heavy)

    def add(self, losses: Losses, call: int) -> Fit | None:
        """Count a call. Returns the kind of program that is now worth compiling for it, if any."""
        hot = losses.hot
        if (hot.calls + 1) * HOT_SHARE < call - hot.since:
            hot.calls, hot.lost, hot.since = 0, 0, call
        hot.calls, hot.lost = hot.calls + 1, hot.lost + losses.exact
        if hot.calls >= HOT_CALLS and hot.lost >= self._price / 4:
            return Fit.EXACT
        if not losses.smaller:
            return None
        tally = self._buckets[losses.bucket]
        tally.calls, tally.lost = tally.calls + 1, tally.lost + losses.smaller
        is_frequent = tally.calls >= SMALLER_CALLS and not self._waits
        is_due = (is_frequent and tally.lost >= self._price) or tally.lost >= 20 * self._price
        # Calls that are all alike are about to earn an exact program.
        return losses.fit if is_due and (hot.calls < tally.calls or tally.calls < SMALLER_CALLS) else None

    def settle(self, losses: Losses, fit: Fit) -> None:
        """That program has been ordered. Whatever comes of it, it is not ordered again."""
        if fit is Fit.EXACT:
            losses.exact = losses.hot.lost = 0
        else:
            self._buckets[losses.bucket].lost = float("-inf")
