"""The keywords of a session that the command's flags set."""

from typing import TypedDict

import jax

from onnx_bridge._api.keywords import ScheduleSources


class Options(TypedDict, total=False):
    precision: str
    schedule: ScheduleSources
    buckets: bool


class OptionsWithDevice(Options, total=False):
    device: jax.Device | str | None
