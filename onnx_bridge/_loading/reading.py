"""Filling arrays from a file on several threads. Most of the time goes into new pages, which each core maps alone."""

import contextlib
import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxops.extend import cpu
from onnx_bridge._graph.types import HostArray

_PIECE = 2**23  # bytes
_MOST_THREADS = 4


def read_into(file: io.BufferedReader, places: Sequence[tuple[int, HostArray]]) -> None:
    """Fill each contiguous array with the bytes at its offset. It raises `EOFError` if the file ends too soon."""
    pieces = [
        (offset + start, memoryview(array.reshape(-1).view(np.uint8)[start : start + _PIECE].data))
        for offset, array in places
        for start in range(0, array.nbytes, _PIECE)
    ]
    wanted = sum(len(piece) for _, piece in pieces)
    most = cpu.threads or _MOST_THREADS
    if wanted > _PIECE and hasattr(os, "preadv") and (threads := min(cpu.cores, most)) > 1:
        # A pool refuses work once the main thread has ended.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(threads) as pool:
            if sum(pool.map(lambda each: os.preadv(file.fileno(), [each[1]], each[0]), pieces)) == wanted:
                return
    for offset, piece in pieces:  # unlike the system's call, this goes on after a short read
        file.seek(offset)
        if file.readinto(piece) != len(piece):
            raise EOFError
