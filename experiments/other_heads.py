"""Scores heads that c2prompt_plus does not use on its trained prompts, with validation images.

python experiments/other_heads.py --data CIFAR_100_FOLDER
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

import c2prompt_jax as c2
from c2prompt_jax.equations import discriminant, distributions
from c2prompt_jax.runner.engine import Engine

HERE = Path(__file__).parent
FILE = HERE / "results/other_heads.json"
SEEDS, CONFIGS = (100, 101, 102), ("overlapping", "incremental")


@c2.methods.pytree
class NoHead:
    def __call__(self, features, task):
        return features


@jax.jit
def both_features(backbone, predictor, images, task):
    hidden = backbone.encode(images / 255, predictor.blocks[0])
    query = backbone.finish(hidden, predictor.blocks[0])
    return query, replace(predictor, classifier=NoHead()).predict(backbone, hidden, query, task)


def observe(engine, state, task, images):
    """The frozen features, the prompted features and the real classes of a task's images."""
    data, method = engine.experiment.data, engine.server.method
    predictor = method.predictor(state.method, engine.timeline.round(state.rounds_done - 1))
    pixels = data.store.load(images, data.centre, (data.centre.size,) * 2)
    told = task if data.plan.task_known else None
    batches = [
        both_features(engine.frozen.backbone, predictor, part, told) for part in np.split(pixels, len(pixels) // 20)
    ]
    return *map(np.concatenate, zip(*batches, strict=True)), data.catalogue.labels[images]


def solved_head(features, labels, settings, class_count):
    moments = distributions.moments_of(features, np.eye(class_count)[labels])
    deviations = features - np.asarray(moments.mean, float)[labels]
    variance = discriminant.pooled_variance(moments, settings.variance_relative_floor, settings.variance_floor)
    correlation = discriminant.shrunk_correlation(deviations.T @ deviations, settings.shrinkage)
    head = discriminant.solve(moments, variance, correlation)
    return lambda tested: tested @ head["weight"].T + head["bias"]


def measure(config):
    engine = Engine.of(config)
    state, plan, trained_on = engine.init(), engine.experiment.data.plan, []
    for phase in range(plan.phases):
        for _ in range(engine.rounds_per_phase):
            state, _ = engine.round(state)
        ending = [(index, task) for index, task in enumerate(plan.tasks) if task.last_phase == phase]
        trained_on += [observe(engine, state, index, task.all_train) for index, task in ending]
    *kinds, labels = map(np.concatenate, zip(*trained_on, strict=True))
    frozen, refreshed = (solved_head(each, labels, config.method, engine.federation.class_count) for each in kinds)
    heads = {
        "c2prompt_plus": lambda query, prompted: frozen(prompted),
        "its head without prompts": lambda query, prompted: frozen(query),
        "the two blended": lambda query, prompted: frozen(prompted) + frozen(query),
        "statistics refreshed with prompts as each task ends": lambda query, prompted: refreshed(prompted),
    }
    accuracy = {name: [] for name in heads}
    for index, task in enumerate(plan.tasks):
        *features, truth = observe(engine, state, index, task.validation)
        classes = np.array(task.classes) if plan.task_known else np.unique(labels)
        for name, head in heads.items():
            accuracy[name].append(100 * np.mean(classes[head(*features)[:, classes].argmax(1)] == truth))
    return {name: round(float(np.mean(by_task)), 4) for name, by_task in accuracy.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    path, found = parser.parse_args().data, json.loads(FILE.read_bytes()) if FILE.exists() else {}
    for seed in SEEDS:
        for name in CONFIGS:
            if str(seed) not in found.setdefault(name, {}):
                config = c2.get_config(HERE / f"configs/{name}_validation.py", "c2prompt_plus")
                config.seed, config.data.path = seed, path
                found[name][str(seed)] = measure(config)
                FILE.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
