"""From `ml_collections` configs to validated, frozen settings."""

from c2prompt_jax.config.editing import configured, fast, fields_in, get_config, set_field
from c2prompt_jax.config.resolving import (
    as_trusted,
    base_config,
    defaults_of,
    digest_of,
    experiment_fields,
    flatten,
    resolve,
    resolve_stored,
)

__all__ = [
    "as_trusted",
    "base_config",
    "configured",
    "defaults_of",
    "digest_of",
    "experiment_fields",
    "fast",
    "fields_in",
    "flatten",
    "get_config",
    "resolve",
    "resolve_stored",
    "set_field",
]
