"""CCVR (Luo et al., NeurIPS 2021): after FedAvg, the server refits the head on features from the clients' Gaussians."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from c2prompt_jax.base.schema import Count, Index, Positive, PrefixLength
from c2prompt_jax.methods import Clients, Round
from c2prompt_jax.methods.parts.adapting import chosen_encoder
from c2prompt_jax.methods.parts.encoders import Encoder
from c2prompt_jax.methods.parts.gaussians import Refit, WithGaussians, no_gaussians, store_gaussians
from c2prompt_jax.methods.parts.tuning import State, finished
from c2prompt_jax.methods.parts.whole_model import WholeModel, WholeModelSettings
from c2prompt_jax.methods.recipe import Optimizer


@dataclass(frozen=True)
class Settings(WholeModelSettings):
    name: str = "ccvr"
    encoder_learning_rate: Positive | None = 1e-3
    tunes: Literal["weights", "lora", "prefix", "head"] = "weights"
    rank: Count = 16
    prompt_length: PrefixLength = 8
    all_classes: bool = False
    refit_epochs: Index = 5
    refit_samples: Count = 256
    refit_learning_rate: Positive = 0.01


class Ccvr(WholeModel):
    Settings = Settings
    config_defaults: ClassVar = {"train.learning_rate": 1e-3}

    def build_encoder(self) -> Encoder:
        tunes_weights = self.settings.tunes == "weights"
        return super().build_encoder() if tunes_weights else chosen_encoder(self.settings, self.federation)

    def init(self) -> State:
        return super().init() | {"gaussians": no_gaussians(self.federation)}

    def play_round(self, state: State, now: Round, clients: Clients) -> State:
        model, sums = self.averaged(WithGaussians(self.encoder), state["model"], now, clients, summarise=True)
        gaussians, settings = store_gaussians(state["gaussians"], now, sums, clients.answered), self.settings
        optimizer = Optimizer("sgd", momentum=0.9, schedule="cosine")
        refit = Refit(optimizer, settings.refit_learning_rate, settings.refit_epochs, settings.refit_samples, 1.0, 0.1)
        holdings = now.started if settings.all_classes else now.started & ~finished(now)
        head = refit(model["head"], gaussians, holdings, self.federation, now)
        return {"model": model | {"head": head}, "gaussians": gaussians}


build = Ccvr
