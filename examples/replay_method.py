"""Replay: one head over all classes, trained on each batch together with exemplars that never leave their client.

python launch.py --config=examples/replay_method.py --config.method.exemplars=40
"""

from dataclasses import dataclass

import jax

import c2prompt_jax as c2
from c2prompt_jax import methods


@methods.pytree
class ReplayObjective(methods.Objective):
    """`params` is the head, and `own` is the client's exemplars."""

    seen_classes: jax.Array

    def logits(self, backbone, params, own, batch):
        return methods.apply_head(params, batch.query)[:, batch.classes]

    def terms(self, backbone, params, own, batch):
        def loss(examples):
            logits = methods.apply_head(params, examples.query)
            return c2.losses.cross_entropy(logits, examples.real_labels, self.seen_classes)

        replayed = own.draw(batch)  # It has `pixels` too, for a method that adapts the backbone.
        return {"cross_entropy": loss(batch), "replay": loss(replayed) * replayed.mask}, None


@methods.pytree
class ReplayPredictor(methods.Predictor):
    classifier: methods.Classifier

    def predict(self, backbone, hidden, query, task):
        return self.classifier(query, task)


@methods.register
class Replay(methods.Method):
    @dataclass(frozen=True)
    class Settings:
        name: str = "replay"
        exemplars: int = 20  # At each client.

    def init(self):
        return methods.initial_class_head(self.federation)

    def initial_client_memory(self):
        return {"exemplars": methods.Exemplars.empty(self.federation, self.settings.exemplars)}

    def train(self, head, now, clients):
        objective, own = ReplayObjective(self.federation.seen_classes(now)), methods.Memory("exemplars")
        uploads, _ = methods.train_copies(objective, head, self.federation, now, clients, own)
        return head, uploads

    def commit(self, head, now, uploads):
        return methods.store_shared(head, uploads)

    def end_phase(self, head, now, clients):
        methods.keep_exemplars(clients, "exemplars", who=now.leaving)
        return head

    def predictor(self, head, now):
        return ReplayPredictor(methods.Classifier.of_classes(head, self.federation))


def get_config(method="replay"):
    return c2.get_config("quickstart", method)
