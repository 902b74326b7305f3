"""SmolLM2-135M beside onnxruntime-genai and llama.cpp: `python -m benchmarks.generation [float32] [int4]`.

It needs `pip install onnxruntime-genai torch transformers`, whose builder makes the exports on first use. llama.cpp
joins in where `llama-cpp-python` is installed. Build that on the machine: a build without AVX is many times slower.

Bytes per second count the weights as the ONNX file stores them. A runtime that holds them in fewer bits reads less.
"""

import argparse
import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import onnx_bridge
from benchmarks import catalogue
from jaxops.extend import cpu

REPOSITORY, GGUF_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct", "bartowski/SmolLM2-135M-Instruct-GGUF"
PRECISIONS = {"float32": ("fp32", "*f16.gguf"), "int4": ("int4", "*Q4_0.gguf")}  # the builder's, and llama.cpp's
PROMPTS = {"depth 0": 16, "depth 1,000": 1000}
NEW_TOKENS = 32
PEER = "onnxruntime-genai"

Runtime = Callable[[list[int]], Iterator[int]]  # from a prompt to its greedy tokens


def exported(precision: str) -> Path:
    from huggingface_hub import snapshot_download

    if not (folder := catalogue.CACHE / f"smollm2-{precision}").exists():
        source = snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        catalogue.CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=catalogue.CACHE) as scratch:
            builder = [
                sys.executable,
                "-m",
                "onnxruntime_genai.models.builder",
                "-e",
                "cpu",
                "-p",
                PRECISIONS[precision][0],
            ]
            places = ["-i", source, "-o", f"{scratch}/model", "-c", f"{scratch}/cache"]
            subprocess.run([*builder, *places, "--extra_options", "hf_token=false"], check=True, capture_output=True)
            shutil.move(f"{scratch}/model", folder)
    return folder


def ours(folder: Path) -> Runtime:
    model = onnx_bridge.LanguageModel(folder)
    return lambda prompt: model.stream(prompt, NEW_TOKENS, end_tokens=())


def genai(folder: Path) -> Runtime:
    import onnxruntime_genai

    model = onnxruntime_genai.Model(str(folder))

    def tokens(prompt: list[int]) -> Iterator[int]:
        settings, length = onnxruntime_genai.GeneratorParams(model), len(prompt) + NEW_TOKENS
        settings.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = onnxruntime_genai.Generator(model, settings)
        generator.append_tokens(prompt)
        for _ in range(NEW_TOKENS):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return tokens


def llama_cpp(precision: str, gguf: Path | None) -> Runtime:
    from llama_cpp import Llama

    options = {"n_threads": cpu.cores, "n_threads_batch": cpu.cores, "n_ctx": 2048, "verbose": False}
    model = (
        Llama(str(gguf), **options)
        if gguf
        else Llama.from_pretrained(GGUF_REPOSITORY, PRECISIONS[precision][1], **options)
    )
    return lambda prompt: (token for _, token in zip(range(NEW_TOKENS), model.generate(prompt, temp=0), strict=False))


def timed(runtime: Runtime, prompt: list[int]) -> tuple[float, float, list[int]]:
    """The seconds to the first token, and for each one after it; and the tokens."""
    time.sleep(0.1)  # the last runtime's threads stop spinning
    times, tokens = [time.perf_counter()], []
    for token in runtime(prompt):
        times.append(time.perf_counter())
        tokens.append(token)
    return times[1] - times[0], float(np.median(np.diff(times[1:]))), tokens


def bandwidth(size: int) -> float:
    """The bytes per second at which all cores read an array of this size, again and again."""
    parts, times = [np.ones(size // 4 // cpu.cores, np.int32) for _ in range(cpu.cores)], []
    with ThreadPoolExecutor(cpu.cores) as pool:
        for _ in range(15):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - started)
    return size / min(times)


def compare(precision: str, folder: Path, gguf: Path | None, rounds: int) -> None:
    runtimes = {"jaxops": ours(folder), PEER: genai(folder)}
    if importlib.util.find_spec("llama_cpp"):
        runtimes["llama.cpp"] = llama_cpp(precision, gguf)
    layout = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]
    token_bytes = 2 * 4 * layout["num_hidden_layers"] * layout["num_key_value_heads"] * layout["head_size"]
    weights, random = sum(file.stat().st_size for file in folder.glob("*.onnx*")), np.random.default_rng(0)
    for label, length in PROMPTS.items():
        # Every prompt is new, so that no runtime can reuse a cache. The first round compiles, and does not count.
        prompts = random.integers(100, 40000, (rounds + 1, length)).tolist()
        results = [{name: timed(runtime, prompt) for name, runtime in runtimes.items()} for prompt in prompts][1:]
        read = weights + (length + NEW_TOKENS // 2) * token_bytes
        same = sum(each["jaxops"][2] == each[PEER][2] for each in results)
        print(
            f"{precision}, {label}: the weights and the cache hold {read / 1e6:.0f} MB, which this machine reads at ",
            end="",
        )
        print(f"{bandwidth(read) / 1e9:.1f} GB/s; {same} of {rounds} answers equal {PEER}'s")
        for name in runtimes:
            first, later = (statistics.median(each[name][at] for each in results) for at in (0, 1))
            ratios = [statistics.median(each[name][at] / each[PEER][at] for each in results) for at in (0, 1)]
            print(f"  {name:18} first token {first * 1e3:7.1f} ms ({ratios[0]:.2f})", end="")
            print(f"  {1 / later:6.1f} tokens/s (time {ratios[1]:.2f})  {read / later / 1e9:5.1f} GB/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", help=f"default: {' '.join(PRECISIONS)}")
    parser.add_argument("--model", type=Path, help="a folder from the builder, to time in place of SmolLM2")
    parser.add_argument("--gguf", type=Path, help="the same model for llama.cpp, in place of the one from the hub")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.precisions) - PRECISIONS.keys():
        parser.error(f"there is no precision {sorted(unknown)}")
    if (arguments.model or arguments.gguf) and len(arguments.precisions) != 1:
        parser.error("--model and --gguf need the one precision that they have")
    for precision in arguments.precisions or PRECISIONS:
        compare(precision, arguments.model or exported(precision), arguments.gguf, arguments.rounds)


if __name__ == "__main__":
    main()
