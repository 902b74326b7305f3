"""Search sentences of mixed lengths by meaning, with MiniLM from the Hugging Face Hub.

It needs `pip install ".[hub]" tokenizers`. Pass your own questions as arguments.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnx_bridge

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Bake the loaf until its crust is dark and it sounds hollow.",
    "The night train to Vienna leaves from platform nine.",
    "Cats sleep a lot.",
    "A compiler translates a program into instructions that a processor can run, often improving it on the way.",
    "Heavy rain is expected along the coast tomorrow.",
    "She scored twice in the second half, and her team won the final.",
    "Interest rates rose again.",
]

session = onnx_bridge.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.no_padding()  # the session pads for itself


def embed(text):
    ids = np.array([tokenizer.encode(text).ids])
    (tokens,) = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids})
    mean = tokens[0].mean(0)
    return mean / np.linalg.norm(mean)


index = np.stack([embed(sentence) for sentence in SENTENCES])
for question in sys.argv[1:] or ["How do I make bread?", "Should I take an umbrella?", "football results"]:
    scores = index @ embed(question)
    print(f"{question}\n  {scores.max():.2f}  {SENTENCES[scores.argmax()]}")
print(f"\n{session.explain()}")
