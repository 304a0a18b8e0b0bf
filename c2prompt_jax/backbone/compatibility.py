"""Finds a Flax that is too old for the installed JAX. pip accepts such a pair, and Colab has shipped one."""

from importlib import metadata

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.text import natural_key

# JAX 0.11 removed jax.core.get_opaque_trace_state, which Flax called until 0.12.7.
_JAX, _FLAX = "0.11", "0.12.7"


def require_matching_flax() -> None:
    jax, jaxlib, flax = map(metadata.version, ("jax", "jaxlib", "flax"))
    if natural_key(jax) >= natural_key(_JAX) and natural_key(flax) < natural_key(_FLAX):
        raise C2PromptError(
            f"flax {flax} does not work with jax {jax}. This mends it and keeps your JAX (in a notebook, restart the "
            f'session afterwards):\n  pip install "flax>={_FLAX}" jax=={jax} jaxlib=={jaxlib}'
        )
