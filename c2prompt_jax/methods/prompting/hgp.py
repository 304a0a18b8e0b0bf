"""HGP (Salami et al., TMLR 2025): one shared prefix, and a head that the server rebalances over all classes so far."""

from dataclasses import dataclass
from typing import ClassVar

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.schema import Blocks, Count, Index, Positive, PrefixLength
from c2prompt_jax.methods import Clients, Round, pytree
from c2prompt_jax.methods.parts.encoders import Prefix
from c2prompt_jax.methods.parts.gaussians import Refit, WithGaussians, no_gaussians, store_gaussians
from c2prompt_jax.methods.parts.tuning import State, TaskLoss, Tuning, TuningSettings
from c2prompt_jax.methods.recipe import Optimizer


@dataclass(frozen=True)
class Settings(TuningSettings):
    name: str = "hgp"
    blocks: Blocks = (0, 1, 2, 3, 4)
    prompt_length: PrefixLength = 200
    refit_epochs: Index = 5
    refit_samples: Count = 256
    refit_learning_rate: Positive = 1e-3
    variance_factor: Positive = 3.0


@pytree
class PrefixLoss(TaskLoss, WithGaussians):
    pass


class Hgp(Tuning):
    Settings = Settings
    config_defaults: ClassVar = {"train.learning_rate": 1e-3, "train.clip_norm": 1.0}

    def build_encoder(self) -> Prefix:
        return Prefix(self.settings.blocks, self.settings.prompt_length)

    def init(self) -> State:
        return super().init() | {"gaussians": no_gaussians(self.federation)}

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        return state, self.train_model(PrefixLoss(self.encoder), state["model"], now, clients, summarise=True)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        assert uploads.statistics is not None
        model, settings = super().commit(state, now, uploads)["model"], self.settings
        gaussians = store_gaussians(state["gaussians"], now, uploads.statistics, uploads.active)
        budget = settings.refit_learning_rate, settings.refit_epochs, settings.refit_samples
        refit = Refit(Optimizer("sgd", momentum=0.9), *budget, settings.variance_factor, temperature=0.1)
        head = refit(model["head"], gaussians, now.started, self.federation, now)
        return {"model": model | {"head": head}, "gaussians": gaussians}


build = Hgp
