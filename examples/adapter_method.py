"""A new method, in a config file: a low-rank adapter before one block, shared by FedAvg, under a linear head.

python launch.py --config=examples/adapter_method.py --config.method.rank=8
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

import c2prompt_jax as c2
from c2prompt_jax import methods


def features(backbone, block, adapter, hidden):
    return backbone.finish(hidden + jax.nn.gelu(hidden @ adapter["down"]) @ adapter["up"], block)


@methods.pytree
class AdapterObjective(methods.Objective):
    block: int = field(metadata=methods.STATIC)

    def logits(self, backbone, params, own, batch):
        return methods.apply_head(params["head"], features(backbone, self.block, params["prompts"], batch.hidden))

    def terms(self, backbone, params, own, batch):
        logits = self.logits(backbone, params, own, batch)
        return {"cross_entropy": c2.losses.cross_entropy(logits, batch.labels, batch.class_mask)}, None


@methods.pytree
class AdapterPredictor(methods.Predictor):
    adapter: dict
    classifier: methods.Classifier
    block: int = field(metadata=methods.STATIC)

    def predict(self, backbone, hidden, query, task):
        return self.classifier(features(backbone, self.block, self.adapter, hidden), task)


@methods.register
class Adapter(methods.Method):
    @dataclass(frozen=True)
    class Settings:
        name: str = "adapter"
        block: int = 7
        rank: int = 4

    def __init__(self, settings, federation):
        super().__init__(settings, federation)
        federation.check_blocks("method.block", (settings.block,))
        self.first_block = settings.block

    def init(self):
        width, rank = self.federation.width, self.settings.rank
        down = jax.random.normal(jax.random.key(self.federation.seed), (width, rank)) / width**0.5
        return {
            "adapter": {"down": down, "up": jnp.zeros((rank, width))},
            "heads": methods.initial_heads(self.federation),
        }

    def train(self, state, now, clients):
        objective = AdapterObjective(self.first_block)
        uploads, _ = methods.train_shared(objective, state["adapter"], state["heads"], self.federation, now, clients)
        return state, uploads

    def commit(self, state, now, uploads):
        return {
            "adapter": methods.store_shared(state["adapter"], uploads),
            "heads": methods.store_heads(state["heads"], self.federation, now, uploads),
        }

    def predictor(self, state, now):
        classifier = methods.Classifier.of(state["heads"], self.federation, now)
        return AdapterPredictor(state["adapter"], classifier, self.first_block)


def get_config(method="adapter"):
    return c2.get_config("quickstart", method)
