"""The machines that a run is on: joining them, their cache of compiled programs, and the ways in which they fail."""

import errno
import os
import platform
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.base.settings import RuntimeSettings
from c2prompt_jax.base.storage import cache_folder
from c2prompt_jax.version import __version__

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")
_MOST_MEMORY_MAPS = 30_000  # Linux allows a process 65,530 by default.


def versions() -> dict[str, str]:
    ours = {"c2prompt_jax": __version__, "python": platform.python_version()}
    return ours | {name: metadata.version(name) for name in _LIBRARIES}


def allow_cpu() -> None:
    """Adds the CPU to JAX_PLATFORMS, last so that it is not the default. It must come before any use of a device."""
    if (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def join_hosts(runtime: RuntimeSettings) -> None:
    """Connects this process to the others of a run on several hosts. It must come before any use of a device."""
    address = runtime.coordinator, runtime.processes, runtime.process_id
    if jax.distributed.is_initialized() or (address == (None, None, None) and not runtime.distributed):
        return
    if not runtime.distributed and None in address:
        raise C2PromptError(
            "Give runtime.coordinator, runtime.processes and runtime.process_id together, "
            "or set runtime.distributed=true to have JAX find them on a TPU pod or under SLURM."
        )
    try:
        jax.distributed.initialize(
            *address,
            cluster_detection_method=None if runtime.distributed else "deactivate",
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or runtime.coordinator,
            heartbeat_timeout_seconds=runtime.host_timeout,
            shutdown_timeout_seconds=runtime.host_timeout,
        )
    except (RuntimeError, ValueError) as error:
        raise C2PromptError(f"Could not join the other hosts: {first_line(error)}") from error


def require_agreement(what: str, value: object) -> None:
    """Hosts that differ would wait for each other for ever."""
    if jax.process_count() > 1:
        checksums = multihost_utils.process_allgather(np.uint32(zlib.crc32(repr(value).encode())))
        if len(set(checksums.tolist())) > 1:
            raise C2PromptError(f"The hosts differ in {what}. Give them the same command, data and work directory.")


def device_memory(runtime: RuntimeSettings) -> float:
    """The bytes that each device can be planned with: the least of any host's."""
    stats = jax.local_devices()[0].memory_stats() or {}
    gigabytes = runtime.memory_gb or stats.get("bytes_limit", _host_memory() / 2 / jax.local_device_count()) / 1e9
    if jax.process_count() > 1:
        gigabytes = multihost_utils.process_allgather(np.float32(gigabytes)).min()
    return float(gigabytes) * 1e9


def _host_memory() -> int:
    """Containers and cluster jobs get less than the machine has."""
    limits = [int(psutil.virtual_memory().total)]
    with suppress(OSError):
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2])
        files = [folder / "memory.max" for folder in (group, *group.parents)]
        limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdecimal()]
    return min(limits)


def use_compilation_cache(runtime: RuntimeSettings) -> None:
    """Keeps compiled programs between runs, unless the user has told JAX where to."""
    if runtime.compilation_cache and not jax.config.values["jax_compilation_cache_dir"]:
        folder = cache_folder(runtime) / "compiled"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Whoever can write here can run code as this user.
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def release_compiled_programs() -> None:
    """Drops the compiled programs of earlier runs once they are many.

    A run's programs for the CPU hold thousands of memory maps, and a process that has none left aborts.
    """
    if sys.platform == "linux" and Path("/proc/self/maps").read_bytes().count(b"\n") > _MOST_MEMORY_MAPS:
        jax.clear_caches()


@contextmanager
def plain_failures() -> Iterator[None]:
    """Turns a full disk, an unusable file, a lack of memory or a lost host into a message with the remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise C2PromptError(
                f"The disk is full ({error}). Free some space, then run the same command again."
            ) from error
        raise C2PromptError(f"A file could not be read or written: {error}") from error
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        reason = "" if isinstance(error, C2PromptError) else str(error)
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in reason or "Out of memory" in reason:
            raise C2PromptError(
                "The device ran out of memory. Set runtime.memory_gb below what it has, or lower runtime.client_chunk, "
                "runtime.micro_batch or runtime.keep_gb. The run can resume with those changed."
            ) from error
        if jax.distributed.is_initialized() and re.search("Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED", reason):
            raise C2PromptError("Lost contact with another host. Start them all again to resume.") from error
        raise
