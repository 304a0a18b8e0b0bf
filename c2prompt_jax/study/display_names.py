"""Methods, datasets and settings as a paper writes them."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

METHODS = {
    "c2prompt": "C²Prompt",
    "c2prompt_plus": "C²Prompt+",
    "c2prompt_released": "C²Prompt (released code)",
    "powder": "Powder",
    "fed_l2p": "Fed-L2P",
    "fed_dual": "Fed-Dual",
    "fed_coda": "Fed-CODA",
    "fed_cprompt": "Fed-CPrompt",
    "hgp": "HGP",
    "linear": "Linear head",
    "ncm": "NCM",
    "ridge": "Ridge",
    "lora_lda": "LoRA-LDA",
    "fed_lora": "Fed-LoRA",
    "lorm": "LoRM",
    "pilora": "PILoRA",
    "fed_mos": "Fed-MOS",
    "stsa": "STSA",
    "fedavg": "FedAvg",
    "ewc": "EWC",
    "lwf": "LwF",
    "fisher_avg": "FisherAvg",
    "regmean": "RegMean",
    "ccvr": "CCVR",
    "fedproto": "FedProto",
    "target": "TARGET",
    "glfc": "GLFC",
    "fedweit": "FedWeIT",
    "cfed": "CFeD",
    "fedspace": "FedSpace",
    "kd3a": "KD3A",
    "fade": "FADE",
    "fedema": "FedEMA",
    "ditto": "Ditto",
    "fedmd": "FedMD",
    "fedproto_heterogeneous": "FedProto (own backbones)",
}
_DATASETS = {
    "cifar100": "CIFAR-100",
    "imagenet_r": "ImageNet-R",
    "domainnet": "DomainNet",
    "fashion_mnist_small": "Fashion-MNIST (subset)",
    "arrays": "Images in memory",
    "sites": "Real sites",
}
_SCENARIOS = {"class_incremental": "class-incremental", "overlapping": "overlapping tasks", "domains": "new domains"}
_FIELDS = {"scenario.beta": "β", "privacy.epsilon": "ε", "privacy.delta": "δ", "backbone.image_size": "image size"}


class Label(str):
    """A row's label as it is typed and as CSV files have it. People are shown `display`."""

    display: str

    @classmethod
    def of(cls, text: str, fields: Mapping[str, Any], uses_display_names: bool = True) -> "Label":
        label, method = cls(text), fields["method.name"]
        is_built_in = uses_display_names and method in METHODS and "method's source" not in fields
        label.display = METHODS[method] + text.removeprefix(method) if is_built_in else text
        return label


def dataset_name(fields: Mapping[str, Any]) -> str:
    """Your own images are called after their folder or file."""
    name, path = fields["data.name"].removeprefix("tfds:"), PurePath(fields["data.path"] or "")
    return path.name or name if name in ("folder", "domain_folders") else _DATASETS.get(name, name)


def scenario_name(fields: Mapping[str, Any]) -> str:
    return _SCENARIOS[fields["scenario.name"]]


def field_name(field: str) -> str:
    return _FIELDS.get(field, field.rpartition(".")[2].replace("_", " "))
