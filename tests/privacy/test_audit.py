"""The membership attacks, and `c2prompt audit`."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.stats import norm

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.equations.detection import auroc, tpr_at_one_percent
from c2prompt_jax.equations.membership import gram_scores, mean_scores
from tests.colours import colour_config

STATISTICS = "class means", "Gram matrix"
MEMORISING = {"runtime__record_uploads": True, "train__epochs": 200, "train__learning_rate": 0.1}


def noise_images():
    """Their labels mean nothing, so a model can only memorise them."""
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 256, (520, 8, 8, 3), np.uint8), np.arange(520) % 4
    return c2.Arrays(images[:40], labels[:40], images[40:], labels[40:])


def audited(method, folder, **fields):
    c2.run(colour_config(method, scenario__phases=1, **fields), folder, data=noise_images())
    return {attack.target: attack for attack in c2.audit(folder, data=noise_images())}


@pytest.mark.parametrize("seed", range(5))
def test_the_true_positive_rate_is_scikit_learns_with_ties_too(seed):
    metrics, random = pytest.importorskip("sklearn.metrics"), np.random.default_rng(seed)
    negatives, positives = (random.normal(mean, 1, random.integers(50, 900)).round(1) for mean in (0, 2))
    truth = np.repeat([0, 1], [len(negatives), len(positives)])
    false, true, _ = metrics.roc_curve(truth, np.append(negatives, positives), drop_intermediate=False)
    assert tpr_at_one_percent(negatives, positives) == pytest.approx(100 * true[false <= 0.01].max())


@pytest.mark.parametrize(("images", "width"), [(60, 60), (200, 30)])
def test_the_attack_on_a_mean_has_the_auroc_of_its_theory(images, width):
    random, scores = np.random.default_rng(0), []
    for members, unused in random.normal(size=(100, 2, images, width)):
        scores.append([mean_scores(each, members.mean(0), np.zeros(width)) for each in (unused, members)])
    expected = 100 * norm.cdf(np.sqrt(width / (2 * images)))
    assert auroc(*np.swapaxes(scores, 0, 1).reshape(2, -1)) == pytest.approx(expected, abs=1)


def test_a_gram_matrix_of_few_images_gives_every_one_away():
    members, unused, reference = np.random.default_rng(0).normal(size=(3, 20, 23))
    of_members, of_unused = gram_scores(np.array([members, unused]), members.T @ members, reference)
    assert of_members.min() > max(-1, of_unused.max())


def test_class_statistics_give_images_away_unless_they_are_private(tmp_path, seeded_noise):
    plain = audited("ridge", tmp_path / "plain")
    assert list(plain) == [f"{whose} {what}" for whose in ("the server's", "a client's") for what in STATISTICS]
    assert {attack.images for attack in plain.values()} == {40}
    assert plain["a client's Gram matrix"].tpr_at_1 == 100
    assert plain["a client's class means"].auroc > plain["the server's class means"].auroc > 70

    private = audited("ridge", tmp_path / "private", privacy__epsilon=0.5, privacy__unit="image")
    assert list(private) == list(plain)[:2]
    assert all(attack.auroc < 80 for attack in private.values())  # Chance has a deviation of 6.5 here.


def test_a_recorded_model_gives_its_images_away_and_a_private_run_records_only_the_noisy_mean(tmp_path, seeded_noise):
    assert audited("linear", tmp_path / "plain", **MEMORISING)["a client's model of round 1"].auroc > 85
    private = audited("linear", tmp_path / "private", **MEMORISING, privacy__epsilon=0.5)
    assert private["the noisy mean model of round 1"].auroc < 80
    uploads = c2.Recording(tmp_path / "private", data=noise_images()).uploads(1)
    assert (uploads.prompts["weight"] == uploads.prompts["weight"][0]).all() and uploads.losses is None
    with pytest.raises(c2.C2PromptError, match="reads single uploads"):
        c2.Recording(tmp_path / "private", data=noise_images()).replay(c2.aggregation.median(), 1)


def test_a_domain_that_is_mostly_trained_on_is_not_taken_for_membership(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(1600) % 2
    is_bright = np.append(np.arange(1000) < 950, np.arange(600) < 300)
    images = (random.integers(0, 100, (1600, 8, 8, 3)) + [150, 0, 0] * is_bright[:, None, None, None]).astype(np.uint8)
    domains = np.where(is_bright, "red", "grey")
    data = c2.Arrays(
        images[:1000], labels[:1000], images[1000:], labels[1000:], domains=domains[:1000], test_domains=domains[1000:]
    )
    fields = {"scenario__held_out": None, "scenario__groups": 1, "scenario__max_train_per_class": None}
    c2.run(colour_config("ncm", "domains", **fields), tmp_path, data=data)
    attack = c2.audit(tmp_path, data=data)[0]
    assert attack.images > 150 and attack.auroc < 62


@pytest.mark.slow
def test_c2prompt_is_attacked_by_its_means_and_its_prompts(tmp_path):
    attacks = audited("c2prompt", tmp_path, runtime__record_uploads=True)
    assert list(attacks) == ["the server's class means", "a client's class means", "a client's model of round 1"]
    assert attacks["a client's class means"].auroc > 80


def test_the_command_prints_a_table_or_says_what_the_run_lacks(tmp_path, capsys):
    for index, image in enumerate(noise_images().test_images[:80]):
        (folder := tmp_path / "images" / f"class {index % 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    for method in ("ncm", "linear"):
        c2.run(colour_config(method, data__path=str(tmp_path / "images"), scenario__phases=1), tmp_path / method)

    def audit(method, *flags):
        return cli.main(["audit", str(tmp_path / method), *flags]), capsys.readouterr()

    assert "a client's class means" in audit("ncm")[1].out
    assert "runtime.record_uploads=true" in audit("linear")[1].err
    assert "from 0 to 1" in audit("ncm", "--round=7")[1].err
    moved = (tmp_path / "images").rename(tmp_path / "moved")
    assert audit("ncm")[0] == 1
    assert json.loads(audit("ncm", f"--data={moved}", "--format=JSON")[1].out)[0]["images"] == 8
