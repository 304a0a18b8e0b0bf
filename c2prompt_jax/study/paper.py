"""The C²Prompt paper's results, and the test of whether a run is comparable with them."""

from c2prompt_jax.config import experiment_fields, get_config, resolve
from c2prompt_jax.study.groups import Benchmark

_METRICS = ("avg", "aia", "fm", "ft", "bt", "ct")
_IMAGES = {"cifar100": 60_000, "imagenet_r": 30_000, "domainnet": 586_575}
# Fields that may differ from the paper's config: any draw of tasks follows its protocol, and β picks a table's column.
_MAY_DIFFER = ("data.name", "data.split_seed", "data.test_share", "scenario.draw", "scenario.beta")

# Tables 1 and 5.
_OVERLAPPING = {
    "imagenet_r": {
        "FedWeIT": (71.10, 74.30, 1.80, -2.39, -1.83, -3.86),
        "CFeD": (47.93, 59.79, 3.81, -17.67, -14.92, -29.60),
        "GLFC": (72.96, 75.21, 1.10, -3.87, -1.55, -5.11),
        "FedSpace": (72.27, 73.36, 2.01, -2.60, -4.91, -5.95),
        "Fed-L2P": (77.88, 75.03, 0.41, -2.79, -0.17, -2.92),
        "Fed-Dual": (76.85, 74.91, 0.49, -3.12, 0.22, -2.95),
        "Fed-CODA": (79.65, 75.14, -0.68, -2.53, 1.69, -1.18),
        "Fed-CPrompt": (76.75, 72.59, 0.63, -3.16, 0.00, -3.16),
        "Powder": (84.69, 84.08, -0.54, 4.48, 1.95, 6.04),
        "PILoRA": (45.43, 48.72, 0.92, -5.75, -7.32, -12.54),
        "Fed-MOS": (47.67, 47.08, 1.40, -3.30, -0.12, -3.37),
        "LoRM": (58.00, 67.78, 8.71, -4.67, -9.22, -13.70),
        "C²Prompt": (87.20, 85.93, -0.36, 7.63, 1.12, 8.52),
    },
    "domainnet": {
        "FedWeIT": (67.84, 69.63, 1.91, -2.92, -3.11, -4.97),
        "CFeD": (42.85, 60.19, 1.65, -4.98, -13.32, -15.64),
        "GLFC": (69.75, 70.34, 1.23, -4.08, -2.46, -6.04),
        "FedSpace": (68.98, 70.71, 1.80, 1.87, -4.16, -1.45),
        "Fed-L2P": (70.98, 72.36, 0.16, -2.18, 0.10, -2.09),
        "Fed-Dual": (71.90, 72.15, 0.16, -1.82, 0.41, -1.49),
        "Fed-CODA": (72.47, 72.84, 0.01, -0.82, 0.83, -0.15),
        "Fed-CPrompt": (71.28, 69.92, 0.18, -2.78, 0.00, -2.78),
        "Powder": (75.98, 77.28, 0.10, 1.28, 0.14, 1.40),
        "PILoRA": (31.22, 40.76, 0.55, -0.12, -0.74, -1.81),
        "Fed-MOS": (40.37, 45.22, 0.31, -1.43, -1.21, -2.50),
        "LoRM": (23.18, 28.49, 5.72, -1.32, -0.11, -1.40),
        "C²Prompt": (78.88, 77.55, -0.02, 3.87, 0.23, 4.05),
    },
    "cifar100": {
        "FedWeIT": (95.17, 95.61, 0.48, 3.76, -0.91, 3.04),
        "CFeD": (73.87, 79.06, 2.07, -11.01, -4.71, -14.78),
        "GLFC": (95.35, 95.92, 0.35, 5.51, -0.54, 5.08),
        "FedSpace": (94.17, 94.87, 1.03, 0.37, -2.46, -1.60),
        "Fed-L2P": (95.65, 95.68, 0.08, 0.89, 0.08, 0.95),
        "Fed-Dual": (95.35, 95.08, 0.27, 0.70, -0.24, 0.51),
        "Fed-CODA": (82.05, 55.71, 13.77, -30.25, -18.60, -45.13),
        "Fed-CPrompt": (94.22, 94.04, 0.08, 0.32, 0.00, 0.32),
        "Powder": (95.78, 95.83, 0.35, 2.03, -0.36, 1.74),
        "PILoRA": (76.21, 82.31, 0.32, 0.01, -0.42, -0.40),
        "Fed-MOS": (85.11, 87.23, 0.20, -0.31, -0.11, -0.45),
        "LoRM": (77.42, 80.11, 0.74, 0.07, 0.20, 0.22),
        "C²Prompt": (97.32, 96.78, -0.05, 2.57, 0.31, 2.82),
    },
}
# Tables 3 and 4: FAA at each β.
_BETAS = (0.5, 0.1, 0.05)
_CLASS_INCREMENTAL = {
    "imagenet_r": {
        "EWC": (58.93, 48.15, 43.68),
        "LwF": (54.03, 41.02, 46.07),
        "FisherAvg": (58.68, 50.82, 47.33),
        "RegMean": (61.18, 57.00, 55.80),
        "CCVR": (70.00, 62.60, 60.38),
        "L2P": (42.08, 23.85, 16.98),
        "CODA-P": (61.18, 36.73, 25.82),
        "FedProto": (58.52, 47.30, 52.93),
        "TARGET": (54.65, 45.83, 41.32),
        "PILoRA": (53.67, 51.62, 49.37),
        "Powder": (74.62, 67.14, 62.26),
        "LoRM": (72.48, 63.83, 66.45),
        "C²Prompt": (75.23, 69.74, 68.74),
    },
    "cifar100": {
        "EWC": (78.46, 72.42, 64.51),
        "LwF": (62.87, 55.56, 47.09),
        "FisherAvg": (76.10, 74.43, 65.31),
        "RegMean": (59.80, 45.88, 39.08),
        "CCVR": (79.95, 75.14, 65.30),
        "L2P": (83.88, 61.54, 55.00),
        "CODA-P": (82.25, 61.82, 46.74),
        "FedProto": (75.79, 70.02, 60.55),
        "TARGET": (74.72, 72.32, 62.60),
        "PILoRA": (76.48, 75.81, 74.80),
        "Powder": (87.46, 85.33, 82.03),
        "LoRM": (86.95, 81.76, 82.76),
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
