"""Each baseline's loss and its gradient, against PyTorch in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from c2prompt_jax.base.arrays import einsum
from c2prompt_jax.methods import pytree
from c2prompt_jax.methods.low_rank import fed_mos, pilora
from c2prompt_jax.methods.parts.fisher import fisher_information
from c2prompt_jax.methods.parts.generator import LATENT_WIDTH, generate, initial_generator
from c2prompt_jax.methods.parts.rehearsal import Past
from c2prompt_jax.methods.parts.synthesis import generator_loss
from c2prompt_jax.methods.parts.tuning import ModelLoss
from c2prompt_jax.methods.replay import cfed, fedspace, fedweit, glfc
from c2prompt_jax.methods.whole_model import ewc, fedproto, lwf, target
from tests.methods.one_layer import (
    CLASSES,
    CURRENT,
    ENCODER,
    IMAGES,
    OLD,
    WIDTH,
    OneLayer,
    draw_batch,
    draw_exemplars,
    draw_model,
    loss_and_gradient,
    marks,
    normal,
)
from tests.toys import assert_agree

torch = pytest.importorskip("torch")
F = torch.nn.functional
KNOWN = sorted(OLD + CURRENT)


@pytest.fixture(params=[0, 1])
def random(request):
    return np.random.default_rng(request.param)


def tensors(tree):
    return jax.tree.map(lambda leaf: torch.tensor(np.asarray(leaf, float)), tree)


def indices(array):
    return torch.tensor(np.asarray(array, np.int64))


def features_of(matrix, query):
    return torch.tanh(tensors(query) @ matrix.reshape(WIDTH, WIDTH))


def logits_of(model, query):
    return F.linear(features_of(model["encoder"], query), model["head"]["weight"], model["head"]["bias"])


def cross_entropy_among(classes, logits, real_labels):
    return F.cross_entropy(logits[:, classes], indices([classes.index(label) for label in real_labels.tolist()]))


def plain_loss(model, batch, classes=CURRENT):
    return cross_entropy_among(classes, logits_of(model, batch.query), batch.real_labels)


def softened(student, teacher):
    return F.cross_entropy(student[:, OLD] / 2, F.softmax(teacher[:, OLD] / 2, 1))


def assert_same_loss(objective, params, own, batch, definition):
    leaves = jax.tree.map(torch.Tensor.requires_grad_, tensors(params))
    expected = definition(leaves)
    expected.backward()
    value, gradient = loss_and_gradient(params, objective, own, batch)
    assert float(value) == pytest.approx(expected.item(), rel=1e-5)
    assert_agree(gradient, jax.tree.map(lambda leaf: leaf.grad.numpy(), leaves))


def test_ewc(random):
    model, anchor, batch = draw_model(random), draw_model(random), draw_batch(random)
    fisher = jax.tree.map(np.square, draw_model(random))

    def definition(model):
        parts = zip(*map(jax.tree.leaves, (model, tensors(anchor), tensors(fisher))), strict=True)
        return plain_loss(model, batch) + 0.03 * sum((weight * (new - old) ** 2).sum() for new, old, weight in parts)

    assert_same_loss(ewc.ElasticLoss(ENCODER, anchor, fisher, 0.03), model, None, batch, definition)


def test_fisher_information_sums_each_real_images_squared_gradient(random):
    model, batch = draw_model(random), draw_batch(random)._replace(mask=jnp.arange(IMAGES) < 5)
    leaves, structure = jax.tree.flatten(jax.tree.map(torch.Tensor.requires_grad_, tensors(model)))
    expected = [0] * len(leaves)
    for image in range(5):
        log_p = -plain_loss(structure.unflatten(leaves), batch.only(np.array([image])))
        slopes = torch.autograd.grad(log_p, leaves)
        expected = [
            total + log_p.exp().item() * slope.numpy() ** 2 for total, slope in zip(expected, slopes, strict=True)
        ]
    assert_agree(jax.jit(fisher_information)(ModelLoss(ENCODER), model, None, batch), structure.unflatten(expected))


def test_lwf(random):
    model, teacher, batch = draw_model(random), draw_model(random), draw_batch(random)

    def definition(model):
        student, old = logits_of(model, batch.query), logits_of(tensors(teacher), batch.query)
        return plain_loss(model, batch) + 0.5 * softened(student, old)

    assert_same_loss(lwf.DistillingLoss(ENCODER, teacher, marks(OLD), 0.5, 2.0), model, None, batch, definition)


def test_fedproto(random):
    model, prototypes, batch = draw_model(random), normal(random, CLASSES, WIDTH), draw_batch(random)

    def definition(model):
        features, labels = features_of(model["encoder"], batch.query), indices(batch.real_labels)
        goals = torch.where((labels == 3)[:, None], features.detach(), tensors(prototypes)[labels])  # 3 has none yet.
        return plain_loss(model, batch) + 0.1 * F.mse_loss(features, goals)

    assert_same_loss(fedproto.PrototypeLoss(ENCODER, prototypes, 0.1 * ~marks([3])), model, None, batch, definition)


def test_target(random):
    model, batch = draw_model(random), draw_batch(random)
    images, logits = random.integers(0, 256, (9, 2, 2, 3), np.uint8), normal(random, 9, CLASSES)
    rows = [int(jax.random.randint(key, (), 0, 9)) for key in batch.keys]

    def definition(model):
        student = logits_of(model, images[rows].reshape(-1, WIDTH) / 255)
        return plain_loss(model, batch) + 25 * softened(student, tensors(logits[rows]))

    objective = target.SyntheticReplayLoss(ENCODER, (images, logits), marks(OLD), 25.0, 2.0)
    assert_same_loss(objective, model, None, batch, definition)


def test_targets_generator(random):
    teacher, labels = 2 * normal(random, 20, CLASSES), random.choice(OLD, 20)
    student = teacher + 2 * normal(random, 20, CLASSES)
    log_t, log_s = (F.log_softmax(tensors(logits)[:, OLD], 1) for logits in (teacher, student))
    agree = log_t.argmax(1) == log_s.argmax(1)
    assert 0 < agree.sum() < 20
    fit = 0.5 * cross_entropy_among(OLD, tensors(teacher), labels)
    apart = (F.kl_div(log_s, log_t, reduction="none", log_target=True).sum(1) * agree).mean()
    assert_agree(generator_loss(teacher, None, labels, marks(OLD)), fit.item())
    assert_agree(generator_loss(teacher, student, labels, marks(OLD)), (fit - apart).item())


@pytest.mark.parametrize("side", [8, 10])
def test_targets_generator_is_a_convolutional_network(random, side):
    generator = initial_generator(jax.random.key(side), side)
    latents, direction = normal(random, 3, LATENT_WIDTH), normal(random, 3, side, side, 3)
    theirs = jax.tree.map(lambda leaf: torch.tensor(np.array(leaf, float), requires_grad=True), generator)

    def normed(maps, norm):
        return F.batch_norm(maps, None, None, norm["scale"], norm["bias"], training=True)

    def convolved(maps, kernel):
        return F.conv2d(maps, kernel.permute(3, 2, 0, 1), padding=1)

    quarter = -(-side // 4)
    maps = (tensors(latents) @ theirs["dense"]).reshape(3, quarter, quarter, -1).permute(0, 3, 1, 2)
    maps = normed(maps, theirs["norms"][0])
    for kernel, norm in zip(theirs["kernels"][:2], theirs["norms"][1:], strict=True):
        maps = F.leaky_relu(normed(convolved(F.interpolate(maps, scale_factor=2), kernel), norm), 0.2)
    pixels = (convolved(maps, theirs["kernels"][2]).permute(0, 2, 3, 1) + theirs["bias"]).sigmoid()[:, :side, :side]
    pixels.backward(tensors(direction))

    @jax.jit
    def pixels_and_gradient(generator):
        found, backward = jax.vjp(lambda generator: generate(generator, latents, side), generator)
        return found, *backward(direction)

    expected = pixels.detach().numpy(), jax.tree.map(lambda leaf: leaf.grad.numpy(), theirs)
    assert_agree(pixels_and_gradient(generator), expected)
    # In the loop of the synthesis, a CPU would take tens of times as long over XLA's own convolution.
    assert "convolution" not in pixels_and_gradient.lower(generator).as_text()


@pytest.mark.parametrize("compensates", [False, True])
def test_glfc(random, compensates):
    model, teacher, batch, exemplars = (draw(random) for draw in (draw_model, draw_model, draw_batch, draw_exemplars))

    def of_kind(model, images):
        logits, targets = logits_of(model, images.query), F.one_hot(indices(images.real_labels), CLASSES).double()
        gaps = (logits.sigmoid().detach() - 1).abs()[targets > 0]
        weights = (gaps / gaps.mean())[:, None] if compensates else None
        soft = targets.clone()
        soft[:, OLD] = logits_of(tensors(teacher), images.query).sigmoid()[:, OLD]
        classification = F.binary_cross_entropy_with_logits(logits[:, KNOWN], targets[:, KNOWN], weights)
        distillation = F.binary_cross_entropy_with_logits(logits[:, KNOWN], soft[:, KNOWN])
        return (classification + 0.7 * distillation) * len(KNOWN) / CLASSES

    assert_same_loss(
        glfc.CompensatedLoss(ENCODER, teacher, 0.4, 0.7, compensates),
        model,
        Past(marks(OLD), marks(CURRENT), exemplars),
        batch,
        lambda model: of_kind(model, batch) + 0.4 * of_kind(model, exemplars.draw(batch)),
    )


@pytest.mark.parametrize("reviews", [False, True])
def test_cfed(random, reviews):
    model, teacher, batch, exemplars = (draw(random) for draw in (draw_model, draw_model, draw_batch, draw_exemplars))

    def definition(model):
        query = exemplars.draw(batch).query
        review = 0.1 * softened(logits_of(model, query), logits_of(tensors(teacher), query))
        return review if reviews else plain_loss(model, batch, KNOWN)

    own = Past(marks(OLD), marks(CURRENT), exemplars, reviews)
    assert_same_loss(cfed.DividedLoss(ENCODER, teacher, 0.1, 2.0), model, own, batch, definition)


def test_fedspace(random):
    """Of the client's classes only 5 has a prototype, and 7 is not one of them."""
    model, prototypes, batch = draw_model(random), normal(random, CLASSES, WIDTH), draw_batch(random)
    noise = np.stack([jax.random.normal(jax.random.split(key)[1], (WIDTH,)) for key in batch.keys])

    def definition(model):
        logits = F.linear(tensors(prototypes[5] + 0.3 * noise), model["head"]["weight"], model["head"]["bias"])
        return plain_loss(model, batch, KNOWN) + 0.2 * cross_entropy_among(KNOWN, logits, np.full(IMAGES, 5))

    objective = fedspace.PrototypeReplayLoss(ENCODER, prototypes, marks([5, 7]), 0.3, 0.2)
    assert_same_loss(objective, model, Past(marks(OLD), marks(CURRENT), None), batch, definition)


def test_fedweit(random):
    """The client's ended task is 0, whose A is found by descent, and its own task draws on tasks 0 and 2."""
    shape, batch, exemplars = (2, 6, WIDTH), draw_batch(random), draw_exemplars(random)
    task = {"mask": normal(random, 2, WIDTH), "adaptive": normal(random, *shape) / 5, "attention": normal(random, 3, 2)}
    params = draw_model(random) | {"encoder": normal(random, *shape) / 3, "task": task}
    knowledge, masks, last = normal(random, 3, *shape) / 9, normal(random, 3, 2, WIDTH), normal(random, 3, *shape) / 5

    def definition(params):
        task, base = params["task"], params["encoder"]
        prefix = base * task["mask"].sigmoid()[:, None] + task["adaptive"]
        prefix = prefix + sum(task["attention"][other, :, None, None] * tensors(knowledge[other]) for other in (0, 2))
        model, replayed = params | {"encoder": prefix}, exemplars.draw(batch)
        shortfall, adaptive = tensors(last[0]) - base * tensors(masks[0]).sigmoid()[:, None], torch.zeros(shape)
        for _ in range(200):
            adaptive = F.softshrink(adaptive - 0.5 * 0.3 * (adaptive - shortfall.detach()), 0.5 * 0.02)
        sparsity = 0.02 * (task["adaptive"].abs().sum() + adaptive.abs().sum())
        drift = 0.3 / 2 * (adaptive - shortfall).square().sum()
        return plain_loss(model, batch, KNOWN) + 0.6 * plain_loss(model, replayed, KNOWN) + sparsity + drift

    settings = fedweit.Settings(replay_weight=0.6, sparsity_weight=0.02, drift_weight=0.3)
    objective = fedweit.DecomposedLoss(ENCODER, knowledge, {"mask": masks, "last": last}, settings)
    tasks = {"sources": np.array([True, False, True]), "ended": np.array([True, False, False])}
    assert_same_loss(objective, params, Past(marks(OLD), marks(CURRENT), exemplars, tasks), batch, definition)


def test_fed_mos(random):
    """Class 1 is old, but is also the task's own."""
    model, means, batch = draw_model(random), normal(random, CLASSES, WIDTH), draw_batch(random)
    params = {"prompts": model["encoder"], "head": jax.tree.map(lambda leaf: leaf[:4], model["head"])}

    def definition(params):
        features = features_of(params["prompts"], batch.query)
        logits = F.linear(features, params["head"]["weight"], params["head"]["bias"])[:, :3]
        likeness = torch.cat([features.square().sum(1, keepdim=True), features @ tensors(means[OLD]).T], 1) / 0.8
        separation = F.cross_entropy(likeness, torch.zeros(IMAGES, dtype=torch.long))
        return F.cross_entropy(logits, indices(batch.labels)) + 0.1 * separation

    assert_same_loss(fed_mos.MergingLoss(ENCODER, means, marks([1, *OLD]), 0.1), params, None, batch, definition)


@pytree
class OneLowRankLayer(OneLayer):
    def features(self, backbone, params, inputs, query):
        return jnp.tanh(einsum("bi,ir,ro->bo", query, params["query"]["down"][0], params["query"]["up"][0]))


def test_pilora(random):
    """In the second phase of three."""
    downs, ups = normal(random, 3, 1, WIDTH, 2) / 2, normal(random, 3, 1, 2, WIDTH) / 2
    ups[2], prototypes, batch = 0, normal(random, CLASSES, WIDTH), draw_batch(random)
    own = {"down": normal(random, 1, WIDTH, 2) / 2, "up": normal(random, 1, 2, WIDTH) / 2}
    params = {"prompts": {"query": own}, "head": {"prototypes": normal(random, 4, WIDTH)}}

    def definition(params):
        down, up, labels = *(params["prompts"]["query"][name][0] for name in ("down", "up")), indices(batch.labels)
        features = features_of(tensors(downs[0, 0] @ ups[0, 0]) + down @ up, batch.query)
        distances = torch.cdist(features, torch.cat([params["head"]["prototypes"][:3], tensors(prototypes[OLD])]))
        distances = distances / WIDTH**0.5
        penalties = 0.5 * (down.T @ tensors(downs[0, 0])).abs().sum() + 0.01 * down.abs().sum()
        return F.cross_entropy(-distances, labels) + 0.2 * distances[range(IMAGES), labels].mean() + penalties

    weights = {"prototype": 0.2, "orthogonality": 0.5, "sparsity": 0.01}
    objective = pilora.PrototypeLoss(OneLowRankLayer(()), {"query": {"down": downs, "up": ups}}, 1, prototypes, weights)
    assert_same_loss(objective, params, marks(OLD), batch, definition)
