"""The settings of class-aware prompt aggregation (CPA, Eqs. 9-11), and the rule that they choose."""

from dataclasses import dataclass

from c2prompt_jax import aggregation
from c2prompt_jax.base.schema import Positive


@dataclass(frozen=True)
class ClassAwareSettings:
    cpa: bool = True
    tau: Positive = 0.1
    normalise_histograms: bool = True


def class_aware_rule(settings: ClassAwareSettings) -> aggregation.Rule:
    return aggregation.class_aware(settings.tau, "unit" if settings.normalise_histograms else "none")
