"""Generalization Adjustment (Zhang et al., CVPR 2023): a client that the average serves badly gains weight in it."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from c2prompt_jax.aggregation.averaging import average, client_shares, for_everyone
from c2prompt_jax.aggregation.built_in import built_in
from c2prompt_jax.aggregation.combinators import with_heads
from c2prompt_jax.aggregation.interface import ClientModel, Diagnostics, Rule, Uploads
from c2prompt_jax.base.arrays import Array, PyTree, einsum
from c2prompt_jax.base.schema import NonNegative
from c2prompt_jax.equations.losses import cross_entropy


class _State(NamedTuple):
    weights: Array  # [K]
    own_losses: Array  # [K] of the models that the clients trained in the last round
    delivered: Array  # [K] who did so


def _losses(model: ClientModel, batch: Any) -> dict[str, Array]:
    by_image = {
        "own": cross_entropy(model.logits(batch), batch.labels, batch.class_mask),
        "average": cross_entropy(
            model.logits(batch, model.previous, model.previous_head), batch.labels, batch.class_mask
        ),
        "progress": jnp.full(len(batch.mask), model.progress),
    }
    return {name: einsum("b,b->", values, batch.mask * 1.0) for name, values in by_image.items()}


@built_in
def generalization_adjustment(step: NonNegative = 0.2) -> Rule:
    """Averages by weights that start equal in each phase, and move towards the clients with the largest gap.

    A client's gap is the loss of the average on its images, less that of the model which it gave to that average.
    The largest gap moves a weight by `step` times an equal share, and this falls to 0 over the phase.
    """

    def init(uploads: Uploads) -> _State:
        return _State(jnp.ones(len(uploads.active)), jnp.zeros(len(uploads.active)), jnp.zeros_like(uploads.active))

    def update(uploads: Uploads, state: _State, key: Array) -> tuple[PyTree, _State, Diagnostics]:
        assert uploads.statistics is not None
        active, count = uploads.active, jnp.maximum(uploads.active.sum(), 1)
        means = {name: total / jnp.maximum(uploads.images, 1) for name, total in uploads.statistics["gap"].items()}
        progress = jnp.max(means["progress"], where=active, initial=0)
        gaps = jnp.where(active & state.delivered & (progress > 0), means["average"] - state.own_losses, 0)
        moved = state.weights + step * (1 - progress) * gaps / jnp.maximum(jnp.abs(gaps).max(), 1e-12)
        # They are kept in units of an equal share, so that a client that sat a round out keeps its standing.
        weights = jnp.where(progress > 0, moved.clip(0, count), 1)
        parts = client_shares(uploads, weights)
        state = _State(jnp.where(active, parts * count, weights), jnp.where(active, means["own"], 0), active)
        return average(uploads, parts), state, {"weights": for_everyone(uploads, parts), "shares": parts}

    return with_heads(Rule(init, update, requests={"gap": _losses}, reads_histograms=False, needs_one_model=True))
