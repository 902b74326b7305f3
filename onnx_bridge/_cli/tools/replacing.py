"""Replacing a compiled folder, so that a command that is killed loses nothing and blocks nothing."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from onnx_bridge._api.generation.sessions import GENERATION
from onnx_bridge._api.stores import MANIFEST
from onnx_bridge._graph.errors import InputError

_FOLDERS = ("model", "stages", GENERATION)
_WORK = ".jaxops-unfinished"  # inside the target, which may be a mounted volume


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A folder to fill and seal, whose content takes the place of `target`'s if the block ends without an error."""
    found = {path.name for path in target.iterdir()} if target.is_dir() else set()
    if target.is_file() or (found and not (found & {MANIFEST, _WORK} and found <= {MANIFEST, _WORK, *_FOLDERS})):
        raise InputError(f"'{target}' exists and holds more than a compiled model, so it is not replaced")
    work = target / _WORK
    scratch, lock = work / "new", work / "lock"
    work.mkdir(parents=True, exist_ok=True)
    try:
        acquired = filelock.FileLock(lock).acquire(blocking=False)  # the system releases it if the process dies
    except filelock.Timeout:
        raise InputError(f"another `jaxops compile` is writing to '{target}'") from None
    try:
        with acquired:
            _settle(scratch, target)
            for name in _FOLDERS:
                (scratch / name).mkdir(parents=True)
            try:
                yield scratch
            finally:
                _settle(scratch, target)
    finally:
        lock.unlink(missing_ok=True)
        for folder in (work, target):
            with contextlib.suppress(OSError):  # only if it is empty
                folder.rmdir()


def _settle(scratch: Path, target: Path) -> None:
    """Move a sealed `scratch` into `target`, and drop any other. If this is cut short, a second call goes on."""
    if (scratch / MANIFEST).exists():
        for name in _FOLDERS:
            if (scratch / name).exists():
                shutil.rmtree(target / name, ignore_errors=True)
                (scratch / name).replace(target / name)
            with contextlib.suppress(OSError):  # only if it is empty
                (target / name).rmdir()
        (scratch / MANIFEST).replace(target / MANIFEST)
    shutil.rmtree(scratch, ignore_errors=True)
