"""Whisper's opening tokens, which say the language and the task, and its timestamps."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np

from onnx_bridge._api.generation.export import Export
from onnx_bridge._api.generation.languages import language_code
from onnx_bridge._api.generation.rules import Rules
from onnx_bridge._graph.errors import InputError, ModelError
from onnx_bridge._graph.types import HostArray

_TASKS = ("transcribe", "translate")
_CONTROLS = ("startoftranscript", "startoflm", "startofprev", "nocaptions", "nospeech", *_TASKS)
_ENGLISH_VOCABULARY = 51864  # its tokenizer names languages too, but the model has not learnt them
_LATEST_START = 50  # one second, in timestamps


@dataclasses.dataclass(frozen=True)
class Whisper:
    """The special tokens of one export, by their names without <| and |>."""

    export: Export
    special: Mapping[str, int]

    @classmethod
    def find(cls, export: Export) -> "Whisper | None":
        """None for another kind of model. onnxruntime-genai's builder leaves these tokens to the tokenizer's files."""
        settings = export.settings
        named = "whisper" in (settings.get("type"), settings.get("model_type"))
        if export.encoder is None or not (named or "no_timestamps_token_id" in settings):
            return None
        listed = {**export.added_tokens(), **settings.get("lang_to_id", {})}
        special = {name[2:-2]: token for name, token in listed.items() if name.startswith("<|")}
        special.update(settings.get("task_to_id", {}))
        for name, key in (("startoftranscript", "decoder_start_token_id"), ("notimestamps", "no_timestamps_token_id")):
            special.update((name, token) for token in export.tokens(key))
        return cls(export, special)

    @property
    def languages(self) -> dict[str, int]:
        """It is empty for a model that knows only English."""
        settings = self.export.settings
        if not settings.get("is_multilingual", settings.get("vocab_size") != _ENGLISH_VOCABULARY):
            return {}
        return {name: token for name, token in self.special.items() if re.fullmatch("[a-z]{2,3}", name)}

    def rules(self, usual: Rules, language: str | None, task: str | None, timestamps: bool | None) -> Rules:
        """The rules for a call's arguments. Where those are None, the configuration decides."""
        settings = self.export.settings
        timestamps = bool(settings.get("return_timestamps")) if timestamps is None else timestamps
        language = settings.get("language") if language is None else language
        task = settings.get("task") if task is None else task
        start, opening = [self._token("startoftranscript")], self._opening(usual, language, task)
        if not timestamps and "notimestamps" in self.special:
            opening.append([self.special["notimestamps"]])
        controls = [self.special[name] for name in _CONTROLS if name in self.special]
        banned = usual.banned if "suppress_tokens" in settings else controls
        rules = dataclasses.replace(usual, start=start, forced=dict(enumerate(opening, 1)), banned=banned)
        return self.with_timestamps(rules) if timestamps else rules

    def with_timestamps(self, rules: Rules) -> Rules:
        latest = self.export.tokens("max_initial_timestamp_index") or (_LATEST_START,)
        end = min(self.export.tokens("eos_token_id") or [self._token("endoftext")])
        return dataclasses.replace(rules, restrict=_Timestamps(end, self._token("notimestamps") + 1, *latest).restrict)

    def _opening(self, usual: Rules, language: str | None, task: str | None) -> list[list[int]]:
        """The choices for the language and for the task. Without a language, the model picks one of its own."""
        if task is not None and (task := str(task).strip().strip("<|>").lower()) not in _TASKS:
            raise InputError(f"task must be 'transcribe' or 'translate', got {task!r}")
        code, languages = None if language is None else language_code(str(language)), self.languages
        silent = [self.special.get("notimestamps")]
        forced = {step: list(tokens) for step, tokens in usual.forced.items() if list(tokens) != silent}
        if not languages:
            if code not in (None, "en") or task == "translate":
                raise InputError(f"the model in '{self.export.folder}' names no languages: it only transcribes English")
            return [tokens for _, tokens in sorted(forced.items())]
        if code is not None and code not in languages:
            raise InputError(f"the model has no language {language!r}; it has {', '.join(sorted(languages))}")
        # forced_decoder_ids is the older way to say these two, and counts only if neither is said.
        forced = forced if code is None and task is None else {}
        spoken = [languages[code]] if code else forced.get(1, list(languages.values()))
        return [spoken, forced.get(2) or [self._token(task or "transcribe")]]

    def _token(self, name: str) -> int:
        if name not in self.special:
            raise ModelError(
                f"no file in '{self.export.folder}' gives Whisper's token <|{name}|>; "
                "keep the export's tokenizer.json or generation_config.json beside it"
            )
        return self.special[name]


@dataclasses.dataclass(frozen=True)
class _Timestamps:
    """The grammar of a timed transcript: each segment is a timestamp, text and a later timestamp.

    Text is the tokens before `end`, and timestamps are those from `zero` on.
    """

    end: int
    zero: int
    latest_start: int

    def restrict(self, logits: HostArray, said: HostArray) -> None:
        zero, is_time = self.zero, said >= self.zero
        logits[zero - 1] = -np.inf  # <|notimestamps|>
        if not len(said):
            logits[:zero] = logits[zero + self.latest_start + 1 :] = -np.inf
        elif not is_time[-1]:
            logits[zero : said.max() + 1] = -np.inf
        elif is_time[-2:].all():  # a segment has begun
            logits[zero:] = -np.inf
        else:  # one has ended, and the next may begin at the same time
            logits[: self.end] = logits[zero : said[-1]] = -np.inf
        # The chance that the segment ends is spread over many timestamps, so they compete with the text as one.
        if np.logaddexp.reduce(logits[zero:]) > logits[:zero].max():
            logits[:zero] = -np.inf
