"""`jaxops generate`."""

import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnx_bridge._api.generation.model import LanguageModel
from onnx_bridge._cli import arguments
from onnx_bridge._cli.console import Steps, duration
from onnx_bridge._cli.tools.text import printable
from onnx_bridge._compile.placement import find_device
from onnx_bridge._graph.errors import InputError, ModelError, UnsupportedError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def generate(
    model: Annotated[
        str, typer.Argument(help="An export's folder, its .onnx file, a compiled folder, or hf://owner/repo.")
    ],
    prompt: Annotated[str, typer.Argument(help="The text to answer or continue.")],
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1, help="Stop after this many.")] = 256,
    temperature: Annotated[float | None, typer.Option(help="Sample, with the logits divided by this.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among the likeliest tokens that add up to this.")] = None,
    seed: Annotated[int | None, typer.Option(help="Sample, repeatably.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the model's chat template.")] = False,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="A tokenizer's folder or Hub name, if the model has none.")
    ] = None,
    device: arguments.Device = None,
    precision: arguments.Precision = "float32",
    schedule: arguments.Schedules = None,
) -> None:
    """Generate text with a language model, and show its speed on standard error."""
    with Steps() as steps:
        steps.begin(f"Loading {model}")
        loaded = LanguageModel(model, device=find_device(device), precision=precision, schedule=schedule or None)
        words = _tokenizer(tokenizer or loaded.folder)
    if words.chat_template and not raw:
        text = words.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
        ids = words(text, add_special_tokens=False)["input_ids"]
    else:
        ids = words(prompt)["input_ids"]
    ends = loaded.end_tokens or [each for each in [words.eos_token_id] if each is not None]
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    tokens, shown, times = [], "", [time.perf_counter()]
    for token in loaded.stream(ids, max_new_tokens, end_tokens=ends, **sampling):  # type: ignore[arg-type]
        times.append(time.perf_counter())
        tokens.append(token)
        # A character may take several tokens, and is U+FFFD until it is whole.
        text = words.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).rstrip("\ufffd")
        print("".join(each if each in "\n\t" else printable(each) for each in text[len(shown) :]), end="", flush=True)
        shown = text
    print(flush=True)
    print(_speed(len(ids), times), file=sys.stderr)


def _tokenizer(source: str | Path) -> "PreTrainedTokenizerBase":
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is missing, which is not needed
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise UnsupportedError('text needs a tokenizer: run `pip install ".[text]"` in the jaxops checkout') from None
    if isinstance(source, Path) and not any(any(source.glob(each)) for each in ("tokenizer*", "vocab*", "*.model")):
        raise InputError(f"'{source}' holds no tokenizer; name one with --tokenizer")
    try:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # it raises whatever its parsers do
        raise ModelError(f"cannot load the tokenizer '{source}': {' '.join(str(error).split())[:300]}") from None


def _speed(prompt_tokens: int, times: list[float]) -> str:
    """The first token waits for the prompt, and the first two for the compiler, so the rate leaves them out."""
    parts = [f"{prompt_tokens} tokens in the prompt, {len(times) - 1} new"]
    parts += [f"first after {duration(times[1] - times[0])}"] if len(times) > 1 else []
    timed = times[2:] if len(times) > 3 else times
    parts += [f"{(len(timed) - 1) / (timed[-1] - timed[0]):.1f} tokens per second"] if len(timed) > 1 else []
    return "; ".join(parts)
