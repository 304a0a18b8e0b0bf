"""The one exception that a user can do something about."""

from collections.abc import Iterable
from difflib import get_close_matches


class C2PromptError(ValueError):
    """A problem with a setting, a file or the machine. The message gives the cause and the remedy."""


def unknown(kind: str, name: str, known: Iterable[str]) -> C2PromptError:
    """The error for a name that is not among the known ones, with the nearest as a hint."""
    choices = sorted(known)
    nearest = get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    return C2PromptError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def first_line(error: BaseException) -> str:
    """What another library's exception says, without the pages that may follow."""
    return str(error).strip().partition("\n")[0][:300]
