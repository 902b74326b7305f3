"""How much room a dimension gets when a stage is compiled."""

import enum

from jaxops.extend import bucket

ROOMY = 128  # a dimension that varies gets at least this much, where that takes little memory
_ROOMY_SELECTION = 256
_LONG = 4096  # beyond this, spare room costs too much memory


class Fit(enum.Enum):
    """Why a stage is compiled, which decides its capacities."""

    TIGHT = "nothing has varied yet, so the stage should be as fast as an exact one and serve smaller calls too"
    WIDE = "sizes vary, and a request is waiting, so the stage should serve as many later calls as it can"
    SMALLER = "many calls have wasted time in a wider stage"
    EXACT = "one shape keeps coming"


def capacity(size: int, fit: Fit, *, heavy: bool, is_batch: bool = False) -> int:
    """The room for `size`. `heavy` says that the stage has matrix products or convolutions.

    >>> [capacity(100, fit, heavy=True) for fit in Fit]
    [104, 192, 128, 100]
    """
    if fit is Fit.EXACT:
        return size
    if fit is Fit.WIDE and size > _LONG:
        return bucket(size, per_octave=4)
    size += size // 2 * (fit is Fit.WIDE)
    if heavy and is_batch and size < 8:  # a row of a batch is much work, unlike one token
        return size if fit is Fit.TIGHT else 1 << (size - 1).bit_length()
    return bucket(size, per_octave=8 if fit is Fit.TIGHT else 2 if heavy else 1)


def derived_capacity(size: int, bound: int | None, fit: Fit, *, heavy: bool) -> int:
    """The room for a size that is computed inside a stage. One with a `bound` counts what some test has selected."""
    if fit is Fit.SMALLER or (fit is Fit.TIGHT and bound is None):
        room = capacity(size, fit, heavy=heavy)
    else:  # a count will be another in the next call, whatever the inputs' shapes do
        room = max(capacity(size, Fit.WIDE, heavy=heavy), ROOMY if bound is None else _ROOMY_SELECTION)
    return room if bound is None else max(min(room, bound), size)
