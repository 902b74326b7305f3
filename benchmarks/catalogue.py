"""The models that the benchmarks use, fetched or exported into a cache folder on first use."""

import os
from pathlib import Path

import numpy as np

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxops" / "models"
PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def hub_file(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def minilm() -> Path:
    return hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def tokens(batch: int, length: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def pixels(batch: int) -> dict[str, np.ndarray]:
    return {"pixel_values": np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)}


def torch_model(name: str):
    """A model with random weights, built from its configuration, so that no network is needed.

    It takes its inputs by position, and returns one tensor.
    """
    import torch
    import transformers as t

    torch.manual_seed(0)
    bert = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    inner = {
        "minilm": lambda: t.BertModel(t.BertConfig(**bert), add_pooling_layer=False),
        "bert": lambda: t.BertModel(t.BertConfig(), add_pooling_layer=False),
        "resnet50": lambda: t.ResNetForImageClassification(t.ResNetConfig(num_labels=1000)),
        "vit": lambda: t.ViTForImageClassification(t.ViTConfig(num_labels=1000)),
    }[name]()

    class First(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, *inputs):
            names = ["pixel_values"] if len(inputs) == 1 else ["input_ids", "attention_mask", "token_type_ids"]
            return self.inner(**dict(zip(names, inputs, strict=True)))[0]

    with torch.no_grad():  # the exporter merges equal weights, and new biases and scales are all equal
        for tensor in (*inner.parameters(), *(b for b in inner.buffers() if b.is_floating_point())):
            tensor += 0.01 * torch.randn_like(tensor) * (tensor.ndim == 1)
    return First().eval()


def export(model, feed: dict[str, np.ndarray], path: Path) -> Path:
    """Write `model` as ONNX, with each weight under its PyTorch name."""
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    inputs, scratch = tuple(map(torch.from_numpy, feed.values())), path.with_suffix(".part")
    options = {"input_names": list(feed), "output_names": ["output"], "opset_version": 17, "do_constant_folding": False}
    torch.onnx.export(model, inputs, scratch, dynamo=False, **options)
    return scratch.replace(path)


def exported(name: str, feed: dict[str, np.ndarray]) -> Path:
    path = CACHE / f"{name}-{'x'.join(map(str, next(iter(feed.values())).shape))}.onnx"
    return path if path.exists() else export(torch_model(name), feed, path)
