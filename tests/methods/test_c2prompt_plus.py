import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from c2prompt_jax.equations import discriminant, distributions
from tests.toys import assert_agree, assert_identical, play, simulate, toy_config


def moments_of(features, labels, classes):
    return distributions.moments_of(features, np.eye(classes)[labels])


def scatter_of(features, labels):
    deviations = features - np.array([features[labels == label].mean(0) for label in labels])
    return deviations.T @ deviations


def logits_of(features, labels, classes, shrinkage):
    moments = moments_of(features, labels, classes)
    correlation = discriminant.shrunk_correlation(scatter_of(features, labels), shrinkage)
    head = discriminant.solve(moments, discriminant.pooled_variance(moments, 0.01, 1e-4), correlation)
    return features @ head["weight"].T + head["bias"]


def centred(logits):
    return logits - logits.mean(1, keepdims=True)


def log_likelihoods(tested, features, labels, shrinkage):
    classes = np.unique(labels)
    covariance = scatter_of(features, labels) / (len(labels) - len(classes))
    covariance = (1 - shrinkage) * covariance + shrinkage * np.diag(covariance.diagonal())
    means = [features[labels == label].mean(0) for label in classes]
    return np.stack([multivariate_normal(mean, covariance).logpdf(tested) for mean in means], 1)


def correlated(seed, images=40):
    random = np.random.default_rng(seed)
    labels = np.r_[0:3, random.integers(0, 3, images - 3)]
    return 30 + random.normal(size=(3, 5))[labels] + random.normal(size=(images, 5)) @ random.normal(
        size=(5, 5)
    ), labels


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shrinkage", [0.1, 0.7, 1])
def test_the_logits_are_the_gaussians_log_likelihoods(seed, shrinkage):
    features, labels = correlated(seed)
    expected = log_likelihoods(features, features, labels, shrinkage)
    assert_agree(centred(logits_of(features, labels, 3, shrinkage)), centred(expected))


def test_without_shrinkage_it_decides_as_scikit_learn_does():
    features, labels = correlated(0, 200)
    expected = LinearDiscriminantAnalysis(priors=np.ones(3) / 3).fit(features, labels).predict(features)
    assert (logits_of(features, labels, 3, 0).argmax(1) == expected).all()


def test_one_image_of_each_class_gives_the_nearest_mean():
    features, labels = correlated(0, 3)
    distances = np.square(features[:, None] - features).sum(-1)
    assert_agree(centred(logits_of(features, labels, 3, 0.7)), centred(-distances / 2))


def test_a_constant_feature_and_an_unseen_class_do_no_harm():
    features, labels = correlated(0)
    with_constant = logits_of(np.c_[features, np.full(40, 2.0)], labels, 4, 0.7)
    assert np.isfinite(with_constant).all()
    assert_agree(centred(with_constant[:, :3]), centred(logits_of(features, labels, 3, 0.7)), 1e-3)


def test_every_head_is_the_discriminant_of_all_images_so_far():
    simulation = simulate(toy_config("c2prompt_plus"))
    state, data, backbone = play(simulation, 3).method, simulation.experiment.data, simulation.frozen.backbone
    tasks = [task for task in data.plan.tasks if task.first_phase < 2]
    first, later = (
        {label for task in tasks if task.first_phase == phase for label in task.classes} for phase in (0, 1)
    )
    assert first & later, "A class's mean must move after its scatter was gathered."

    rows = np.concatenate([task.all_train for task in tasks])
    features = np.asarray(backbone.finish(backbone.embed(data.store.load(rows, data.centre, (12, 12)) / 255), 0), float)
    labels = data.catalogue.labels[rows]
    assert_agree(state.scatter, scatter_of(features, labels))
    expected = 20 / features.shape[1] * log_likelihoods(features, features, labels, 0.7)
    for index, task in enumerate(tasks):
        logits = features @ np.asarray(state.heads["weight"][index], float).T + state.heads["bias"][index]
        columns = np.searchsorted(np.unique(labels), task.classes)
        assert_agree(centred(np.asarray(logits)), centred(expected[:, columns]), 1e-3)


def test_clients_train_prompts_and_send_no_head():
    simulation = simulate(toy_config("c2prompt_plus"))
    before = play(simulation, 1)
    after, log = simulation.round(before)
    assert_identical(after.method.heads, before.method.heads)
    assert np.abs(after.method.pool["P"] - before.method.pool["P"]).max() > 1e-3
    assert log.summary["bytes_up"] == sum(leaf.nbytes for leaf in jax.tree.leaves(log.uploads.prompts))


def test_the_diagonal_head_needs_no_matrix_from_a_client():
    simulations = [simulate(toy_config("c2prompt_plus", method__shrinkage=share)) for share in (0.7, 1.0)]
    full, diagonal = (each.round(each.init())[1].summary["bytes_up"] for each in simulations)
    federation = simulations[0].federation
    assert full - diagonal == federation.clients * 4 * len(np.triu_indices(federation.width)[0])


def test_trained_heads_start_solved_and_are_then_their_clients_own():
    solved = play(simulate(toy_config("c2prompt_plus")), 1).method.heads
    simulation = simulate(toy_config("c2prompt_plus", method__train_heads=True))
    state, log = simulation.round(simulation.init())
    tasks, ended = np.asarray(log.uploads.task_ids), simulation.timeline.last_phases == 0
    assert_identical(log.uploads.previous_heads["weight"], solved["weight"][tasks])
    before, _ = simulation.round(state)
    after, _ = simulation.round(before)
    assert np.abs(before.method.heads["weight"][tasks] - solved["weight"][tasks]).max() > 1e-3
    assert_identical(after.method.heads["weight"][ended], before.method.heads["weight"][ended])
