"""The settings that belong to no one method or scenario. `docs/configuration.md` explains them."""

from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal

from c2prompt_jax.base.schema import (
    Constraint,
    Count,
    Epochs,
    Index,
    NonNegative,
    PartShare,
    Positive,
    Probability,
    Seed,
    Share,
)

Range = Annotated[tuple[Positive, Positive], Constraint(lambda pair: pair[0] <= pair[1], "a low and a high value")]

# What `--fast` sets. A run stores these fields and not the flag, so a change here alters no stored run.
FAST_FIELDS = {"train.fixed_crops": 2, "train.query_view": "test"}


@dataclass(frozen=True)
class DataSettings:
    name: str = "folder"
    path: str | None = None
    layout: Literal["auto", "classes", "splits"] = "auto"
    columns: tuple[str, ...] | None = None
    image_folder: str | None = None
    missing: tuple[str, ...] | None = None
    case_sensitive: bool = False
    exclude: tuple[str, ...] = ()
    pixel_range: (
        Annotated[tuple[float, float], Constraint(lambda pair: pair[0] < pair[1], "black, and a higher white")] | None
    ) = None
    domains: tuple[str, ...] | None = None
    split_seed: Seed = 0
    test_share: Annotated[float, Constraint(lambda share: 0 < share < 1, "a fraction between 0 and 1")] = 0.2
    validation_share: PartShare = 0.0
    resize: Literal["short_side", "stretch"] = "short_side"
    centre_share: Share = 0.875
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"


@dataclass(frozen=True)
class BackboneSettings:
    name: str = "timm/vit_base_patch16_224.augreg_in21k_ft_in1k"
    image_size: Annotated[int, Constraint(lambda size: 1 <= size <= 2048, "from 1 to 2048")] = 224
    epsilon: Positive | None = None
    pixel_mean: tuple[float, float, float] | None = None
    pixel_std: tuple[Positive, Positive, Positive] | None = None
    by_client: tuple[str, ...] | None = None


class OwnOptimizer(str):
    """A user's Optax transformation, or function from a learning rate to one, as a config holds it.

    The text names it by its fingerprint, and is all that a run stores. Read back from there, it has no `source`.
    """

    source: Any = None


@dataclass(frozen=True)
class TrainSettings:
    epochs: Epochs = 10
    batch_size: Count = 64
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    learning_rate: Positive = 0.005
    augment: Literal["none", "flip", "crop"] = "crop"
    crop_area: Range = (0.08, 1.0)
    crop_aspect: Range = (3 / 4, 4 / 3)
    weight_decay: NonNegative | None = None
    momentum: PartShare | None = None
    clip_norm: Positive | None = None
    schedule: Literal["constant", "cosine"] = "constant"
    warmup: PartShare = 0.0
    fixed_crops: Annotated[int, Constraint(lambda count: 2 <= count <= 64, "from 2 to 64")] | None = None
    query_view: Literal["training", "test"] = "training"
    patch_dropout: PartShare = 0.0
    mixstyle: Probability = 0.0

    @property
    def has_fixed_crops(self) -> bool:
        return self.augment == "crop" and self.fixed_crops is not None

    @property
    def view_count(self) -> int:
        """How many ways a training image can look, or 0 if there is no end to them."""
        return {"none": 1, "flip": 2, "crop": self.fixed_crops or 0}[self.augment]

    @property
    def cached_queries(self) -> int:
        """How many of a training image's queries are those of its test view, plain and then mirrored."""
        return 1 if self.query_view == "test" else {"none": 1, "flip": 2, "crop": 0}[self.augment]


@dataclass(frozen=True)
class FederationSettings:
    """Who takes part, and how well."""

    mode: Literal["federated", "alone", "central"] = "federated"
    sample_share: Share = 1.0
    dropout: PartShare = 0.0
    join_phases: tuple[Index, ...] | None = None
    leave_phases: tuple[Count, ...] | None = None
    flipped_clients: tuple[Index, ...] = ()
    scaled_clients: tuple[Index, ...] = ()
    update_scale: float = 10.0
    broken_clients: tuple[Index, ...] = ()
    backdoor_clients: tuple[Index, ...] = ()
    backdoor_share: Probability = 0.5
    backdoor_class: str | None = None


@dataclass(frozen=True)
class PrivacySettings:
    """Differential privacy for the clients' training images. Without an `epsilon`, there is none."""

    epsilon: Annotated[float, Constraint(lambda value: 0.05 <= value <= 1000, "from 0.05 to 1000")] | None = None
    delta: Annotated[float, Constraint(lambda value: 1e-12 <= value <= 0.1, "from 1e-12 to 0.1")] = 1e-5
    unit: Literal["client", "image"] = "client"
    clip_norm: Positive = 1.0
    sample_rate: Annotated[float, Constraint(lambda value: 1e-4 <= value <= 1, "from 0.0001 to 1")] = 1.0

    @property
    def is_on(self) -> bool:
        return self.epsilon is not None


@dataclass(frozen=True)
class OriginSettings:
    """The run that this one forks from, at a round, or else continues."""

    workdir: str | None = None
    round: Count | None = None


@dataclass(frozen=True)
class EvaluationSettings:
    task_free: bool = True
    references: bool = False
    test: bool = True
    novelty: Literal["energy", "mahalanobis"] | None = None
    known_share: Share = 0.95


@dataclass(frozen=True)
class RuntimeSettings:
    """How a run executes. None of this belongs to the experiment, so it may change when a run resumes."""

    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    attention: Literal["auto", "plain", "fused"] = "auto"
    memory_gb: Positive | None = None
    keep_gb: NonNegative | None = None
    client_chunk: Count | None = None
    micro_batch: Count | None = None
    remat: bool | None = None
    unroll: bool | None = None
    devices: Count | None = None
    client_shards: Count | None = None
    distributed: bool = False
    coordinator: str | None = None
    processes: Count | None = None
    process_id: Index | None = None
    host_timeout: Count = 100
    cache_dir: str | None = None
    compilation_cache: bool = True
    feature_cache: bool = True
    mirror: str | None = None
    checksums: str | None = None
    download_timeout: Positive = 60.0
    assume_yes: bool = False
    quiet: bool = False
    tensorboard: bool = False
    record_uploads: bool = False
    keep_rounds: tuple[Count, ...] = ()
    wandb: str | None = None


@dataclass(frozen=True)
class Settings:
    """A validated config. `scenario` and `method` are the settings classes of the ones that it names,
    and `aggregator` is a `RuleChoice`.
    """

    seed: int
    data: DataSettings
    backbone: BackboneSettings
    scenario: Any
    train: TrainSettings
    method: Any
    aggregator: Any
    federation: FederationSettings
    privacy: PrivacySettings
    origin: OriginSettings
    evaluation: EvaluationSettings
    runtime: RuntimeSettings

    def to_dict(self) -> dict[str, Any]:
        return asdict(replace(self, aggregator=self.aggregator.to_dict()))
