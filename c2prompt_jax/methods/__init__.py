"""What a method of your own is written with. `docs/new-method.md` is the guide.

Each of our methods is one module here, whose `build` is its class.
"""

from c2prompt_jax.methods.interface import (
    STATIC,
    Batch,
    Clients,
    Federation,
    LabelTokens,
    Method,
    Objective,
    Predictor,
    Recipe,
    Round,
    Trained,
    pytree,
)
from c2prompt_jax.methods.parts.heads import Classifier, apply_head, heads_of, initial_heads, store_heads
from c2prompt_jax.methods.parts.uploads import store_shared, train_shared, uploads_of
from c2prompt_jax.methods.registry import NAMES, find, register

__all__ = [
    "NAMES",
    "STATIC",
    "Batch",
    "Classifier",
    "Clients",
    "Federation",
    "LabelTokens",
    "Method",
    "Objective",
    "Predictor",
    "Recipe",
    "Round",
    "Trained",
    "apply_head",
    "find",
    "heads_of",
    "initial_heads",
    "pytree",
    "register",
    "store_heads",
    "store_shared",
    "train_shared",
    "uploads_of",
]
