"""The `c2prompt` command, which `launch.py` is too. A command imports the engine only once its config is sound."""

import sys
from collections.abc import Sequence
from importlib import import_module

from c2prompt_jax.errors import C2PromptError

_COMMANDS = ("data",)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = arguments.pop(0) if arguments and arguments[0] in _COMMANDS else "train"
    try:
        import_module(f"{__name__}.{command}").main(arguments)
    except C2PromptError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from the last finished round.", file=sys.stderr)
        return 130
    return 0
