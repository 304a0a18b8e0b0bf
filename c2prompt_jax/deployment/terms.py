"""What a site must have in common with the server: the code, the weights, the preprocessing and the config."""

import json
from collections.abc import Mapping
from typing import Any

from c2prompt_jax.backbone.loading import Weights
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import some
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.config.fingerprints import describe_choice, describe_method
from c2prompt_jax.store.identity import defining_fields
from c2prompt_jax.version import __version__

FORMAT = 1  # Of the messages.

# They say where files are and how they are laid out. The weights are compared by their checksums.
FREE_AT_A_SITE = (
    *("data.layout", "data.columns", "data.image_folder", "data.missing"),
    *("backbone.name", "backbone.by_client"),
)


def terms_of(settings: Settings, weights: Weights, is_secure: bool) -> dict[str, Any]:
    shape, fields = weights.backbone.architecture, defining_fields(settings.to_dict())
    terms = {
        "the version of c2prompt_jax": [__version__, FORMAT],
        "the weights": [each.fingerprint for each in (weights, *weights.by_client)],
        "the backbone's preprocessing": [shape.pixel_mean, shape.pixel_std, shape.epsilon],
        "the method's source": describe_method(settings.method.name),
        "the rule's source": describe_choice(settings.aggregator),
        "secure-aggregation": is_secure,
        **{name: value for name, value in fields.items() if name not in FREE_AT_A_SITE},
        "revision": weights.revision,  # For a site to load the same commit. It is not compared.
    }
    return dict(json.loads(json.dumps(terms)))


def require_same_terms(own: Mapping[str, Any], servers: Mapping[str, Any]) -> None:
    if names := [name for name in {**own, **servers} if name != "revision" and own.get(name) != servers.get(name)]:
        differences = (f"{name} ({own.get(name)!r}, where the server has {servers.get(name)!r})" for name in names)
        raise C2PromptError(f"it differs from the server in {some(differences, 2)}")
