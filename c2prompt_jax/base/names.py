"""The methods and configs that ship. `--help` lists them, so this imports nothing slow."""

from pathlib import Path

METHOD_FOLDERS = {
    **dict.fromkeys(["c2prompt", "c2prompt_plus", "c2prompt_released", "powder"], "prompting"),
    **dict.fromkeys(["fed_l2p", "fed_dual", "fed_coda", "fed_cprompt"], "prompting"),
    **dict.fromkeys(["linear", "ncm", "ridge"], "frozen"),
}
METHODS = tuple(METHOD_FOLDERS)

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_names() -> list[str]:
    return sorted(file.stem for file in CONFIGS.glob("*.py"))
