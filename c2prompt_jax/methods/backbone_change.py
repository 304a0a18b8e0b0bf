"""Drift compensation (Gomez-Villa et al., ECCV 2024), solved from sums: how features change with the backbone."""

from typing import TYPE_CHECKING

import jax
from jax.tree_util import Partial

from c2prompt_jax.base.arrays import Array
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.equations.drift import Drift, PairedSums, fit_drift
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.feature_statistics import paired_sums
from c2prompt_jax.methods.markers import AtClient, Symmetric
from c2prompt_jax.methods.objective import Batch
from c2prompt_jax.scenarios.rounds import Round

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


def measure_drift(old_backbone: "Backbone", now: Round, clients: Clients) -> Drift:
    """On the images that the clients have in the first round with the new backbone. No label is read."""
    function = Partial(_paired_sums, AtClient(old_backbone))
    sums = PairedSums(**clients.pool("drift", function, who=now.active, augment=False))
    if sums.images < 2:
        raise C2PromptError(
            "A change of backbone is measured on the first new phase's images, and it has fewer than 2."
        )
    return fit_drift(sums, distinct_share=clients.repeats.distinct_share_in(now.phase))


def _paired_sums(
    old_backbone: "Backbone", backbone: "Backbone", own: None, batch: Batch
) -> dict[str, Array | Symmetric]:
    size = old_backbone.architecture.image_size
    pixels = jax.image.resize(batch.pixels, (len(batch.pixels), size, size, 3), "bilinear")
    return paired_sums(old_backbone.finish(old_backbone.embed(pixels), 0), batch.query, batch.mask)
