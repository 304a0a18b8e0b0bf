"""`--config=NAME[:METHOD]` and `--config.FIELD=VALUE`, which several commands take."""

import argparse
import re
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.names import METHODS, shipped_names, split_method
from c2prompt_jax.base.settings import FAST_FIELDS, Settings


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(
            command, description=description, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
        )

    def error(self, message: str) -> NoReturn:
        raise C2PromptError(f"{message}. See {self.prog} --help.")


class Chosen(NamedTuple):
    name: str
    config: Any
    settings: Settings


def add_config_flags(parser: Parser, required: bool = True) -> None:
    parser.add_argument(
        "--config",
        required=required,
        metavar="NAME[:METHOD]",
        help=f"a config file, or one of: {', '.join(shipped_names())}. Methods: {', '.join(METHODS)}",
    )
    parser.add_argument("--config.FIELD", metavar="VALUE", help="sets any field, as in --config.train.epochs=2")
    fast = ", ".join(f"{field}={value}" for field, value in FAST_FIELDS.items())
    parser.add_argument("--fast", action="store_true", help=f"change the experiment to train faster: {fast}")
    parser.add_argument("--yes", action="store_true", help="agree to a large download")


def fields_set_by(flags: argparse.Namespace, overrides: list[tuple[str, str]]) -> dict[str, Any]:
    """The overrides, with what `--fast` and `--yes` set. A field that is named has the last word over `--fast`."""
    return (FAST_FIELDS if flags.fast else {}) | dict(overrides) | ({"runtime.assume_yes": True} if flags.yes else {})


def add_model_flags(parser: Parser) -> None:
    parser.add_argument("--backbone", help="where the run's backbone is now, if it was a folder that has moved")
    parser.add_argument("--config", metavar="FILE[:METHOD]", help="the file that defines the method, if it is your own")


def refuse_several_runs(arguments: list[str]) -> None:
    """Refuses more than one work directory, as when a shell pattern such as `c2prompt-seed0-*` matches several."""
    runs = [name for name in arguments if any(Path(name, file).is_file() for file in ("experiment.json", "cell.json"))]
    if len(set(runs)) > 1:
        raise C2PromptError(f"Give one run, but these are {len(runs)}: {', '.join(runs[:5])}.")


def run_code_of(config: str | None) -> None:
    """Registers the user's methods from the file given as --config. A stored model never names a file to run."""
    if config:
        from c2prompt_jax.study.method_files import register_methods_in

        register_methods_in(config)


def parse_with_config(parser: Parser, arguments: list[str]) -> tuple[argparse.Namespace, Chosen]:
    overrides, rest = split_overrides(arguments)
    flags = parser.parse_args(rest)

    from c2prompt_jax.config import configured, resolve  # This brings in JAX, which --help has no use for.

    name, method = split_method(flags.config)
    config = configured(name, method, fields_set_by(flags, overrides))
    return flags, Chosen(Path(name).stem, config, resolve(config))


def split_overrides(arguments: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Takes `--config.a.b=1` and `--config.a.b 1`, and for a switch `--config.a.b` and `--noconfig.a.b`."""
    overrides, rest, remaining = [], [], list(arguments)
    while remaining:
        argument = remaining.pop(0)
        match = re.fullmatch(r"--(no)?config\.([^=]+)(=(.*))?", argument, re.DOTALL)
        if match is None:
            rest.append(argument)
        elif match[3]:
            overrides.append((match[2], match[4]))
        elif not match[1] and remaining and not remaining[0].startswith("--"):
            overrides.append((match[2], remaining.pop(0)))
        else:
            overrides.append((match[2], "false" if match[1] else "true"))
    return overrides, rest
