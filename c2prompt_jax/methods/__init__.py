"""What a method is written with, yours or ours. `docs/new-method.md` is the guide.

Each of our methods is one module in a folder here, whose `build` is its class.
"""

from c2prompt_jax.base.arrays import STATIC, pytree
from c2prompt_jax.methods.clients import Clients, LabelTokens
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.interface import Method
from c2prompt_jax.methods.markers import AtClient, ByClass, Drawn, Keep, Memory, PerPhase, Rows, Symmetric
from c2prompt_jax.methods.objective import Batch, Objective
from c2prompt_jax.methods.parts.exemplars import Exemplars, herd_exemplars, keep_exemplars
from c2prompt_jax.methods.parts.heads import (
    Classifier,
    apply_head,
    heads_of,
    initial_class_head,
    initial_heads,
    store_heads,
)
from c2prompt_jax.methods.parts.uploads import (
    for_each_client,
    no_uploads,
    store_shared,
    train_copies,
    train_shared,
    uploads_of,
)
from c2prompt_jax.methods.predictor import PixelPredictor, Predictor
from c2prompt_jax.methods.recipe import Recipe
from c2prompt_jax.methods.registry import NAMES, find, register
from c2prompt_jax.methods.requests import Mapped, Trained
from c2prompt_jax.methods.server_work import on_server
from c2prompt_jax.scenarios.rounds import Round

__all__ = [
    "NAMES",
    "STATIC",
    "AtClient",
    "Batch",
    "ByClass",
    "Classifier",
    "Clients",
    "Drawn",
    "Exemplars",
    "Federation",
    "Keep",
    "LabelTokens",
    "Mapped",
    "Memory",
    "Method",
    "Objective",
    "PerPhase",
    "PixelPredictor",
    "Predictor",
    "Recipe",
    "Round",
    "Rows",
    "Symmetric",
    "Trained",
    "apply_head",
    "find",
    "for_each_client",
    "heads_of",
    "herd_exemplars",
    "initial_class_head",
    "initial_heads",
    "keep_exemplars",
    "no_uploads",
    "on_server",
    "pytree",
    "register",
    "store_heads",
    "store_shared",
    "train_copies",
    "train_shared",
    "uploads_of",
]
