"""LoRA (Hu et al., ICLR 2022) under FedAvg: one pair of factors for all tasks, each averaged by itself."""

from dataclasses import dataclass
from typing import ClassVar

from c2prompt_jax.base.schema import Count, Index, Positive
from c2prompt_jax.methods.parts.encoders import Lora, Projections, blocks_from
from c2prompt_jax.methods.parts.tuning import Tuning, TuningSettings


@dataclass(frozen=True)
class Settings(TuningSettings):
    name: str = "fed_lora"
    encoder_learning_rate: Positive | None = 3e-4
    first_block: Index = 0
    rank: Count = 16
    projections: Projections = ("query", "value")


class FedLora(Tuning):
    Settings = Settings
    config_defaults: ClassVar = {"train.learning_rate": 3e-4}

    def build_encoder(self) -> Lora:
        settings = self.settings
        return Lora(blocks_from(settings.first_block, self.federation), settings.projections, settings.rank)


build = FedLora
