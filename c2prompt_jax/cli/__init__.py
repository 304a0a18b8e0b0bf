"""The `c2prompt` command, also run by `launch.py`. A command imports the slow engine only after checking its config."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from c2prompt_jax.base.errors import C2PromptError, unknown
from c2prompt_jax.base.interrupts import resending_lost_interrupts

_COMMANDS = ("check", "data", "sweep", "report", "predict", "export", "audit")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = arguments.pop(0) if arguments and arguments[0] in _COMMANDS else "train"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A class name must not end a run on a terminal that cannot show it.
    try:
        if command == "train" and arguments and not arguments[0].startswith("-"):
            raise C2PromptError(f"{unknown('command', arguments[0], _COMMANDS)} To train, give --config=NAME.")
        with resending_lost_interrupts():
            import_module(f"{__name__}.{command}").main(arguments)
    except C2PromptError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        # Whatever was half built complains when it is collected, which may be as late as the process's exit.
        sys.unraisablehook = lambda dropped: None
        warnings.simplefilter("ignore")
        logging.getLogger("absl").setLevel(logging.CRITICAL)  # So do Orbax's threads, after a second Ctrl-C.
        print("\nInterrupted. The same command goes on from the last finished round.", file=sys.stderr)
        return 130
    return 0
