"""A ViT's sizes, and the blocks and projections that it has."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

from c2prompt_jax.base.errors import C2PromptError, unknown

PROJECTIONS = ("query", "key", "value", "output", "expand", "contract")


@dataclass(frozen=True)
class Architecture:
    width: int
    depth: int
    heads: int
    mlp_width: int
    patch: int
    image_size: int
    epsilon: float
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]
    activation: str = "gelu"
    class_token: bool = True  # Without one, the feature is pooled from the patches by attention.
    registers: int = 0
    input_norm: bool = False

    @property
    def leading_tokens(self) -> int:
        """Those before the patches."""
        return self.class_token + self.registers

    @property
    def tokens(self) -> int:
        return self.leading_tokens + (self.image_size // self.patch) ** 2

    @property
    def parameters(self) -> int:
        """Those of the blocks' matrices, which are nearly all."""
        return self.depth * self.width * (4 * self.width + 2 * self.mlp_width)

    def projection_shape(self, name: str) -> tuple[int, int]:
        """The widths (in, out) of one of a block's projections."""
        if name not in PROJECTIONS:
            raise unknown("projection", str(name), PROJECTIONS)
        return self.mlp_width if name == "contract" else self.width, self.mlp_width if name == "expand" else self.width

    def checked_blocks(self, blocks: Iterable[int]) -> list[int]:
        """The block numbers in order, each once. One that the backbone lacks is an error."""
        numbers = list(blocks)
        for block in numbers:
            if not (isinstance(block, Integral) and 0 <= block < self.depth):
                raise C2PromptError(f"The backbone has no block {block!r}. Choose from 0 to {self.depth - 1}.")
        return sorted(set(map(int, numbers)))
