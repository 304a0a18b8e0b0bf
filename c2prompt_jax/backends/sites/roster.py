"""What the sites have declared: for each of their phases, its classes and how many images each has."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import Constraint, parse_section

MOST_IMAGES = 5_000_000

_Count = Annotated[int, Constraint(lambda count: 0 <= count <= MOST_IMAGES, f"from 0 to {MOST_IMAGES:,}")]
_Name = Annotated[str, Constraint(lambda name: 0 < len(name.strip()) <= 1000, "from 1 to 1,000 characters")]


@dataclass(frozen=True)
class Collection:
    """One site's images of one phase. The counts are by class."""

    site: _Name
    phase: Annotated[int, Constraint(lambda phase: abs(phase) < 2**62, "smaller")] | None
    fingerprint: _Name  # By which the site finds these images again.
    class_names: tuple[_Name, ...]
    train: tuple[_Count, ...]
    test: tuple[_Count, ...]
    validation: tuple[_Count, ...]
    unlabelled: _Count
    has_colour: bool

    @classmethod
    def parse(cls, values: Any) -> "Collection":
        found = parse_section(cls, values, "the declaration's")
        if {len(counts) for counts in found.counts} != {len(found.class_names)}:
            raise C2PromptError("the declaration does not have a count for each class.")
        return found

    @property
    def counts(self) -> tuple[tuple[int, ...], ...]:
        """In the order of `Split`."""
        return self.train, self.test, self.validation

    @property
    def images(self) -> int:
        return sum(map(sum, self.counts)) + self.unlabelled


@dataclass(frozen=True)
class Roster:
    key: int  # Drawn for each run. The sites keep its files under that number.
    stages: tuple[tuple[Collection, ...], ...]  # Those of the runs that this one continues, and then its own.
    hardware: dict[str, str]  # By site.
    secure_aggregation: bool

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Roster":
        stages = tuple(tuple(map(Collection.parse, stage)) for stage in stored["stages"])
        return cls(stored["key"], stages, stored["hardware"], stored["secure_aggregation"])

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def collections(self) -> list[Collection]:
        return [collection for stage in self.stages for collection in stage]
