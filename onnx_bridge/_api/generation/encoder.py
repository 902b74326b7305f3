"""Running the encoder of a model such as T5 or Whisper."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_bridge._api.generation.sessions import FileSession
from onnx_bridge._api.stores import CompiledFolder
from onnx_bridge._graph.types import HostArray, Plain


class Encoder:
    def __init__(self, path: Path, compiled: CompiledFolder | None, options: Mapping[str, Any]) -> None:
        self.session = FileSession(path, path, compiled, options)
        self._types = self.session._inputs
        self.main = next(name for name in self._types if name != "attention_mask")

    @property
    def takes_tokens(self) -> bool:
        return np.issubdtype(self._types[self.main].dtype, np.integer)

    @property
    def rank(self) -> int:
        return len(self._types[self.main].shape or ())

    def can_batch(self, sources: Sequence[HostArray]) -> bool:
        return len({each.shape for each in sources}) == 1 or (self.takes_tokens and "attention_mask" in self._types)

    def encode(self, sources: Sequence[HostArray]) -> dict[str, Plain]:
        """Everything that a decoder may ask for, by name."""
        lengths = np.array(list(map(len, sources)))
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        padded = [np.pad(each, [(0, lengths.max() - len(each))] + [(0, 0)] * (each.ndim - 1)) for each in sources]
        given = {self.main: np.stack(padded), "attention_mask": mask}
        feed = {name: given[name].astype(declared.dtype) for name, declared in self._types.items() if name in given}
        results = self.session.run_on_device(None, feed)
        context = {each.name: result for each, result in zip(self.session.get_outputs(), results, strict=True)}
        return {
            "encoder_hidden_states": results[0],
            "encoder_attention_mask": feed.get("attention_mask", mask),
        } | context
