"""The keys that each stored JSON file has had in every format. A file that lacks one is damaged."""

from collections.abc import Mapping
from typing import Any


class _AddedLater(dict[str, Any]):
    """The keys of an object that earlier formats lack. Where it is present, it must be whole."""


def _keys(names: str, **nested: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split()) | nested


# A dict holds the keys of an object, and a list those of each of its items. Either may be null in the file.
_METRICS = _keys("avg aia fm ft bt ct acc fgt")
_SCORES = _keys(
    "accuracy balanced_accuracy pooled_accuracy recall", metrics=_keys("", defined=_METRICS, published=_METRICS)
)
_SPLIT = _SCORES | {"task_free": _SCORES, "within_task": _AddedLater(_SCORES)}
_TASKS = [_keys("name classes class_names first_phase last_phase clients train_counts test_images validation_images")]
_CODE = _keys("name fingerprint")
_MODEL = _keys(
    "format",
    config=_keys("seed data backbone train evaluation", method=_keys("name"), scenario=_keys("name")),
    timeline=_keys("class_names clients phases rounds_per_phase head_size", tasks=_TASKS),
    weights=_keys("fingerprint revision folder"),
)

MANIFEST = _MODEL | _keys(
    "defaults",
    data=_keys("fingerprint"),
    aggregator=_CODE,
    lineage=_AddedLater(_keys("configs fingerprint origin")),
    sites=_AddedLater(_keys("key stages hardware secure_aggregation")),
)
EXPORT = _MODEL | _keys("rounds_done checksum")
RESULTS = _SPLIT | _keys(
    "format class_names notes",
    config=_MODEL["config"],
    client_metrics=[_keys("acc fgt")],
    validation=_SPLIT,
    references=_keys("one_round all_rounds"),
    tasks=_TASKS,
    bytes=_keys("up down"),
    rounds=[_keys("round loss seconds bytes_up bytes_down diagnostics")],
    timings=_keys("training total"),
    held_out=_AddedLater(_keys("name images accuracy")),
    client_accuracy=_AddedLater(_keys("by_client mean worst")),
    privacy=_AddedLater(_keys("epsilon delta unit releases not_covered")),
    parameters=_AddedLater(_keys("prompts head label_tokens total")),
    provenance=_keys(
        "versions devices precision weights_fingerprint data_fingerprint",
        aggregator=_CODE,
        dataset=_AddedLater(_keys("fingerprint images")),
    ),
)


def first_missing(document: Any, required: Any) -> str | None:
    """The dotted name of a key that `document` lacks."""
    if required is None or document is None:
        return None
    if isinstance(required, list):
        return next(filter(None, (first_missing(item, required[0]) for item in document)), None)
    if not isinstance(document, Mapping):
        return next(iter(required))
    for name, inner in required.items():
        if name not in document:
            if isinstance(inner, _AddedLater):
                continue
            return str(name)
        if below := first_missing(document[name], inner):
            return f"{name}.{below}"
    return None
