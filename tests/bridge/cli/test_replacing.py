"""`jaxops compile` may be killed at any moment."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

from onnx_bridge import InputError
from onnx_bridge._cli.tools.replacing import replacing

FILES = ("model/file", "stages/file", "jaxops.json")


def write(target, text):
    with replacing(target) as scratch:
        for name in FILES:
            (scratch / name).write_text(text)


def content(folder):
    return {file.relative_to(folder).as_posix(): file.read_text() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("existed", [False, True])
def test_what_a_kill_leaves_is_whole_again_after_the_next_command(tmp_path, monkeypatch, existed):
    target, moments = tmp_path / "made", (tmp_path / str(number) for number in itertools.count())
    if existed:
        write(target, "old")
    left = []

    def noting(step):
        def noted(*arguments, **keywords):
            left.append(shutil.copytree(target, next(moments)))
            return step(*arguments, **keywords)

        return noted

    with monkeypatch.context() as patch:
        for owner, name in ((Path, "write_text"), (Path, "replace"), (os, "rmdir")):
            patch.setattr(owner, name, noting(getattr(owner, name)))
        write(target, "new")
    assert len(left) > 8
    for folder in left:
        with pytest.raises(ZeroDivisionError), replacing(folder):
            raise ZeroDivisionError
        assert content(folder) in (dict.fromkeys(FILES, "new"), dict.fromkeys(FILES, "old") if existed else {})
        write(folder, "next")
        assert content(folder) == dict.fromkeys(FILES, "next")


def test_a_command_that_is_still_running_is_left_alone(tmp_path):
    with replacing(tmp_path) as scratch:
        (scratch / "jaxops.json").write_text("first")
        with pytest.raises(InputError, match="another `jaxops compile` is writing"):
            write(tmp_path, "second")
    assert content(tmp_path) == {"jaxops.json": "first"}
