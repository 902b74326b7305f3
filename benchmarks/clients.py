"""Two programs written for ONNX Runtime, run on it and on the bridge: `python -m benchmarks.clients`.

It needs `pip install rapidocr-onnxruntime piper-tts`. Nothing changes but the module that they import.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks import catalogue

LINES = ["Padding never changes an answer", "Invoice 20417: 3 items"]


def use(runtime: str) -> tuple[list[str], np.ndarray]:
    sys.modules["onnxruntime"] = __import__(runtime)
    from piper import PiperVoice, SynthesisConfig
    from rapidocr_onnxruntime import RapidOCR

    picture = Image.new("RGB", (760, 200), "white")
    ImageDraw.Draw(picture).multiline_text((30, 30), "\n".join(LINES), "black", ImageFont.load_default(40), spacing=30)
    found, _ = RapidOCR()(np.asarray(picture))
    repository, file = catalogue.PIPER
    voice = PiperVoice.load(catalogue.hub_file(repository, file), catalogue.hub_file(repository, f"{file}.json"))
    assert type(voice.session).__module__.startswith(runtime)
    speech = voice.synthesize(f"{LINES[0]}.", SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return [text for _, text, _ in found], np.concatenate([chunk.audio_float_array for chunk in speech])


if __name__ == "__main__":
    results = []
    for name in ("onnxruntime", "onnx_bridge"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(use, name).result())
        print(f"{name}: read {results[-1][0]}, spoke {len(results[-1][1])} samples")
    (their_text, their_audio), (text, audio) = results
    if text != their_text or audio.shape != their_audio.shape or (error := np.abs(audio - their_audio).max()) > 1e-2:
        sys.exit("the results differ")
    print(f"the same text, and the same speech within {error:.1e}")
