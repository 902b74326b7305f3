"""Starting a prompt from the cache of the sequence before it."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import xxhash

from onnx_bridge._api.generation.decoder import Cache, Chunk, Decoder
from onnx_bridge._graph.types import HostArray

_MOST_PROMPTS = 1024


class Prefixes:
    """The last sequence's cache, and the chunks in which recent prompts were computed.

    A token's rounding depends on the chunk that it comes in, and activations of 8 bits make that enough to change
    an answer. So a prompt that comes again is computed in the same chunks, whatever the cache holds by then.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._lock = decoder, threading.Lock()
        self._spare: Cache | None = None  # whoever uses it takes it out
        self._recent: OrderedDict[bytes, Sequence[Chunk]] = OrderedDict()

    def start(self, prompt: HostArray, room: int) -> tuple[Cache, HostArray]:
        """As `Decoder.start`, for one prompt."""
        key = xxhash.xxh3_128_digest(prompt.tobytes())
        with self._lock:
            spare, self._spare, chunks = self._spare, None, self._recent.get(key)
        cache = spare or Cache.empty(1, {})
        logits = self._repeat(cache, chunks, room) if chunks else self._resume(cache, prompt, room)
        cache.prompt_end = (cache.chunks[-1], logits.copy())
        with self._lock:
            self._recent[key] = tuple(cache.chunks)
            self._recent.move_to_end(key)
            if len(self._recent) > _MOST_PROMPTS:
                self._recent.popitem(last=False)
        return cache, logits

    def keep(self, cache: Cache) -> None:
        with self._lock:
            self._spare = cache

    def _resume(self, cache: Cache, prompt: HostArray, room: int) -> HostArray:
        seen = cache.tokens[0, : len(prompt) - 1]
        self._decoder.rewind(cache, int(np.argmin(np.append(seen == prompt[: len(seen)], False))))
        return self._decoder.extend(cache, prompt[None, cache.tokens.shape[1] :], room)

    def _repeat(self, cache: Cache, chunks: Sequence[Chunk], room: int) -> HostArray:
        decoder = self._decoder
        # The rows before `intact` come from the same chunks in the cache as they did the first time.
        shared = next((at for at, (a, b) in enumerate(zip(cache.chunks, chunks, strict=False)) if a != b), None)
        shared = min(len(cache.chunks), len(chunks)) if shared is None else shared
        intact = min([cache.tokens.shape[1], *(each[shared].start for each in (cache.chunks, chunks) if each[shared:])])
        if shared == len(chunks) and cache.prompt_end is not None and cache.prompt_end[0] is cache.chunks[shared - 1]:
            decoder.rewind(cache, chunks[-1].end)
            if cache.tokens.size:
                return cache.prompt_end[1].copy()
        decoder.rewind(cache, max(chunk.start for chunk in chunks if chunk.start <= intact))
        first = next(at for at, chunk in enumerate(chunks) if chunk.start == cache.tokens.shape[1])
        for chunk in chunks[first:]:
            decoder.rewind(cache, chunk.start)
            logits = decoder.extend(cache, np.array([chunk.tokens]), room)
        return logits
