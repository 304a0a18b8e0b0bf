import os
import signal
import tempfile
from pathlib import Path

# The tests compile far more than they compute. These must be set before JAX is imported.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_gpu_autotune_level=0")
# Many tests compare runs bit for bit, and a GPU otherwise adds scattered values in whatever order they arrive.
os.environ["XLA_FLAGS"] += " --xla_gpu_exclude_nondeterministic_ops=true"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers and their children share any GPU.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="c2prompt-tests-")
    os.environ["C2PROMPT_CACHE"] = _cache.name
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_cache.name}/compiled")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import pytest

# A shell that starts the tests in the background makes them, and so their children, ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def assets():
    """The folder with `reference/` and `data/`, which are third parties' files and not in the repository."""
    if "C2PROMPT_TEST_ASSETS" not in os.environ:
        pytest.skip("C2PROMPT_TEST_ASSETS is not set")
    return Path(os.environ["C2PROMPT_TEST_ASSETS"]).absolute()


@pytest.fixture(scope="session")
def pretrained():
    """Loads a backbone from the Hub, or skips the test if it cannot be had."""
    from c2prompt_jax.backbone.loading import load_weights
    from c2prompt_jax.base.errors import C2PromptError
    from c2prompt_jax.base.settings import BackboneSettings

    def load(name, image_size, **overrides):
        try:
            return load_weights(BackboneSettings(name, image_size, **overrides)).backbone
        except C2PromptError as error:
            if "not cached" not in str(error):
                raise
            pytest.skip(f"{name} is not cached, and the Hub cannot be reached")

    return load


@pytest.fixture
def own_methods(monkeypatch):
    """Forgets the methods that a test registers."""
    monkeypatch.setattr("c2prompt_jax.methods.registry._USERS", {})
