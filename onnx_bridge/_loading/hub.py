"""Files on the Hugging Face Hub, which come from its cache when the Hub is out of reach."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import TypedDict

from onnx_bridge._graph.errors import InputError, UnsupportedError
from onnx_bridge._graph.signals import reraise_if_from_handler

_SCHEME = re.compile(r"\s*hf:/+", re.IGNORECASE)  # `Path` leaves one slash of the two


class _Repository(TypedDict):
    repo_id: str
    repo_type: str
    revision: str | None


@dataclasses.dataclass(frozen=True)
class HubPath:
    """A file or folder in one revision of a repository."""

    repository: _Repository
    path: PurePosixPath

    @classmethod
    def parse(cls, source: object) -> "HubPath | None":
        """None unless `source` starts with hf://."""
        if not isinstance(source, (str, os.PathLike)) or not (scheme := _SCHEME.match(text := os.fsdecode(source))):
            return None
        try:
            uri = _client().parse_hf_uri(f"hf://{text[scheme.end() :].strip()}")
        except ValueError as error:
            raise InputError(f"a model on the Hub is written hf://owner/repo/file.onnx. {error}") from None
        return cls(
            {"repo_id": uri.id, "repo_type": uri.type, "revision": uri.revision}, PurePosixPath(uri.path_in_repo)
        )

    def at(self, path: PurePosixPath) -> "HubPath":
        return dataclasses.replace(self, path=path)

    def download(self) -> Path:
        """The file in the cache, where it has the same neighbours as in the repository."""
        if not self.path.name:
            raise InputError(f"name a file of the repository, as in hf://{self.repository['repo_id']}/model.onnx")
        with self._reporting(f"download '{self.path}' from"):
            return Path(_client().hf_hub_download(filename=str(self.path), **self.repository))

    def listing(self) -> list[PurePosixPath]:
        """Every file of the repository."""
        hub = _client()
        with self._reporting("list the files of"):
            try:
                return list(map(PurePosixPath, hub.list_repo_files(**self.repository)))
            except Exception as error:
                reraise_if_from_handler(error)
                try:
                    folder = Path(hub.snapshot_download(**self.repository, local_files_only=True, allow_patterns=[]))
                except hub.errors.LocalEntryNotFoundError:
                    raise error from None
        names = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}
        # A model that is not in the cache is listed too, so that another variant is not taken in its place.
        with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
            names |= {file.path for file in hub.get_cached_repo_tree(**self.repository) if file.path.endswith(".onnx")}
        return list(map(PurePosixPath, sorted(names)))

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub's client raises its HTTP library's errors as well as its own
            reraise_if_from_handler(error)
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"cannot {action} {self.repository['repo_id']}: {cause}") from None


def _client() -> ModuleType:
    try:
        import huggingface_hub.errors
    except ImportError:
        raise UnsupportedError(
            'hf:// needs huggingface_hub: run `pip install ".[hub]"` in the jaxops checkout'
        ) from None
    return huggingface_hub
