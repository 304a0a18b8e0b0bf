"""Trains and tests a federation. The same command resumes an interrupted run.

other commands:
  c2prompt check      try this machine's arithmetic, storage and speed
  c2prompt data       fetch, check and summarise a dataset; fill or list the cache
  c2prompt sweep      run methods, seeds and settings
  c2prompt report     tables and figures of runs
  c2prompt predict    classify images
  c2prompt export     write a model to hand on
  c2prompt audit      measure what a run's uploads reveal of its training images
"""

from pathlib import Path

import c2prompt_jax as c2
from c2prompt_jax.cli.flags import Chosen, Parser, add_config_flags, parse_with_config


def main(arguments: list[str]) -> None:
    parser = Parser("c2prompt", __doc__)
    add_config_flags(parser)
    parser.add_argument(
        "--workdir", help="where checkpoints and results go (default: a folder in runs/, named by the settings)"
    )
    parser.add_argument("--version", action="version", version=c2.__version__)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the run's steps, FLOPs, memory, disk and traffic, without training",
    )
    flags, chosen = parse_with_config(parser, arguments)
    if flags.dry_run:
        from c2prompt_jax.runner.dry_run import dry_run  # The engine takes seconds to import, and --help should not.

        dry_run(chosen.config)
    else:
        c2.run(chosen.config, flags.workdir or default_workdir(chosen))


def default_workdir(chosen: Chosen) -> Path:
    """A folder named by a digest of the settings, so that the same command resumes and a changed one starts anew."""
    from c2prompt_jax.config import digest_of

    return Path("runs") / f"{chosen.name}-{chosen.settings.method.name}-{digest_of(chosen.settings)}"
