"""Where JAX's disk cache is, and keeping a stage out of it when our own store has that stage."""

import contextlib
import uuid
from pathlib import Path

import jax

_USUAL_BUDGET = 2**33


def folder() -> Path | None:
    """The folder of JAX's cache, if that is on and is no remote bucket."""
    name = jax.config.values["jax_compilation_cache_dir"]
    is_on = name and jax.config.values["jax_enable_compilation_cache"] and "://" not in str(name)
    return Path(name).absolute() if is_on else None


def budget() -> int:
    """The bytes that our stages and their weights may take in that folder."""
    given = jax.config.values["jax_compilation_cache_max_size"]
    return _USUAL_BUDGET if given < 0 else given


def program_name(*, shared: bool) -> str:
    """A name for a stage's function. Unless it is `shared`, JAX's cache does not find the stage.

    An executable that came out of that cache loses its code when it is serialised again, and fails only when it runs.
    """
    return "run" if shared else f"run_{uuid.uuid4().hex}"


def forget(name: str) -> None:
    """Remove what JAX has written for a function that nobody will ask for again."""
    if name != program_name(shared=True) and (cache := folder()) is not None:
        with contextlib.suppress(OSError):
            for entry in cache.glob(f"jit_{name}-*"):
                entry.unlink()
