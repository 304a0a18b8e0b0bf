"""Fetches a config's dataset, checks the images that its tasks use, and summarises it, without training."""

import numpy as np

from c2prompt_jax.catalogue import Split
from c2prompt_jax.cli.flags import Parser, add_config_flags, parse_with_config
from c2prompt_jax.messages import audience, say, some


def main(arguments: list[str]) -> None:
    parser = Parser("c2prompt data", __doc__)
    add_config_flags(parser)
    settings = parse_with_config(parser, arguments)[1].settings

    from c2prompt_jax.engine.display import show_tasks
    from c2prompt_jax.engine.machine import plain_failures
    from c2prompt_jax.engine.preparation import check_data_settings, prepare_data

    with audience(), plain_failures():
        check_data_settings(settings)
        data = prepare_data(settings)
        catalogue = data.catalogue
        names = catalogue.class_names
        say(f"{len(catalogue.labels):,} images of {len(names)} classes: {some(names, 10)}")
        for split in (Split.TRAIN, Split.VALIDATION, Split.TEST):
            counts = np.bincount(catalogue.labels[catalogue.rows(split)], minlength=len(names))
            if counts.any():
                say(f"  {split.name.lower()}: {counts.sum():,} images, {counts.min()} to {counts.max()} in a class")
        show_tasks(data.timeline)
        trained, tested = (
            len(np.unique(np.concatenate(rows))) for rows in ([h.rows for h in data.plan.holdings], data.plan.tested)
        )
        say(f"The tasks train on {trained:,} images and are scored on {tested:,}. All of those can be read.")
        say(f"Fingerprint: {data.fingerprint}")
