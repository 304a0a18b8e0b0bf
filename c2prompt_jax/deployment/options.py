"""A Flower app's run config and a SuperNode's node config, and the settings that they give the server and a site."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from c2prompt_jax.base.errors import C2PromptError, unknown
from c2prompt_jax.base.names import split_method
from c2prompt_jax.base.schema import Count, Positive, parse_section
from c2prompt_jax.base.settings import RuntimeSettings, Settings
from c2prompt_jax.base.storage import local_path
from c2prompt_jax.config import configured
from c2prompt_jax.deployment.terms import FREE_AT_A_SITE
from c2prompt_jax.runner.experiment import settings_for

AT_SITES = "sites"  # The `data.name` of such a run.

Options = TypeVar("Options")


@dataclass(frozen=True)
class RunOptions:
    """`docs/sites.md` explains them."""

    config: str = ""
    workdir: str = ""
    sites: Count = 3
    timeout: Positive = 3600.0
    secure_aggregation: bool = False
    set: str = ""


@dataclass(frozen=True)
class NodeOptions:
    data: str = ""
    folder: str = ""
    name: str = ""
    set: str = ""


def run_options(run_config: Mapping[str, Any]) -> RunOptions:
    return _parse(RunOptions, run_config, "run config", required=("config", "workdir"))


def node_options(node_config: Mapping[str, Any]) -> NodeOptions:
    """Other apps may use the same SuperNode, so keys that are not ours are ignored."""
    ours = {key: value for key, value in node_config.items() if key.lower() in NodeOptions.__dataclass_fields__}
    node = _parse(NodeOptions, ours, "node config", required=("data", "folder"))
    return replace(node, name=node.name or local_path(node.data, "A site's data").stem)


def server_settings(app: Path, options: RunOptions) -> Settings:
    return _settings(app, options, {})


def site_settings(app: Path, options: RunOptions, node: NodeOptions) -> Settings:
    """Of `runtime`, a site takes only the precision from the server's config."""
    own = _assignments(node.set)
    for field in own:
        if not field.startswith(("runtime.", *FREE_AT_A_SITE)):
            raise C2PromptError(
                f"its node config sets {field}. A site may set runtime.* and {', '.join(FREE_AT_A_SITE)}"
            )
    plain = {f"runtime.{each.name}": each.default for each in fields(RuntimeSettings) if each.name != "precision"}
    return _settings(app, options, plain | own)


def _settings(app: Path, options: RunOptions, further: dict[str, Any]) -> Settings:
    name, method = split_method(options.config)
    changes = _assignments(options.set) | further | {"data.name": AT_SITES, "data.path": None}
    return settings_for(configured(str(app / name) if name.endswith(".py") else name, method, changes), None, None)


def _assignments(text: str) -> dict[str, Any]:
    try:
        pairs = [item.removeprefix("--config.").split("=", 1) for item in shlex.split(text)]
        return dict(pairs)
    except ValueError:
        raise C2PromptError(f'`set` must be like "train.epochs=2 seed=1", but is {text!r}.') from None


def _parse(kind: type[Options], given: Mapping[str, Any], source: str, required: tuple[str, ...]) -> Options:
    known = [each.name for each in fields(kind)]  # type: ignore[arg-type]
    values = {key.lower().replace("-", "_"): value for key, value in given.items()}
    for key in values.keys() - known:
        raise unknown(f"key of the {source}", key, [name.replace("_", "-") for name in known])
    for key in required:
        if not values.get(key):
            raise C2PromptError(f"The {source} must give `{key}`. docs/sites.md has an example.")
    values |= {"name": str(values["name"])} if "name" in values else {}  # A site may be called 7.
    return parse_section(kind, values, source)
