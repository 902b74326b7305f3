"""The capacities that sizes are rounded up to."""

import enum

SMALLEST = 8
_LONG = 4096  # beyond this, spare room costs too much memory


def bucket(size: int, *, per_octave: int = 1) -> int:
    """The smallest capacity that holds `size`, on a ladder with `per_octave` rungs for each doubling.

    >>> [bucket(size) for size in (0, 9, 100)], [bucket(size, per_octave=4) for size in (17, 100)]
    ([8, 16, 128], [24, 112])
    """
    if size <= SMALLEST:
        return SMALLEST
    step = max((1 << (size - 1).bit_length() - 1) // per_octave, SMALLEST)
    return -(-size // step) * step


class Fit(enum.Enum):
    """Why a program is compiled, which decides its capacities."""

    TIGHT = "it should be as fast as an exact one and serve smaller calls too, as when nothing has varied yet"
    WIDE = "sizes vary, and a call is waiting, so it should serve as many later calls as it can"
    SMALLER = "many calls have wasted time in a wider one"
    EXACT = "one shape keeps coming"

    def capacity(self, size: int, *, heavy: bool, is_batch: bool = False) -> int:
        """The room for `size`. `heavy` says that the program has matrix products or convolutions.

        >>> [fit.capacity(100, heavy=True) for fit in Fit]
        [104, 192, 128, 100]
        """
        if self is Fit.EXACT:
            return size
        if self is Fit.WIDE and size > _LONG:
            return bucket(size, per_octave=4)
        size += size // 2 * (self is Fit.WIDE)
        if heavy and is_batch and size < 8:  # a row of a batch is much work, unlike one token
            return size if self is Fit.TIGHT else 1 << (size - 1).bit_length()
        return bucket(size, per_octave=8 if self is Fit.TIGHT else 2 if heavy else 1)
