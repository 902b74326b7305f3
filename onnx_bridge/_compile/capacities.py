"""How much room a dimension gets when a stage is compiled."""

from jaxops.extend import Fit

ROOMY = 128  # a dimension that varies gets at least this much, where that takes little memory
_ROOMY_SELECTION = 256


def derived_capacity(size: int, bound: int | None, fit: Fit, *, heavy: bool) -> int:
    """The room for a size that is computed inside a stage. One with a `bound` counts what some test has selected."""
    if fit is Fit.SMALLER or (fit is Fit.TIGHT and bound is None):
        room = fit.capacity(size, heavy=heavy)
    else:  # a count will be another in the next call, whatever the inputs' shapes do
        room = max(Fit.WIDE.capacity(size, heavy=heavy), ROOMY if bound is None else _ROOMY_SELECTION)
    return room if bound is None else max(min(room, bound), size)
