"""The C²Prompt paper's results for the methods here, and the test of whether a run is comparable with them."""

from c2prompt_jax.config import experiment_fields, get_config, resolve
from c2prompt_jax.study.groups import Benchmark

_METRICS = ("avg", "aia", "fm", "ft", "bt", "ct")
_IMAGES = {"cifar100": 60_000, "imagenet_r": 30_000, "domainnet": 586_575}
# Fields that may differ from the paper's config: any draw of tasks follows its protocol, and β picks a table's column.
_MAY_DIFFER = ("data.name", "data.split_seed", "data.test_share", "scenario.draw", "scenario.beta")

# Tables 1 and 5.
_OVERLAPPING = {
    "imagenet_r": {
        "Fed-L2P": (77.88, 75.03, 0.41, -2.79, -0.17, -2.92),
        "Fed-Dual": (76.85, 74.91, 0.49, -3.12, 0.22, -2.95),
        "Fed-CODA": (79.65, 75.14, -0.68, -2.53, 1.69, -1.18),
        "Fed-CPrompt": (76.75, 72.59, 0.63, -3.16, 0.00, -3.16),
        "Powder": (84.69, 84.08, -0.54, 4.48, 1.95, 6.04),
        "C²Prompt": (87.20, 85.93, -0.36, 7.63, 1.12, 8.52),
    },
    "domainnet": {
        "Fed-L2P": (70.98, 72.36, 0.16, -2.18, 0.10, -2.09),
        "Fed-Dual": (71.90, 72.15, 0.16, -1.82, 0.41, -1.49),
        "Fed-CODA": (72.47, 72.84, 0.01, -0.82, 0.83, -0.15),
        "Fed-CPrompt": (71.28, 69.92, 0.18, -2.78, 0.00, -2.78),
        "Powder": (75.98, 77.28, 0.10, 1.28, 0.14, 1.40),
        "C²Prompt": (78.88, 77.55, -0.02, 3.87, 0.23, 4.05),
    },
    "cifar100": {
        "Fed-L2P": (95.65, 95.68, 0.08, 0.89, 0.08, 0.95),
        "Fed-Dual": (95.35, 95.08, 0.27, 0.70, -0.24, 0.51),
        "Fed-CODA": (82.05, 55.71, 13.77, -30.25, -18.60, -45.13),
        "Fed-CPrompt": (94.22, 94.04, 0.08, 0.32, 0.00, 0.32),
        "Powder": (95.78, 95.83, 0.35, 2.03, -0.36, 1.74),
        "C²Prompt": (97.32, 96.78, -0.05, 2.57, 0.31, 2.82),
    },
}
# Tables 3 and 4: FAA at each β.
_BETAS = (0.5, 0.1, 0.05)
_CLASS_INCREMENTAL = {
    "imagenet_r": {
        "L2P": (42.08, 23.85, 16.98),
        "CODA-P": (61.18, 36.73, 25.82),
        "Powder": (74.62, 67.14, 62.26),
        "C²Prompt": (75.23, 69.74, 68.74),
    },
    "cifar100": {
        "L2P": (83.88, 61.54, 55.00),
        "CODA-P": (82.25, 61.82, 46.74),
        "Powder": (87.46, 85.33, 82.03),
        "C²Prompt": (89.93, 87.67, 83.25),
    },
}


def paper_rows(benchmark: Benchmark) -> dict[str, dict[str, float]]:
    """Metrics by method, or nothing unless the data, backbone, scenario and training budget are the paper's."""
    fields, provenance = benchmark.sample.fields, benchmark.sample.results["provenance"]
    dataset, beta = fields["data.name"].removeprefix("tfds:"), fields.get("scenario.beta")
    if (
        dataset not in _IMAGES
        or provenance.get("dataset", {}).get("images") != _IMAGES[dataset]
        or provenance.get("origin")
    ):
        return {}
    if fields["scenario.name"] == "overlapping":
        config, figures = (
            dataset,
            {name: dict(zip(_METRICS, row, strict=True)) for name, row in _OVERLAPPING[dataset].items()},
        )
    elif fields["scenario.name"] == "class_incremental" and dataset in _CLASS_INCREMENTAL and beta in _BETAS:
        config = f"{dataset}_fcil"
        figures = {name: {"avg": row[_BETAS.index(beta)]} for name, row in _CLASS_INCREMENTAL[dataset].items()}
    else:
        return {}
    published = experiment_fields(resolve(get_config(config)).to_dict())
    protocol = [name for name in ("backbone.name", *benchmark.fields) if name in published and name not in _MAY_DIFFER]
    trained = [row for row in benchmark.shown if row.trains]
    same_budget = all(row.fields["train.epochs"] == published["train.epochs"] for row in trained)
    return figures if same_budget and all(fields[name] == published[name] for name in protocol) else {}
