"""Fetches a config's dataset, checks the images that its tasks use, and summarises it, without training.

It ends by listing what the cache holds. Without --config, it does only that.
"""

from typing import TYPE_CHECKING

import numpy as np

from c2prompt_jax.base.messages import audience, say, some
from c2prompt_jax.base.settings import RuntimeSettings
from c2prompt_jax.cli.flags import Parser, add_config_flags, parse_with_config, split_overrides
from c2prompt_jax.data.catalogue import Split

if TYPE_CHECKING:
    from c2prompt_jax.backends.prepared_data import PreparedData
    from c2prompt_jax.runner.engine import Engine


def main(arguments: list[str]) -> None:
    parser = Parser("c2prompt data", __doc__)
    add_config_flags(parser, required=False)
    parser.add_argument(
        "--features",
        nargs="?",
        const="used",
        type=str.lower,
        choices=("used", "all"),
        help="compute frozen features ahead: of the images that this seed uses, or of all, which serves every seed",
    )
    overrides, rest = split_overrides(arguments)
    flags = parser.parse_args(rest)
    if not flags.config and (flags.features or dict(overrides).keys() - {"runtime.cache_dir"}):
        parser.error("Give --config. Without it, only --config.runtime.cache_dir applies")

    from c2prompt_jax.base.machine import plain_failures
    from c2prompt_jax.base.storage import cache_folder
    from c2prompt_jax.cli.cache_contents import show_cache
    from c2prompt_jax.runner.engine import Engine
    from c2prompt_jax.runner.preparation import check_data_settings, prepare_data

    chosen = parse_with_config(parser, arguments)[1] if flags.config else None
    runtime = chosen.settings.runtime if chosen else RuntimeSettings(cache_dir=dict(overrides).get("runtime.cache_dir"))
    if flags.features and not runtime.feature_cache:
        parser.error("--features fills the cache, which runtime.feature_cache=false turns off")
    with audience(), plain_failures():
        if chosen and flags.features:
            engine = Engine.of(chosen.config)
            _summarise(engine.experiment.data)
            _fill_features(engine, everything=flags.features == "all")
        elif chosen:
            check_data_settings(chosen.settings)
            _summarise(prepare_data(chosen.settings))
        show_cache(cache_folder(runtime))


def _summarise(data: "PreparedData") -> None:
    from c2prompt_jax.runner.display import show_tasks

    catalogue = data.catalogue
    names = catalogue.class_names
    say(f"{len(catalogue.labels):,} images of {len(names)} classes: {some(names, 10)}")
    for split in (Split.TRAIN, Split.VALIDATION, Split.TEST):
        counts = np.bincount(catalogue.labels[catalogue.rows(split)], minlength=len(names))
        if counts.any():
            say(f"  {split.name.lower()}: {counts.sum():,} images, {counts.min()} to {counts.max()} in a class")
    if unlabelled := len(catalogue.rows(Split.UNLABELLED)):
        say(f"  without labels: {unlabelled:,} images")
    show_tasks(data.held_timeline)
    trained, tested = (
        len(np.unique(np.concatenate(rows))) for rows in ([h.rows for h in data.plan.holdings], data.plan.tested)
    )
    say(f"The tasks train on {trained:,} images and are scored on {tested:,}. All of those can be read.")
    say(f"Fingerprint: {data.fingerprint}")


def _fill_features(engine: "Engine", everything: bool) -> None:
    cached_queries = engine.experiment.settings.train.cached_queries
    if everything:
        data = engine.experiment.data
        rows = np.arange(len(data.catalogue.labels))
        data.store.prepare({data.centre: rows})
        mirrored = [data.catalogue.rows(Split.TRAIN)] if cached_queries == 2 else []
        computed = engine.features.fill([rows, *mirrored])
    else:
        computed = engine.fill_features()
    say(f"Computed {computed:,} frozen features in {engine.execution.precision}, which the cache lacked.")
    if not cached_queries:
        say("Training takes random crops, whose features cannot be kept. Testing and head-only methods use these.")
