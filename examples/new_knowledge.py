"""One federation meets unknown classes, learns them, takes in a site without labels, and moves to a larger backbone.

    python examples/new_knowledge.py PACS_FOLDER

Each stage continues the last, and never trains on its images again. The method is `ridge`, so it takes two minutes.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import c2prompt_jax as c2

DOMAINS = ("photo", "art_painting", "cartoon", "sketch")
LATE_CLASSES = ("guitar", "house")
LARGER_BACKBONE = "facebook/dinov2-small"


def starting_config(folder):
    config = c2.get_config("pacs_unseen", "ridge")
    config.data.update(path=str(folder), validation_share=0.2)
    config.scenario.update(clients=2, groups=1, rounds_per_phase=1, held_out=None, max_train_per_class=60)
    config.method.pseudo_labels = True
    config.evaluation.novelty = "mahalanobis"
    config.runtime.quiet = True
    return config


def tell_story(config, workdir, domains=DOMAINS, late_classes=LATE_CLASSES, larger_backbone=LARGER_BACKBONE):
    first, second, third, unlabelled = domains
    files = [file for name in late_classes for file in sorted(Path(config.data.path, first, name).iterdir())[:20]]
    strangers = [np.asarray(Image.open(file).convert("RGB")) for file in files]

    def stage(name):
        result = c2.run(config, workdir / name)
        config.origin.workdir = str(result.workdir)
        flagged = 100 * c2.load(result.workdir).is_unknown(strangers).mean()
        by_domain = zip(result.report["tasks"], result.accuracy[-1], strict=True)
        scores = {task["name"]: accuracy for task, accuracy in by_domain}
        if held_out := result.report["held_out"]:
            scores[held_out["name"]] = held_out["accuracy"][-1]
        told = ", ".join(f"{domain} {accuracy:.0f} %" for domain, accuracy in scores.items())
        print(f"{name}: accuracy on {told}. Of the late classes' images, {flagged:.0f} % are unknown.")
        return scores, flagged

    config.data.exclude, config.scenario.order = late_classes, (first,)
    yield stage("1-first-classes")

    config.data.exclude, config.scenario.order = (), (second,)
    yield stage("2-new-classes")

    config.scenario.update(order=(third,), unlabelled=unlabelled)
    yield stage("3-unlabelled-site")

    config.seed += 1  # The sites draw further images of their domains.
    config.backbone.name = larger_backbone
    yield stage("4-larger-backbone")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="PACS_FOLDER")
    parser.add_argument("--workdir", type=Path, default=Path("runs/new_knowledge"))
    flags = parser.parse_args()
    try:
        list(tell_story(starting_config(flags.folder), flags.workdir))
    except c2.C2PromptError as error:
        raise SystemExit(f"Error: {error}") from None
