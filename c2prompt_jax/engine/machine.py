"""The machine that a run is on: its cache of compiled programs, and the ways in which it runs short."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import jax
from jax.experimental.compilation_cache import compilation_cache

from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.settings import RuntimeSettings
from c2prompt_jax.storage import cache_folder


def use_compilation_cache(runtime: RuntimeSettings) -> None:
    """Keeps compiled programs between runs, unless the user has told JAX where to."""
    if runtime.compilation_cache and not jax.config.values["jax_compilation_cache_dir"]:
        folder = cache_folder(runtime) / "compiled"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Whoever can write here can run code as this user.
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@contextmanager
def plain_failures() -> Iterator[None]:
    """Turns a full disk, an unusable file or a lack of memory into a message with the remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise C2PromptError(
                f"The disk is full ({error}). Free some space, then run the same command again."
            ) from error
        raise C2PromptError(f"A file could not be read or written: {error}") from error
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)):
            raise
        raise C2PromptError(
            "The device ran out of memory. Set runtime.memory_gb below what it has, or lower runtime.client_chunk, "
            "runtime.micro_batch or runtime.keep_gb. The run can resume with those changed."
        ) from error
