import functools
import json
import re
import runpy
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

from onnx_bridge import ExecutionError, InferenceSession, InputError, LanguageModel, ModelError, OrtValue
from onnx_bridge._api.generation.export import find_export
from onnx_bridge._api.generation.sampling import Sampler
from onnx_bridge._cli import app
from tests.bridge import decoders
from tests.harness import assert_same, compilations, onnxruntime_outputs, parse

pytestmark = pytest.mark.unoptimised

PROMPTS = [[5, 9, 2, 7, 11], [3, 8]]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def loaded(kind):
        return LanguageModel(decoders.export(kind, tmp_path_factory.mktemp(kind), pad_token_id=39))

    return loaded


@pytest.mark.parametrize("kind", ["buffers", "growing", "encoder"])
def test_greedy_tokens_are_those_of_onnx_runtime(load, kind):
    expected = [decoders.greedy(kind, prompt, 6) for prompt in PROMPTS]
    assert len({*expected[0], *expected[1]}) > 3
    assert load(kind).generate(PROMPTS, 6).tolist() == expected
    assert list(load(kind).stream(PROMPTS[0], 6)) == expected[0]


@pytest.mark.parametrize("kind", ["buffers", "growing"])
def test_a_second_turn_is_given_only_its_new_tokens(load, kind):
    model = load(kind)
    answer = model.generate(PROMPTS[0], 4)[0].tolist()
    session = model._decoder.sessions[0]
    for prompt, new in ((PROMPTS[0] + answer + [1, 2, 3, 4], 5), (PROMPTS[0][:3] + [6, 6], 2)):
        with mock.patch.object(session, "_run", wraps=session._run) as run:
            assert model.generate(prompt, 3)[0].tolist() == decoders.greedy(kind, prompt, 3)
        assert run.call_args_list[0].args[1]["input_ids"].shape == (1, new)


def test_more_tokens_compile_nothing(load):
    load("buffers").generate([1, 2, 3, 4, 5], 2)
    with compilations() as compiled:
        tokens = load("buffers").generate([2, 2, 3, 4, 5], 1000)
    assert (tokens.shape, compiled) == ((1, decoders.CONTEXT - 5), [])


def test_a_row_that_has_ended_is_padded(load):
    model = load("buffers")
    first, second = model.generate(PROMPTS, 6).tolist()
    end = next(token for token in first[:-1] if token not in second)
    length = first.index(end) + 1
    assert model.generate(PROMPTS, 6, end_tokens=[end]).tolist() == [first[:length] + [39] * (6 - length), second]
    assert model.generate(PROMPTS[0], 6, end_tokens=[end]).tolist() == [first[:length]]
    assert model.generate(PROMPTS, 0).shape == (2, 0)


def test_a_seed_repeats_the_draws(load):
    draw = functools.partial(load("buffers").generate, PROMPTS[0], 12, temperature=3)
    assert draw(seed=1).tolist() == draw(seed=1).tolist() != draw(seed=2).tolist()


@pytest.mark.parametrize(
    ("options", "weights"),
    [({"temperature": 0.5}, [4, 25, 1, 16]), ({"top_k": 3}, [2, 5, 0, 4]), ({"top_p": 0.7}, [0, 5, 0, 4])],
)
def test_draws_follow_the_probabilities(options, weights):
    tokens = Sampler(**options).choose(np.log([[2, 5, 1, 4]] * 3000), np.random.default_rng(0))
    shares = np.bincount(tokens, minlength=4) / len(tokens)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.025)
    assert (shares == 0).tolist() == [weight == 0 for weight in weights]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1] * 49, {}, "the prompt has 49 tokens, but the model's context holds 48"),
        ("Hello", {}, "token ids from the model's tokenizer, got str"),
        ([[1], []], {}, "at least one token"),
        ([1.5], {}, "whole token ids"),
        ([1, -1], {}, "the token -1 is outside the model's vocabulary of 40"),
        ([1], {"top_p": 0}, "top_p must be above 0"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens must be"),
    ],
)
def test_bad_arguments(load, prompt, options, message):
    with pytest.raises(InputError, match=message):
        load("buffers").stream(prompt, **options)


def test_the_files_of_an_export_are_found(tmp_path):
    with pytest.raises(ModelError, match=r"holds no \.onnx file"):
        find_export(tmp_path)
    (folder := tmp_path / "onnx").mkdir()
    names = ["decoder_model", "decoder_with_past_model", "encoder_model"]
    for name in names:
        for suffix in ("", "_int8"):
            (folder / f"{name}{suffix}.onnx").touch()
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 1, "n_positions": 9}), "utf-8-sig")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3]}))
    for source, suffix in ((tmp_path, ""), (folder / "decoder_model_int8.onnx", "_int8")):
        found = find_export(source)
        assert [found.first.stem, found.later.stem, found.encoder.stem] == [name + suffix for name in names]
        assert (found.tokens("eos_token_id"), found.context_length) == ((2, 3), 9)


def test_the_command_streams_text(load):
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(40)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "w5 w9 {{ messages[0].content }} w11"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(
        load("buffers").folder
    )
    result = CliRunner().invoke(app, ["generate", str(load("buffers").folder), "w2 w7", "-n", "6"])
    assert result.stdout.split() == [f"w{token}" for token in decoders.greedy("buffers", PROMPTS[0], 6)]
    assert "tokens per second" in result.stderr


def test_the_example_generates_under_jit_and_differentiates(tmp_path, capsys):
    decoders.export("buffers", tmp_path)
    config = {"model": {"decoder": {"num_key_value_heads": 1, "head_size": 16}}}
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    runpy.run_path(Path(__file__).parents[2] / "examples/generate_under_jit.py")["main"](tmp_path, *PROMPTS[0])
    tokens, scores = capsys.readouterr().out.splitlines()
    before, after = map(float, re.findall(r"-\d+\.\d+", scores))
    assert tokens == f"tokens: {decoders.greedy('buffers', PROMPTS[0], 8)}" and before < after


def test_each_donated_buffer_becomes_its_own_output():
    graph = "g (float[64] b, float[64] a, float[1] x) => (float[64] c, float[64] d) { c = Add(b, x)  d = Mul(a, x) }"
    feed = {name: jnp.ones(size) for name, size in (("a", 64), ("b", 64), ("x", 1))}
    addresses = [feed[name].unsafe_buffer_pointer() for name in "ba"]
    results = InferenceSession(parse(graph)).run_on_device(None, feed, donate=["a", "b"])
    assert [each.unsafe_buffer_pointer() for each in results] == addresses


def test_a_buffer_that_is_bound_twice_is_updated_in_place():
    model = decoders.decoder("buffers")
    session, seen = InferenceSession(model), np.full((1, 1, 200, 16), np.nan, np.float32)
    own, shared, binding = (
        OrtValue.ortvalue_from_numpy(seen.copy()),
        OrtValue.ortvalue_from_numpy(seen),
        session.io_binding(),
    )
    binding.bind_output("logits")
    for name, value in (("key_0", own), ("value_0", shared)):
        binding.bind_ortvalue_input(f"past_{name}", value)
        binding.bind_ortvalue_output(f"present_{name}", value)

    def step(token, total):
        binding.bind_cpu_input("input_ids", np.int64([[token]]))
        binding.bind_cpu_input("attention_mask", np.ones((1, total), np.int64))
        session.run_with_iobinding(binding)
        return own._value.unsafe_buffer_pointer()

    addresses = [step(token, total) for total, token in enumerate(PROMPTS[0], 1)]
    assert len(set(addresses[1:])) == 1
    assert "total to [200]" in session.explain()
    ids, empty = np.int64(PROMPTS[:1]), np.zeros((1, 1, 0, 16), np.float32)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "past_key_0": empty, "past_value_0": empty}
    logits, keys, values = onnxruntime_outputs(model, feed)
    assert_same(
        [binding.get_outputs()[0].numpy(), own.numpy()[:, :, :5], seen[:, :, :5]], [logits[:, -1:], keys, values]
    )
    assert np.isnan(own.numpy()[:, :, 5:]).all()

    with pytest.raises(ExecutionError, match="index 99 is outside"):
        step(99, 6)
    with pytest.raises(ExecutionError, match="was lost"):
        own.numpy()
    own.update_inplace(seen)
    np.testing.assert_array_equal(own.numpy(), seen)
