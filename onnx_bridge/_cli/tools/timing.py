"""Timing several contestants fairly on a noisy machine."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

Name = TypeVar("Name")
_SETTLE_SECONDS = 0.1  # lets the last contestant's spinning threads fall asleep


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds for one call: the median and the quartiles over the rounds."""

    median: float
    low: float
    high: float


def interleaved(
    calls: Mapping[Name, Callable[[], object]], *, rounds: int, burst: float, settle: bool = True
) -> dict[Name, Timing]:
    """Time each call in turn for `burst` seconds, `rounds` times over. A call must wait for its device."""
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_SETTLE_SECONDS * settle)
            call()
            count, elapsed, started = 0, 0.0, time.perf_counter()
            while elapsed <= burst:
                call()
                count, elapsed = count + 1, time.perf_counter() - started
            samples[name].append(elapsed / count)
    return {name: Timing(*np.percentile(each, [50, 25, 75]).tolist()) for name, each in samples.items()}
