"""Compares aggregation rules on `cifar100_small`, by validation accuracy.

    python examples/compare_rules.py [--data CIFAR_100_FOLDER] [--round 8] [--fork]

It trains C²Prompt once and records its rounds. Each rule is then replayed on one round's uploads. With --fork, each
also trains from that round to the end. All rules see the same tasks, batches and draws, so differences are paired.
"""

import argparse
from pathlib import Path

from confidence_rule import confidence

import c2prompt_jax as c2
from c2prompt_jax import aggregation

RULES = {
    "class_aware": aggregation.class_aware(),
    "keep_own": aggregation.keep_own(),
    "fedavg": aggregation.fedavg(),
    "matched": aggregation.matched(),
    "attention": aggregation.attention(),
    "confidence": confidence,
}


def compare(config, folder, number, fork=False):
    config.data.validation_share = 0.2
    config.runtime.update(record_uploads=True, keep_rounds=(number,))
    c2.run(config, folder / "recorded")
    recording, rows = c2.Recording(folder / "recorded"), {}
    for name, rule in RULES.items():
        rows[name] = [recording.replay(rule, number).accuracy]
        if fork:
            forked = c2.fork(folder / "recorded", number, folder / f"{name}-from-{number}", rule)
            rows[name].append(forked.report["validation"]["metrics"]["defined"]["avg"])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="CIFAR-100's folder; without it, 169 MB are downloaded")
    parser.add_argument("--folder", type=Path, default=Path("runs/compare_rules"))
    parser.add_argument("--round", type=int, default=8, choices=range(1, 9))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--fork", action="store_true")
    flags = parser.parse_args()
    config = c2.get_config("cifar100_small")
    config.data.path, config.train.epochs, config.evaluation.task_free = flags.data, flags.epochs, False
    try:
        rows = compare(config, flags.folder, flags.round, flags.fork)
    except c2.C2PromptError as error:
        raise SystemExit(f"Error: {error}") from None
    print(f"\n{'rule':<12}{f'after round {flags.round}':>16}{'at the end' * flags.fork:>16}")
    for name, accuracies in rows.items():
        print(f"{name:<12}" + "".join(f"{accuracy:>16.2f}" for accuracy in accuracies))
