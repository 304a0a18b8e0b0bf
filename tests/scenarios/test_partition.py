import re
import time

import numpy as np
import pytest

import c2prompt_jax as c2

LABELS = np.repeat(np.arange(100), 500)


def counts_of(labels, owners, clients):
    return np.bincount(labels * clients + owners, minlength=(labels.max() + 1) * clients).reshape(-1, clients)


@pytest.mark.parametrize("beta", [1e-6, 0.05, 0.5, 20])
def test_shares_have_the_variance_of_a_dirichlet(beta):
    labels = np.repeat(np.arange(2000), 200)
    shares = counts_of(labels, c2.partition.dirichlet(labels, 10, beta), 10) / 200
    dirichlet = 0.1 * 0.9 / (10 * beta + 1)
    assert shares.var() == pytest.approx(dirichlet + (0.09 - dirichlet) / 200, rel=0.05)
    assert shares.mean(0) == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("seed", range(5))
def test_every_image_has_one_client_and_every_client_its_minimum(seed):
    labels = np.random.default_rng(seed).permutation(LABELS)
    tasks = c2.partition.consecutive(labels, 10)
    owners = c2.partition.dirichlet(labels, 10, 0.05, seed=seed, min_images=6, tasks=tasks)
    assert (tasks == labels // 10).all()
    assert owners.shape == labels.shape
    assert counts_of(tasks, owners, 10).min() >= 6
    assert (owners == c2.partition.dirichlet(labels, 10, 0.05, seed=seed, min_images=6, tasks=tasks)).all()
    assert (owners != c2.partition.dirichlet(labels, 10, 0.05, seed=seed + 1)).any()


def test_labels_may_be_names_and_an_even_split_is_even():
    names = ["cat"] * 7 + ["ant"] * 5 + ["bee"] * 9
    assert c2.partition.consecutive(names, 3).tolist() == [2] * 7 + [0] * 5 + [1] * 9
    counts = counts_of(np.unique(names, return_inverse=True)[1], c2.partition.even(names, 4), 4)
    assert np.ptp(counts, axis=1).max() == np.ptp(counts.sum(0)) == 1


@pytest.mark.parametrize(("clients", "beta", "least"), [(50, 0.01, 6), (10, 0.5, 600), (5000, 0.05, 1)])
def test_an_impossible_draw_ends_quickly_with_settings_that_work(clients, beta, least):
    settings = {"clients": clients, "beta": beta, "min_images": least}
    started = time.process_time()
    with pytest.raises(c2.C2PromptError, match="It works with") as refusal:
        c2.partition.dirichlet(LABELS, **settings, tasks=LABELS // 10)
    assert time.process_time() - started < 10
    remedies = re.findall(r"(\w+)=([\d.]*\d)", str(refusal.value).partition("It works with")[2])
    assert len(remedies) >= 2
    for name, value in remedies:
        c2.partition.dirichlet(LABELS, **settings | {name: value}, tasks=LABELS // 10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: c2.partition.dirichlet([], 2, 0.5), "one entry for each image"),
        (lambda: c2.partition.dirichlet([0, 1], 0, 0.5), "clients must be at least 1"),
        (lambda: c2.partition.dirichlet([0, 1], 2, 0), "beta must be above 0"),
        (lambda: c2.partition.dirichlet([0, 1], 2, 1, tasks=[0]), "each of the 2 labels"),
        (lambda: c2.partition.consecutive([0, 1], 3), "at most 2"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(c2.C2PromptError, match=message):
        call()
