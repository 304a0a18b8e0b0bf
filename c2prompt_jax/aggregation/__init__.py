"""Rules for the server, as small pieces that chain into the same type. `docs/aggregators.md` is the guide."""

from c2prompt_jax.aggregation.attention import attention, class_aware, class_aware_weights, matched
from c2prompt_jax.aggregation.averaging import (
    average,
    fedadam,
    fedavg,
    fedavgm,
    fedyogi,
    keep_own,
    mix,
    server_optimizer,
)
from c2prompt_jax.aggregation.client_drift import moon, scaffold
from c2prompt_jax.aggregation.client_side import ask, class_sums, fedprox, fisher, penalise, proximal
from c2prompt_jax.aggregation.combinators import blend, chain, schedule, with_heads
from c2prompt_jax.aggregation.generalization import generalization_adjustment
from c2prompt_jax.aggregation.interface import ClientModel, Rule, Uploads, apply, initial_state
from c2prompt_jax.aggregation.robust import krum, median, trimmed_mean
from c2prompt_jax.aggregation.updates import add_noise, clip, quantise

__all__ = [
    "ClientModel",
    "Rule",
    "Uploads",
    "add_noise",
    "apply",
    "ask",
    "attention",
    "average",
    "blend",
    "chain",
    "class_aware",
    "class_aware_weights",
    "class_sums",
    "clip",
    "fedadam",
    "fedavg",
    "fedavgm",
    "fedprox",
    "fedyogi",
    "fisher",
    "generalization_adjustment",
    "initial_state",
    "keep_own",
    "krum",
    "matched",
    "median",
    "mix",
    "moon",
    "penalise",
    "proximal",
    "quantise",
    "scaffold",
    "schedule",
    "server_optimizer",
    "trimmed_mean",
    "with_heads",
]
