"""MixStyle (Zhou et al., ICLR 2021) across clients: training images take on the style of another client's."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.backends.vmap import tracing
from c2prompt_jax.backends.vmap.inputs import kept_patches
from c2prompt_jax.base.arrays import STATIC, Array, PyTree, einsum, pytree, take
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.objective import Batch, Wrapped
from c2prompt_jax.methods.requests import Backend, Minimise, Reply, Request, Sum, is_training

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_MOST_STYLES = 8  # That a client is sent, so that the traffic does not grow with the square of the clients.
_CONCENTRATION = 0.1


class Style(NamedTuple):
    """Of each channel, over an image's patches."""

    mean: Array
    deviation: Array


def style_of(patches: Array) -> Style:
    """From tokens [B, S, D] to [B, D]."""
    return Style(patches.mean(1), jnp.sqrt(patches.var(1) + 1e-6))


def restyled(patches: Array, other: Style, own_share: Array) -> Array:
    """Each image keeps `own_share` [B] of its style, and takes the rest from `other` [B, D]."""
    own, share = style_of(patches), own_share[:, None]
    mixed = Style(*(share * mine + (1 - share) * theirs for mine, theirs in zip(own, other, strict=True)))
    return (patches - own.mean[:, None]) * (mixed.deviation / own.deviation)[:, None] + mixed.mean[:, None]


@pytree
class StyleMixed(Wrapped):
    """The wrapper's `own` is other clients' styles, [N, D]."""

    probability: float
    patches: int = field(metadata=STATIC)

    def terms(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> tuple[dict[str, Array], PyTree]:
        def draw(key: Array) -> tuple[Array, Array]:
            for_style, for_share = jax.random.split(jax.random.fold_in(key, 0x51))  # The method may use `key` itself.
            chosen = jax.random.randint(for_style, (), 0, len(own[1].mean))
            return chosen, jax.random.beta(for_share, _CONCENTRATION, _CONCENTRATION)

        (chosen, own_share), first = jax.vmap(draw)(batch.keys), backbone.architecture.leading_tokens
        patches = batch.hidden[:, first : first + self.patches]
        applies = jax.random.bernoulli(jax.random.fold_in(batch.key, 0x51), self.probability)
        patches = jnp.where(applies, restyled(patches, take(own[1], chosen), own_share), patches)
        hidden = batch.hidden.at[:, first : first + self.patches].set(patches)
        return self.inner.terms(backbone, params, own[0], batch._replace(hidden=hidden))

    @property
    def tallies_histograms(self) -> bool:  # type: ignore[override]
        return self.inner.tallies_histograms


def _summed_styles(backbone: "Backbone", own: None, batch: Batch) -> Style:
    style = style_of(batch.hidden[:, backbone.architecture.leading_tokens :])
    return Style(*(einsum("b,bd->d", batch.mask * 1.0, part) for part in style))


def require_tokens_to_mix(federation: Federation, training: Minimise | None) -> None:
    while training is not None and isinstance(training.objective, Wrapped):
        training = replace(training, objective=training.objective.inner, own=training.own[0])
    if training is None or not tracing.reads_hidden(federation.backbone, training, federation.train.batch_size):
        raise C2PromptError(
            "train.mixstyle changes the tokens that enter a method's first block, and this method trains on none. "
            "Use one with prompts or LoRA, or tune the whole model from method.first_block=1 on."
        )


@dataclass(frozen=True)
class WithMixStyle:
    """Before local training, the clients exchange their images' mean styles."""

    backend: Backend
    federation: Federation

    def answer(self, request: Request) -> Reply:
        train = self.federation.train
        if not (train.mixstyle and isinstance(request, Minimise) and is_training(request)):
            return self.backend.answer(request)
        asked = request.values(("now", "who", "unlabelled"))
        sums = self.backend.answer(Sum(purpose="styles", function=Partial(_summed_styles), augment=False, **asked))
        if len(givers := np.flatnonzero(sums.answered)) < 2:
            return self.backend.answer(request)
        styles = Style(
            *(np.asarray(part) / request.now.images.clip(1).astype(np.float32)[:, None] for part in sums.values)
        )
        objective = StyleMixed(
            request.objective, train.mixstyle, kept_patches(self.federation.backbone.architecture, train.patch_dropout)
        )
        own = request.own, take(styles, self._others(givers, request))
        return self.backend.answer(replace(request, objective=objective, own=own))

    def _others(self, givers: np.ndarray, request: Request) -> np.ndarray:
        """For each client, those that follow it in a random circle of the givers, [K, N]."""
        circle = random_for(self.federation.seed, "styles", request.now.number).permutation(givers)
        places = np.zeros(len(request.who), int)
        places[circle] = np.arange(len(circle))
        steps = 1 + np.arange(min(_MOST_STYLES, len(request.who) - 1)) % (len(circle) - 1)
        return np.asarray(circle[(places[:, None] + steps) % len(circle)])
