"""What a configuration makes a decoder say, and keeps it from saying."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnx_bridge._api.generation.export import Export
from onnx_bridge._api.generation.sampling import Sampler
from onnx_bridge._graph.types import HostArray


@dataclasses.dataclass(frozen=True)
class Rules:
    """The limits on each step's token.

    Attributes:
        start: the tokens that the decoder of a model with an encoder starts from.
        forced: by step, counted from 1, the tokens of which the likeliest is taken.
        banned, banned_first: tokens that never come, and that do not come first after the forced ones.
        restrict: given a row's logits and its tokens after the forced ones, it sets those that may not come to -inf.
    """

    start: Sequence[int] = ()
    forced: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)
    banned: Sequence[int] = ()
    banned_first: Sequence[int] = ()
    restrict: Callable[[HostArray, HostArray], None] | None = None

    @classmethod
    def configured(cls, export: Export) -> "Rules":
        forced = {step: [token] for step, token in export.settings.get("forced_decoder_ids") or () if token is not None}
        if first := export.tokens("forced_bos_token_id")[:1]:
            forced[1] = list(first)
        return cls(
            export.tokens("decoder_start_token_id") or export.tokens("bos_token_id"),
            forced if export.encoder else {},
            export.tokens("suppress_tokens"),
            export.tokens("begin_suppress_tokens"),
        )

    def choose(
        self, logits: HostArray, said: Sequence[HostArray], sampler: Sampler, random: np.random.Generator
    ) -> HostArray:
        """Each row's next token, after the earlier steps' tokens in `said`. It writes to `logits`."""
        if choices := self.forced.get(len(said) + 1):
            return np.take(choices, Sampler().choose(logits[:, choices], random))
        opening = max(self.forced, default=0)
        logits[:, [*self.banned, *(self.banned_first if len(said) == opening else ())]] = -np.inf
        if self.restrict is not None and len(said) >= opening:
            for row, tokens in zip(logits, np.reshape(said[opening:], (-1, len(logits))).T, strict=True):
                self.restrict(row, tokens.astype(np.int64))
        return sampler.choose(logits, random)
