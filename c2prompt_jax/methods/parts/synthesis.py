"""TARGET's synthesis of images from a model alone, on the server.

In each round, a copy of a generator learns a batch that the model, as teacher, assigns to random classes. After a
warm-up, the batch must also set the teacher apart from a student that is distilled on the batches so far. The generator
itself takes one step in each round, along the sum of its copy's gradients.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import jax
import jax.numpy as jnp
import optax

from c2prompt_jax.base.arrays import STATIC, Array, PyTree, pytree, where_rows
from c2prompt_jax.base.schema import Index, Steps, up_to
from c2prompt_jax.equations import losses
from c2prompt_jax.methods.parts.encoders import Encoder
from c2prompt_jax.methods.parts.generator import LATENT_WIDTH, generate, initial_generator
from c2prompt_jax.methods.parts.heads import apply_head
from c2prompt_jax.methods.parts.tuning import Model

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_GENERATOR_RATE, _LATENT_RATE, _LABEL_WEIGHT, _STUDENT_TEMPERATURE = 0.002, 0.01, 0.5, 20.0
_adam = partial(optax.adam, b1=0.5)
_STUDENT_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.add_decayed_weights(1e-4), optax.sgd(0.002, 0.9))


@dataclass(frozen=True)
class SynthesisSettings:
    synthesis_rounds: Annotated[int, up_to(1000)] = 30
    synthesis_batch: Annotated[int, up_to(1024)] = 16
    generator_steps: Steps = 80
    warmup_rounds: Index = 20
    student_steps: Steps = 50


@pytree
class Teacher:
    encoder: Encoder
    backbone: "Backbone"
    model: Model
    classes: Array  # [C] those that it knows
    batch: int = field(metadata=STATIC)

    def logits(self, pixels: Array, student: Model | None = None) -> Array:
        """[B, C], its own or those of a `student`."""
        model = student or self.model
        return apply_head(model["head"], self.encoder.of_pixels(self.backbone, model["encoder"], pixels))


def synthesise(settings: SynthesisSettings, teacher: Teacher, key: Array) -> tuple[Array, Array]:
    """The best batch of each round as uint8 images [M, H, W, 3], and the teacher's logits [M, C] for them."""
    for_generator, for_student, *for_rounds = jax.random.split(key, 2 + settings.synthesis_rounds)
    side, count = teacher.backbone.architecture.image_size, settings.synthesis_rounds * teacher.batch
    generator, student = initial_generator(for_generator, side), _untrained(teacher.model, for_student)
    generator_state, student_state = _adam(0.0).init(generator), _STUDENT_OPTIMIZER.init(student)
    images, logits = jnp.zeros((count, side, side, 3), jnp.uint8), jnp.zeros((count, len(teacher.classes)))
    for number, key in enumerate(for_rounds):
        for_batch, for_distilling = jax.random.split(key)
        rival = student if number + 1 >= settings.warmup_rounds else None
        batch, gradients = _learn_batch(teacher, rival, generator, for_batch, settings.generator_steps)
        generator, generator_state = _step_generator(generator, generator_state, gradients, settings.generator_steps)
        start = number * teacher.batch
        images, logits = _store(teacher, images, logits, batch, start)
        if settings.warmup_rounds <= number < settings.synthesis_rounds - 1:
            pool = images, logits, start + teacher.batch
            student, student_state = _distil(
                teacher, student, student_state, pool, for_distilling, settings.student_steps
            )
    return images, logits


def generator_loss(teacher_logits: Array, student_logits: Array | None, labels: Array, classes: Array) -> Array:
    """Half the teacher's cross-entropy, less KL(teacher ‖ student) on the images where the two agree."""
    loss = _LABEL_WEIGHT * losses.cross_entropy(teacher_logits, labels, classes)
    if student_logits is not None:
        guesses = [jnp.where(classes, logits, -jnp.inf).argmax(1) for logits in (teacher_logits, student_logits)]
        loss -= (guesses[0] == guesses[1]) * losses.divergence(student_logits, teacher_logits, classes, 1.0)
    return loss.mean()


@jax.jit
def _learn_batch(teacher: Teacher, student: Model | None, generator: PyTree, key: Array, steps: int) -> PyTree:
    """The pixels of the step with the lowest loss, and the sum of the generator's gradients."""
    for_latents, for_labels, for_shifts = jax.random.split(key, 3)
    labels = jax.random.choice(for_labels, len(teacher.classes), (teacher.batch,), p=teacher.classes * 1.0)
    params = {"generator": generator, "latents": jax.random.normal(for_latents, (teacher.batch, LATENT_WIDTH))}
    rates = {"generator": _adam(_GENERATOR_RATE), "latents": _adam(_LATENT_RATE)}
    optimizer, side = (
        optax.multi_transform(rates, {name: name for name in rates}),
        teacher.backbone.architecture.image_size,
    )

    def loss(params: PyTree, index: Array) -> tuple[Array, Array]:
        pixels = generate(params["generator"], params["latents"], side)
        shifted = jax.vmap(_shift_and_flip)(
            pixels, jax.random.split(jax.random.fold_in(for_shifts, index), len(pixels))
        )
        rival = None if student is None else teacher.logits(shifted, student)
        return generator_loss(teacher.logits(shifted), rival, labels, teacher.classes), pixels

    def step(index: Array, carry: PyTree) -> PyTree:
        params, state, best, total = carry
        found, gradients = jax.value_and_grad(loss, has_aux=True)(params, index)
        updates, state = optimizer.update(gradients, state)
        total = jax.tree.map(jnp.add, total, gradients["generator"])
        return optax.apply_updates(params, updates), state, where_rows(found[0] < best[0], found, best), total

    nothing = (jnp.float32(jnp.inf), jnp.zeros((teacher.batch, side, side, 3))), jax.tree.map(jnp.zeros_like, generator)
    _, _, (_, pixels), total = jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params), *nothing))
    return pixels, total


@jax.jit
def _step_generator(generator: PyTree, state: PyTree, gradients: PyTree, steps: int) -> PyTree:
    updates, state = _adam(_GENERATOR_RATE * steps).update(gradients, state)
    return optax.apply_updates(generator, updates), state


@jax.jit
def _store(teacher: Teacher, images: Array, logits: Array, pixels: Array, start: int) -> PyTree:
    stored, rows = jnp.round(255 * pixels).astype(jnp.uint8), start + jnp.arange(len(pixels))
    return images.at[rows].set(stored), logits.at[rows].set(teacher.logits(stored / 255))


@jax.jit
def _distil(teacher: Teacher, student: Model, state: PyTree, pool: PyTree, key: Array, steps: int) -> PyTree:
    images, logits, filled = pool

    def loss(student: Model, rows: Array) -> Array:
        found = teacher.logits(images[rows] / 255, student)
        return losses.divergence(found, logits[rows], teacher.classes, _STUDENT_TEMPERATURE).mean()

    def step(index: Array, carry: PyTree) -> PyTree:
        rows = jax.random.randint(jax.random.fold_in(key, index), (teacher.batch,), 0, filled)
        updates, state = _STUDENT_OPTIMIZER.update(jax.grad(loss)(carry[0], rows), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (student, state))


def _shift_and_flip(image: Array, key: Array) -> Array:
    for_corner, for_flip = jax.random.split(key)
    padded, corner = jnp.pad(image, ((4, 4), (4, 4), (0, 0))), jax.random.randint(for_corner, (2,), 0, 9)
    shifted = jax.lax.dynamic_slice(padded, (*corner, 0), image.shape)
    return jnp.where(jax.random.bernoulli(for_flip), shifted[:, ::-1], shifted)


@jax.jit
def _untrained(model: Model, key: Array) -> Model:
    """With every matrix drawn afresh, by Glorot's rule."""

    def redraw(path: Any, leaf: Array, key: Array) -> Array:
        is_matrix = path[-1].key in ("kernel", "weight")
        return jax.random.normal(key, leaf.shape) * (2 / sum(leaf.shape[-2:])) ** 0.5 if is_matrix else leaf

    untrained: Model = jax.tree.map_with_path(redraw, model, optax.tree_utils.tree_split_key_like(key, model))
    return untrained
