"""How far a plan gives one training image to several clients. Cross-validation must count such an image once."""

from dataclasses import dataclass

import numpy as np

from c2prompt_jax.scenarios.plan import Plan, join


@dataclass(frozen=True)
class Repeats:
    """Each entry is for a phase. Without entries, every image counts as distinct."""

    arrived: tuple[int, ...] = ()  # Training images so far, with repeats.
    distinct_of_arrived: tuple[float, ...] = ()  # The share of those that are distinct.
    distinct_of_held: tuple[float, ...] = ()  # That share among the images that the clients have then.

    @classmethod
    def of(cls, plan: Plan) -> "Repeats":
        if np.bincount(join([holding.rows for holding in plan.holdings])).max(initial=0) <= 1:
            return NO_REPEATS
        images, seen = 0, set[int]()
        arrived, of_arrived, of_held = [], [], []
        for phase in range(plan.phases):
            holdings = [plan.holdings[index] for index in plan.holdings_in(phase).values()]
            held = join([holding.rows for holding in holdings])
            arriving = join([holding.rows for holding in holdings if holding.first_phase == phase])
            images += len(arriving)
            seen.update(arriving.tolist())
            arrived.append(images)
            of_arrived.append(len(seen) / images if images else 1.0)
            of_held.append(len(np.unique(held)) / len(held) if len(held) else 1.0)
        return cls(tuple(arrived), tuple(of_arrived), tuple(of_held))

    def distinct_share_of_first(self, images: float) -> float:
        """Of the first so many images to arrive. It is an estimate if some clients did not answer."""
        return float(np.interp(images, self.arrived, self.distinct_of_arrived)) if self.arrived else 1.0

    def distinct_share_in(self, phase: int) -> float:
        return self.distinct_of_held[phase] if self.distinct_of_held else 1.0


NO_REPEATS = Repeats()
