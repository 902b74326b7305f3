"""Whisper's opening tokens and timestamps, with a decoder whose logits are a table of its last token."""

import json

import numpy as np
import onnx
import pytest

from onnx_bridge import InputError, LanguageModel, ModelError
from tests.harness import parse, with_weights

pytestmark = pytest.mark.unoptimised

NAMES = ["endoftext", "startoftranscript", "en", "fr", "translate", "transcribe", "notimestamps"]
END, START, EN, FR, TRANSLATE, TRANSCRIBE, UNTIMED, ZERO = range(3, 11)  # after three words; four timestamps follow
SPEECH = np.zeros((1, 14), np.float32)
LIKES = {
    END: {2: 9},
    START: {0: 9, EN: 1, FR: 2},
    TRANSCRIBE: {0: 9, ZERO + 1: 1, ZERO + 3: 2},
    UNTIMED: {START: 9, 0: 5},
    0: {1: 9},
    1: {END: 9, ZERO: 12, ZERO + 2: 8.5, ZERO + 3: 8.4},
    ZERO: {END: 9},
    ZERO + 1: {ZERO + 2: 9, 0: 5},
    ZERO + 2: {0: 9, END: 5},
}


@pytest.fixture
def whisper(tmp_path):
    """An export as onnxruntime-genai's builder writes it, with a generation_config.json of the given settings."""
    table = np.zeros((14, 14), np.float32)
    for token, likes in LIKES.items():
        table[token, list(likes)] = list(likes.values())
    decoder = parse("""g (int32[batch, n] input_ids, float[batch, 1, 14] hidden_states) => (float[batch, n, 14] logits) {
        rows = Gather(table, input_ids)  logits = Add(rows, hidden_states)
    }""")
    onnx.save(with_weights(decoder, table=table), tmp_path / "decoder.onnx")
    encoder = "g (float[batch, 1, 14] audio_features) => (hidden_states) { hidden_states = Relu(audio_features) }"
    onnx.save(parse(encoder), tmp_path / "encoder.onnx")
    added = [{"id": token, "content": f"<|{name}|>"} for token, name in enumerate(NAMES, END)]
    (tmp_path / "tokenizer.json").write_text(json.dumps({"added_tokens": [*added, {"id": 0, "content": "<unk>"}]}))
    model = {"type": "whisper", "bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": model}))

    def load(**settings):
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        return LanguageModel(tmp_path)

    return load


@pytest.mark.parametrize(
    ("settings", "arguments", "opening"),
    [
        ({}, {}, [FR, TRANSCRIBE]),
        ({}, {"language": " EN"}, [EN, TRANSCRIBE]),
        ({"language": "English", "task": "translate"}, {}, [EN, TRANSLATE]),
        ({"language": "<|en|>", "task": "translate"}, {"language": "french", "task": "Transcribe"}, [FR, TRANSCRIBE]),
        ({"forced_decoder_ids": [[1, EN], [2, TRANSLATE], [3, UNTIMED]]}, {}, [EN, TRANSLATE]),
        ({"forced_decoder_ids": [[1, None], [2, TRANSCRIBE]], "task": "translate"}, {}, [FR, TRANSLATE]),
        ({"return_timestamps": True}, {"timestamps": False}, [FR, TRANSCRIBE]),
        ({"is_multilingual": False}, {"language": "en"}, []),
    ],
)
def test_the_opening_follows_the_arguments_and_then_the_configuration(whisper, settings, arguments, opening):
    assert whisper(**settings).generate(SPEECH, len(opening) + 3, **arguments).tolist() == [[*opening, UNTIMED, 0, 1]]


def test_each_row_has_its_own_language(whisper):
    english = SPEECH + 5 * (np.arange(14) == EN)
    assert whisper().generate([SPEECH, english], 1).tolist() == [[FR], [EN]]


def test_timestamps_start_early_rise_and_enclose_the_text(whisper):
    segment = [ZERO + 1, 0, 1, ZERO + 2, END]
    model = whisper(max_initial_timestamp_index=2)
    assert model.generate(SPEECH, timestamps=True).tolist() == [[FR, TRANSCRIBE, *segment]]
    assert model.generate(SPEECH, timestamps=True, decoder_prompt=[START, EN, TRANSCRIBE]).tolist() == [segment]
    assert list(whisper(max_initial_timestamp_index=2, return_timestamps=True).stream(SPEECH))[2:] == segment


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"language": "Welsh"}, "no language 'Welsh'; it has en, fr"),
        ({}, {"task": "sing"}, "'transcribe' or 'translate'"),
        ({"is_multilingual": False}, {"language": "fr"}, "only transcribes English"),
        ({}, {"language": "fr", "decoder_prompt": [START]}, "give it or them"),
    ],
)
def test_bad_arguments(whisper, settings, arguments, message):
    with pytest.raises(InputError, match=message):
        whisper(**settings).stream(SPEECH, **arguments)


def test_an_export_without_its_tokenizer_does_not_start_from_the_end(whisper, tmp_path):
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"startoftranscript.*tokenizer\.json"):
        whisper().generate(SPEECH)
