"""Measures what compensation tokens do to features, on the first phase of the tuning config.

python experiments/inside_lcdc.py --data CIFAR_100_FOLDER
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np

import c2prompt_jax as c2
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.methods.parts.prompts.compensation import Compensation
from c2prompt_jax.runner.engine import Engine

HERE = Path(__file__).parent
SEEDS, EPOCHS = (100, 101, 102), (1, 5)


@jax.jit
def features_of(backbone, images, tokens=None):
    return backbone.finish(backbone.encode(images / 255, 0, tokens), 0)


def describe(features, labels, mean, variance, true_mean):
    """`features` [N, D] against their classes' Gaussians [Y, D], and against means that no client has seen."""
    by_class = [features[labels == label] for label in range(len(mean))]
    own_mean, own_variance = (np.array([reduce(each, axis=0) for each in by_class]) for reduce in (np.mean, np.var))
    return {
        "loss": np.mean(np.square(features - mean[labels]) / variance[labels]) / 2,
        "to the global mean": np.linalg.norm(own_mean - mean, axis=1).mean(),
        "to the validation mean": np.linalg.norm(own_mean - true_mean, axis=1).mean(),
        "spread": np.sqrt(own_variance.sum(1)).mean(),
        "global spread": np.sqrt(variance.sum(1)).mean(),
    }


def nearest(features, mean):
    return np.linalg.norm(features[:, None] - mean, axis=-1).argmin(1)


def measure(config, budgets):
    """A row for each client and budget. The budget 0 has no tokens."""
    rows, seen = [], {}
    for epochs in budgets:
        config.method.lcdc_epochs = epochs
        engine = Engine.of(config)
        method, data, now = engine.server.method, engine.experiment.data, engine.timeline.round(0)
        started = engine.server.change_phase(engine.init(), engine.backend(Journal()), Journal())
        moments = started.method.class_moments
        variances = Compensation(method.settings, engine.federation).variances(moments)

        def features(images, tokens=None, data=data, backbone=engine.frozen.backbone):
            pixels = data.store.load(images, data.centre, (data.centre.size,) * 2)
            return np.asarray(features_of(backbone, pixels, tokens), float)

        for client, task_id in enumerate(now.task_ids):
            task, tokens = data.plan.tasks[task_id], started.clients["compensation"][client]
            classes = np.array(task.classes)
            labels, unseen_labels = (
                task.head_rows(data.catalogue.labels[images], client) for images in (task.all_train, task.validation)
            )
            mean, variance = (np.asarray(each)[classes] for each in (moments.mean, variances))
            other = (labels + 1) % len(classes)
            variants = {epochs: (features(task.all_train, tokens[labels]), features(task.all_train, tokens[other]))}
            if client not in seen:
                unseen = features(task.validation)
                seen[client] = np.array([unseen[unseen_labels == label].mean(0) for label in range(len(classes))])
                variants[0] = (features(task.all_train),) * 2
            shared = np.asarray(moments.images)[classes] > now.class_counts[client]
            for budget, (own, swapped) in variants.items():
                figures = describe(own, labels, mean, variance, seen[client]) | {
                    "follow another label's tokens": 100 * np.mean(nearest(swapped, mean) == other),
                    "classes shared": 100 * shared.mean(),
                }
                rounded = {name: round(float(value), 4) for name, value in figures.items()}
                rows.append({"seed": config.seed, "client": client, "epochs": budget} | rounded)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    config = c2.get_config(HERE / "configs/overlapping_validation.py", "c2prompt")
    config.data.path = parser.parse_args().data
    config.scenario.phases = 1
    rows = []
    for config.seed in SEEDS:
        rows += measure(config, EPOCHS)
    lines = ",\n".join(json.dumps(row) for row in rows)
    (HERE / "results/inside_lcdc.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
