"""Rules against client drift, for clients that train copies of one model on unlike images."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from c2prompt_jax.aggregation.averaging import average, fedavg
from c2prompt_jax.aggregation.built_in import built_in
from c2prompt_jax.aggregation.client_side import penalise
from c2prompt_jax.aggregation.combinators import chain, schedule, with_heads
from c2prompt_jax.aggregation.interface import ClientMemory, ClientModel, LocalTraining, Rule, Uploads, as_rule
from c2prompt_jax.base.arrays import Array, PyTree, unit, where_rows
from c2prompt_jax.base.schema import Index, NonNegative, Positive


def _zeros_like(model: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, model)


def _next_control(control: PyTree, mean: PyTree, training: LocalTraining) -> PyTree:
    """c_k − c + (θ − w)/(τη), which is the mean of the client's gradients over its steps."""
    return jax.tree.map(
        lambda own, shared, start, end, size: own - shared + (start - end) / size, control, mean, *training
    )


def _correction(model: ClientModel, batch: Any) -> Array:
    """⟨c − c_k, w − θ⟩, whose gradient is SCAFFOLD's correction."""
    products = jax.tree.map(
        lambda shared, own, value, start: ((shared - own) * (value - start)).sum(),
        model.means["control"],
        model.memory["control"],
        (model.prompts, model.head),
        (model.previous, model.previous_head),
    )
    return jnp.asarray(sum(jax.tree.leaves(products)))


def _unweighted_mean(uploads: Uploads) -> PyTree:
    return average(uploads, uploads.active)


_CONTROL = ClientMemory(_zeros_like, _next_control, shares_mean=True, needs_plain_sgd=True)
_LAST_PROMPTS = ClientMemory(
    init=lambda model: (jnp.array(False), _zeros_like(model[0])),
    update=lambda entry, mean, training: (jnp.array(True), training.trained[0]),
)


@built_in
def scaffold(first_round: Index = 0) -> Rule:
    """Adds to each gradient the mean of all clients' gradients less the client's own (Karimireddy et al., 2020).

    It needs plain SGD, and doubles the traffic. Before `first_round`, it is FedAvg.
    """
    corrected = replace(penalise(control=_correction), memories={"control": _CONTROL}, needs_one_model=True)
    mean = replace(as_rule(_unweighted_mean), reads_histograms=False)
    return _from_round(first_round, chain(corrected, with_heads(mean)))


@built_in
def moon(mu: NonNegative = 1.0, temperature: Positive = 0.5, first_round: Index = 0) -> Rule:
    """Draws features towards the received model's, and away from those of the client's last model (Li et al., 2021).

    Before `first_round`, it is FedAvg.
    """

    def contrast(model: ClientModel, batch: Any) -> Array:
        has_trained, last = model.memory["last_prompts"]
        references = where_rows(has_trained, last, model.previous), model.previous
        of_last, of_received = (unit(model.features(batch, prompts)) for prompts in references)
        nearer_last = (unit(model.features(batch)) * (of_last - of_received)).sum(1)
        return mu * jax.nn.softplus(nearer_last / temperature)

    contrasted = replace(penalise(contrast=contrast), memories={"last_prompts": _LAST_PROMPTS}, needs_one_model=True)
    return _from_round(first_round, chain(contrasted, fedavg()))


def _from_round(first_round: int, rule: Rule) -> Rule:
    return schedule({0: fedavg(), first_round: rule}) if first_round else rule
