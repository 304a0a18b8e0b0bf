"""The settings that define a benchmark's experiment, so that a paper can state them."""

from typing import Any

from c2prompt_jax.base.messages import some
from c2prompt_jax.base.names import METHODS
from c2prompt_jax.config import base_config, experiment_fields
from c2prompt_jax.study.groups import Benchmark, Row
from c2prompt_jax.study.labels import value_text
from c2prompt_jax.study.tables import Entry, Table

_ALWAYS_SHOWN = "data.name", "backbone.name", "scenario.name", "scenario.rounds_per_phase"
_OF_TRAINING = "train.epochs", "train.batch_size", "train.optimizer", "train.learning_rate", "train.augment"


def settings_table(benchmark: Benchmark) -> Table:
    of_rows = [(row, _shown(row, benchmark)) for row in benchmark.shown]
    trained = [fields for row, fields in of_rows if row.trains]
    shared = {}
    for name, value in {name: value for _, fields in of_rows for name, value in fields.items()}.items():
        concerned = trained if name.startswith("train.") else [fields for _, fields in of_rows]
        if all(name in fields and fields[name] == value for fields in concerned):
            shared[name] = value
    shared["seed"] = some(sorted({seed for row in benchmark.shown for seed in row.runs}), 20)
    listed = [(None, shared), *((row.label, _without(shared, fields)) for row, fields in of_rows)]
    rows: list[dict[str, Entry]] = [
        {"Setting": name, "Value": value_text(name, value), "Only of": label}
        for label, fields in listed
        for name, value in fields.items()
    ]
    return Table("settings", "Settings", rows, ["Any other setting is at its method's default, or was not used."])


def _shown(row: Row, benchmark: Benchmark) -> dict[str, Any]:
    """The protocol in full, the main settings of training, and whatever else is not a default."""
    fields = row.first.fields
    is_built_in = fields["method.name"] in METHODS and "method's source" not in row.fields
    default_config = base_config(fields["method.name"] if is_built_in else "linear", fields["scenario.name"])
    defaults = experiment_fields(default_config.to_dict())

    def is_shown(name: str, value: Any) -> bool:
        if name in _ALWAYS_SHOWN or name.startswith("scenario."):
            return name in _ALWAYS_SHOWN or (value is not None and not benchmark.has_own_sites)
        if name.startswith("train."):
            return row.trains and (name in _OF_TRAINING or value != defaults.get(name))
        return name not in ("seed", "method.name") and value != defaults.get(name)

    return {name: value for name, value in fields.items() if is_shown(name, value)}


def _without(shared: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in shared}
