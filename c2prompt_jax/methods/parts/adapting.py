"""The choice of what a method trains under its head: LoRA, a prefix, or nothing."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from c2prompt_jax.base.messages import note
from c2prompt_jax.base.schema import Count, Index, Positive, PrefixLength
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.parts.encoders import Encoder, FrozenFeature, Lora, Prefix, blocks_from
from c2prompt_jax.methods.parts.tuning import State, Tuning, TuningSettings
from c2prompt_jax.scenarios.rounds import Round

DEFAULTS = {"train.learning_rate": 3e-4}  # With the settings below, they are `fed_lora`'s.


@dataclass(frozen=True)
class AdaptingSettings(TuningSettings):
    encoder_learning_rate: Positive | None = 3e-4
    tunes: Literal["lora", "prefix", "head"] = "lora"
    first_block: Index = 0
    rank: Count = 16
    prompt_length: PrefixLength = 8


def chosen_encoder(settings: Any, federation: Federation) -> Encoder:
    if settings.tunes == "head":
        return FrozenFeature(())
    blocks = blocks_from(settings.first_block, federation)
    return (
        Lora(blocks, ("query", "value"), settings.rank)
        if settings.tunes == "lora"
        else Prefix(blocks, settings.prompt_length)
    )


class Adapting(Tuning):
    config_defaults: ClassVar = DEFAULTS

    def build_encoder(self) -> Encoder:
        return chosen_encoder(self.settings, self.federation)


class DomainAdapting(Adapting):
    """It adapts to the clients without labels, which a rule's weights by labelled images would leave out."""

    weighs_clients_itself = True

    @classmethod
    def uses_unlabelled(cls, settings: Any) -> bool:
        return True

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        if not now.unlabelled.any():
            note(
                f"No client is without labels, so {self.settings.name} has nothing to adapt to, and is FedAvg. "
                "See scenario.unlabelled."
            )
        return state
