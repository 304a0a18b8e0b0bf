"""The methods and configs that ship. `--help` lists them, so this imports nothing slow."""

from pathlib import Path

METHODS = (
    "c2prompt",
    "c2prompt_plus",
    "c2prompt_released",
    "powder",
    "fed_l2p",
    "fed_dual",
    "fed_coda",
    "fed_cprompt",
    "linear",
    "ncm",
    "ridge",
)

_PACKAGE = Path(__file__).parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_names() -> list[str]:
    return sorted(file.stem for file in CONFIGS.glob("*.py"))
