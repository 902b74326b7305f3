"""hf:// addresses, with a cache that the tests fill and the Hub's client offline."""

import functools
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import onnx_bridge
from onnx_bridge._cli import app
from tests.bridge import decoders
from tests.harness import assert_same, classifier, onnxruntime_outputs

pytestmark = pytest.mark.unoptimised

FEED = {"image": np.ones((1, 3, 4, 4), np.float32)}
COMMIT = "a" * 40


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--owner--repo"
    for revision in ("main", "refs/pr/1", "team/branch"):
        (file := repository / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(COMMIT)
    (folder := repository / "snapshots" / COMMIT).mkdir(parents=True)
    (folder / "onnx").mkdir()
    onnx.save(classifier(), folder / "onnx/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return decoders.export("buffers", folder)


@pytest.mark.parametrize("revision", ["", "@refs/pr/1", "@team%2Fbranch", f"@{COMMIT}"])
def test_any_revision_comes_from_the_cache(snapshot, revision):
    session = onnx_bridge.InferenceSession(f"hf://owner/repo{revision}/onnx/m.onnx")
    assert_same(session.run(None, FEED), onnxruntime_outputs(classifier(), FEED))
    assert onnx_bridge.LanguageModel(f"hf://owner/repo{revision}").folder == snapshot


@pytest.mark.parametrize("address", [" HF://owner/repo/onnx/m.onnx\n", Path("hf://owner/repo/onnx/m.onnx")])
def test_whatever_takes_a_model_takes_an_address(snapshot, tmp_path, address):
    fn, params = onnx_bridge.to_jax(address)
    onnx_bridge.save(address, params, tmp_path / "saved.onnx")
    assert_same(list(fn(params, FEED).values()), onnx_bridge.InferenceSession(tmp_path / "saved.onnx").run(None, FEED))
    for model in (str(address), "hf://owner/repo"):
        assert CliRunner().invoke(app, ["inspect", model], catch_exceptions=False).exit_code == 0


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://owner", "is written hf://owner/repo/file.onnx"),
        ("hf://owner/repo", "name a file"),
        ("hf://owner/repo@v2/model.onnx", "cannot download 'model.onnx' from owner/repo"),
    ],
)
def test_a_bad_address_names_the_cause(snapshot, address, message):
    with pytest.raises(onnx_bridge.InputError, match=message):
        onnx_bridge.InferenceSession(address)


def test_only_a_models_own_files_are_downloaded(snapshot, tmp_path, monkeypatch):
    for name in ("tokenizer.json", "results.json", "model_q4.onnx"):
        shutil.copy(snapshot / "config.json", snapshot / name)
    names = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*.*")]

    def download(folder, *, filename, **_):
        (folder / filename).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(snapshot / filename, folder / filename)

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda **_: names)
    for load, path, expected in (
        (onnx_bridge.LanguageModel, "", {"model.onnx", "config.json", "tokenizer.json"}),
        (onnx_bridge.InferenceSession, "/onnx/m.onnx", {"m.onnx", "m.data"}),
    ):
        monkeypatch.setattr("huggingface_hub.hf_hub_download", functools.partial(download, tmp_path / load.__name__))
        load(f"hf://owner/repo{path}")
        assert {file.name for file in (tmp_path / load.__name__).rglob("*.*")} == expected
