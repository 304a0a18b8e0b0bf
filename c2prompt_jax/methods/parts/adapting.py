"""The choice of what a method trains under its head: LoRA, a prefix, or nothing."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from c2prompt_jax.base.schema import Count, Index, Positive, PrefixLength
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.parts.encoders import Encoder, FrozenFeature, Lora, Prefix, blocks_from
from c2prompt_jax.methods.parts.tuning import Tuning, TuningSettings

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
