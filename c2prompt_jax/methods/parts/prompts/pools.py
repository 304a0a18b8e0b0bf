"""A pool of slots that fills as tasks start."""

from dataclasses import dataclass

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import Blocks, Count
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.equations.prompts import Slots, add_slots, empty_pool
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.scenarios.rounds import Round


@dataclass(frozen=True)
class SlotSettings:
    name: str
    blocks: Blocks = (4, 5, 6)
    components: Count = 10
    prompt_length: Count = 8


def blank_pool(slots: int, settings: SlotSettings, federation: Federation) -> Slots:
    federation.check_blocks("method.blocks", settings.blocks)
    if settings.components > federation.width:
        raise C2PromptError(
            f"method.components is {settings.components}, but at most {federation.width} are orthogonal."
        )
    return empty_pool(slots, len(settings.blocks), settings.components, settings.prompt_length, federation.width)


def with_new_slots(pool: Slots, federation: Federation, now: Round) -> Slots:
    noise = {name: np.zeros(leaf.shape, np.float32) for name, leaf in pool.items()}
    for slot in np.flatnonzero(now.new).tolist():
        for name, leaf in noise.items():
            leaf[slot] = random_for(federation.seed, f"slot {name}", slot).normal(size=leaf.shape[1:])
    return add_slots(pool, noise, now.new, federation.stable_slots)
