"""The methods and configs that ship. `--help` lists them, so this imports nothing slow."""

import re
from pathlib import Path

METHOD_FOLDERS = {
    **dict.fromkeys(["c2prompt", "c2prompt_plus", "c2prompt_released", "powder"], "prompting"),
    **dict.fromkeys(["fed_l2p", "fed_dual", "fed_coda", "fed_cprompt", "hgp"], "prompting"),
    **dict.fromkeys(["linear", "ncm", "ridge"], "frozen"),
    **dict.fromkeys(["lora_lda", "fed_lora", "lorm", "pilora", "fed_mos", "stsa"], "low_rank"),
    **dict.fromkeys(["fedavg", "ewc", "lwf", "fisher_avg", "regmean", "ccvr", "fedproto", "target"], "whole_model"),
    **dict.fromkeys(["glfc", "fedweit", "cfed", "fedspace"], "replay"),
    **dict.fromkeys(["kd3a", "fade", "fedema"], "unlabelled"),
    **dict.fromkeys(["ditto", "fedmd", "fedproto_heterogeneous"], "personal"),
}
METHODS = tuple(METHOD_FOLDERS)
RULE_ENTRY = "rule_"  # Starts the name of an entry that a rule, and not the method, keeps in a client's memory.

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_names() -> list[str]:
    return sorted(file.stem for file in CONFIGS.glob("*.py"))


def split_method(choice: str) -> tuple[str, str | None]:
    """`CONFIG:METHOD`, or a config alone."""
    match = re.fullmatch(r"(.+):([\w -]*)", choice)
    return (match[1], match[2].strip().lower().replace("-", "_") or None) if match else (choice, None)
