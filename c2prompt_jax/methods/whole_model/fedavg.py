"""Plain fine-tuning under FedAvg (McMahan et al., AISTATS 2017). Nothing protects earlier tasks."""

from dataclasses import dataclass

from c2prompt_jax.methods import Clients, Round
from c2prompt_jax.methods.parts.tuning import ModelLoss, State
from c2prompt_jax.methods.parts.whole_model import WholeModel, WholeModelSettings


@dataclass(frozen=True)
class Settings(WholeModelSettings):
    name: str = "fedavg"


class FedAvg(WholeModel):
    Settings = Settings

    def play_round(self, state: State, now: Round, clients: Clients) -> State:
        return {"model": self.averaged(ModelLoss(self.encoder), state["model"], now, clients)[0]}


build = FedAvg
