"""LoRA on the queries and values of the last blocks, shared by FedAvg, under a linear head.

python launch.py --config=examples/lora_method.py --config.method.rank=8
"""

from dataclasses import dataclass

import c2prompt_jax as c2
from c2prompt_jax import methods


def features(backbone, lora, hidden):
    """`lora` maps a block's number to the factors of its projections."""
    return backbone.with_lora(lora).finish(hidden, min(lora))


@methods.pytree
class LoraObjective(methods.Objective):
    def logits(self, backbone, params, own, batch):
        return methods.apply_head(params["head"], features(backbone, params["prompts"], batch.hidden))

    def terms(self, backbone, params, own, batch):
        logits = self.logits(backbone, params, own, batch)
        return {"cross_entropy": c2.losses.cross_entropy(logits, batch.labels, batch.class_mask)}, None


@methods.pytree
class LoraPredictor(methods.Predictor):
    lora: dict
    classifier: methods.Classifier

    def predict(self, backbone, hidden, query, task):
        return self.classifier(features(backbone, self.lora, hidden), task)


@methods.register
class Lora(methods.Method):
    @dataclass(frozen=True)
    class Settings:
        name: str = "lora"
        first_block: int = 6
        rank: int = 4

    def __init__(self, settings, federation):
        super().__init__(settings, federation)
        federation.check_blocks("method.first_block", (settings.first_block,))
        self.first_block = settings.first_block

    def init(self):
        federation, blocks = self.federation, range(self.first_block, self.federation.depth)
        lora = federation.backbone.initial_lora(federation.key("lora"), blocks, ("query", "value"), self.settings.rank)
        return {"lora": lora, "heads": methods.initial_heads(federation)}

    def train(self, state, now, clients):
        uploads, _ = methods.train_shared(LoraObjective(), state["lora"], state["heads"], self.federation, now, clients)
        return state, uploads

    def commit(self, state, now, uploads):
        heads = methods.store_heads(state["heads"], self.federation, now, uploads)
        return {"lora": methods.store_shared(state["lora"], uploads), "heads": heads}

    def predictor(self, state, now):
        return LoraPredictor(state["lora"], methods.Classifier.of(state["heads"], self.federation, now))


def get_config(method="lora"):
    return c2.get_config("quickstart", method)
