"""Optimum's `generate`, unmodified, from a cold start: `python -m benchmarks.optimum_generate [NAME ...]`.

It needs `pip install optimum-onnx`. Each runtime has a new process, and the bridge has no cache. The time runs from
loading the model to the last token of one greedy answer. Imports and the tokenizer do not count.
"""

import multiprocessing
import shutil
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import catalogue

NEW_TOKENS, ROUNDS = 64, 3
MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "ORTModelForCausalLM", "The history of the printing press begins"),
    "t5-small": (
        "google-t5/t5-small",
        "ORTModelForSeq2SeqLM",
        "translate English to German: The old house by the river is wonderful, and we visit it every summer.",
    ),
}


def exported(name: str) -> Path:
    import optimum.onnxruntime
    from transformers import AutoTokenizer

    repository, kind, _ = MODELS[name]
    if not (folder := catalogue.CACHE / f"optimum-{name}").exists():
        shutil.rmtree(scratch := folder.with_suffix(".partial"), ignore_errors=True)
        getattr(optimum.onnxruntime, kind).from_pretrained(repository, export=True).save_pretrained(scratch)
        AutoTokenizer.from_pretrained(repository).save_pretrained(scratch)
        scratch.rename(folder)
    return folder


def generate(runtime: str, name: str, folder: Path) -> tuple[float, str]:
    if runtime == "onnx_bridge":
        import jax

        import onnx_bridge

        jax.config.update("jax_enable_compilation_cache", False)
        jax.devices()
        onnx_bridge.install()
    import optimum.onnxruntime
    from transformers import AutoTokenizer

    _, kind, prompt = MODELS[name]
    tokenizer, model_type = AutoTokenizer.from_pretrained(folder), getattr(optimum.onnxruntime, kind)
    inputs, started = tokenizer(prompt, return_tensors="pt"), time.perf_counter()
    model = model_type.from_pretrained(folder)
    tokens = model.generate(**inputs, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, pad_token_id=0)
    return time.perf_counter() - started, tokenizer.decode(tokens[0])


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    if unknown := set(sys.argv[1:]) - MODELS.keys():
        sys.exit(f"there is no model {sorted(unknown)}; choose from {list(MODELS)}")
    for name in sys.argv[1:] or MODELS:
        folder, runtimes = in_new_process(exported, name), ("onnxruntime", "onnx_bridge")
        rounds = [[in_new_process(generate, runtime, name, folder) for runtime in runtimes] for _ in range(ROUNDS)]
        if len(texts := {text for pair in rounds for _, text in pair}) > 1:
            sys.exit(f"{name}: the texts differ: {texts}")
        theirs, ours = (statistics.median(seconds for seconds, _ in each) for each in zip(*rounds, strict=True))
        print(f"{name}: the same text in {ours:.2f} s, {ours / theirs:.2f} times ONNX Runtime's {theirs:.2f} s")


if __name__ == "__main__":
    main()
