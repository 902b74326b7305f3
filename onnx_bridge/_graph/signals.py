"""Telling a failure of ours from an exception that a signal's handler has raised in the middle of our code."""

import itertools
import signal
import traceback


def reraise_if_from_handler(error: BaseException) -> None:
    """Call this before blaming `error` on a model or a feed."""
    installed = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    for outer, inner in itertools.pairwise(frame for frame, _ in traceback.walk_tb(error.__traceback__)):
        # A handler may have removed itself, or be a callable object. Python passes it the interrupted frame.
        given = (each for value in inner.f_locals.values() for each in (value if type(value) is tuple else [value]))
        if inner.f_code in installed or any(each is outer for each in given):
            raise error
