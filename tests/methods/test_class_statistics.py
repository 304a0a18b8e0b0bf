"""The baselines' statistics of trained features, what is drawn from them, and how MOS finds an image's adapters."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from c2prompt_jax.equations.distributions import Moments
from c2prompt_jax.methods import pytree
from c2prompt_jax.methods.low_rank.fed_mos import RetrievingPredictor
from c2prompt_jax.methods.parts.gaussians import gaussians_of, sample_features
from c2prompt_jax.methods.replay.fedspace import pooled_radius
from tests.methods.one_layer import WIDTH, OneLayer, normal
from tests.toys import assert_agree


def test_variances_and_fedspaces_radius():
    random, counts = np.random.default_rng(0), np.array([[5, 1, 3], [0, 2, 9]])
    features = [[normal(random, count, 4) + 2 for count in of_client] for of_client in counts]
    sums = {
        name: np.array([[(rows**power).sum(0) for rows in of_client] for of_client in features])
        for name, power in (("sums", 1), ("squares", 2))
    } | {"images": counts * 1.0}
    variances = [[rows.var(0, ddof=1) for rows in of_client if len(rows) > 1] for of_client in features]
    found = gaussians_of(sums).variance
    assert_agree(found[counts > 1], np.concatenate(variances))
    assert not found[counts <= 1].any()
    assert_agree(pooled_radius(sums, 0), np.average(np.sqrt(np.mean(variances, (1, 2))), weights=[9, 11]))


def test_samples_are_even_over_classes_and_follow_the_images_within_one():
    means, variances = np.array([[-100.0], [0], [100], [500]]), np.array([[1.0], [4], [9], [1]])
    components, classes = Moments(means, variances, np.array([30.0, 10, 2, 0])), jnp.array([0, 0, 2, 1])
    features, labels = sample_features(jax.tree.map(jnp.asarray, components), classes, 3, jax.random.key(0), 20_000)
    sources = np.abs(features - means.T).argmin(1)
    assert (labels == classes[sources]).all()
    assert_agree(np.bincount(sources, minlength=4) / 20_000, np.array([0.375, 0.125, 0.5, 0]), 0.03)
    assert_agree([features[sources == source].var() for source in range(3)], [1, 4, 9], 0.1)


@pytree
class FromHidden(OneLayer):
    def features(self, backbone, params, inputs, query):
        return super().features(backbone, params, None, inputs)


def test_mos_moves_each_image_to_the_adapters_of_the_class_that_it_is_given():
    random = np.random.default_rng(0)
    adapters, prototypes, images = normal(random, 3, WIDTH, WIDTH), normal(random, 6, WIDTH), normal(random, 40, WIDTH)
    prototypes /= np.linalg.norm(prototypes, axis=1, keepdims=True)
    head = {"weight": normal(random, 6, WIDTH), "bias": normal(random, 6)}
    expected, passes = [], []
    for image in images:
        cosines = prototypes @ image / np.linalg.norm(image)
        tasks = [cosines.argmax() // 2]
        while len(tasks) <= 4 and (len(tasks) == 1 or tasks[-1] != tasks[-2]):
            logits = head["weight"] @ np.tanh(image @ adapters[tasks[-1]]) + head["bias"]
            tasks.append(logits.argmax() // 2)
        passes.append(len(tasks) - 1)
        expected.append(softmax(logits) + softmax(3 * cosines))
    assert {1, 2, 4} <= set(passes)
    tables = adapters, head, prototypes.reshape(3, 2, WIDTH), np.arange(6).reshape(3, 2), np.ones((3, 2), bool)
    found = jax.jit(RetrievingPredictor.predict)(
        RetrievingPredictor(FromHidden(()), *tables), None, images, images, None
    )
    assert_agree(np.exp(found), np.array(expected))
