"""Flower's SecAgg+ gives the plain run's sums, also when sites drop out, and no message holds a site's own values."""

import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax.backends.flower import fixed_point
from tests.sites.federation import ALIKE, Sites, assert_same_training, figures, simulate, write_sites

SHARED = {"scenario.name": "class_incremental"}
SECURE = {"secure-aggregation": True}


def stage_of(message):
    return message.content.config_records.get("secaggplus_configs", {}).get("stage")


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("ridge", {}),
        ("linear", SHARED),
        pytest.param("fed_lora", {}, marks=pytest.mark.slow),  # The sites' heads have different classes.
        pytest.param("fisher_avg", SHARED, marks=pytest.mark.slow),
        pytest.param("lora_lda", SHARED, marks=pytest.mark.slow),
    ],
)
def test_the_result_is_the_plain_one(method, fields, sites, images, tmp_path):
    secure = sites.run(tmp_path / "run", f"config.py:{method}", fields, **SECURE)
    plain = simulate(images, tmp_path / "one", f"config.py:{method}", fields)
    assert figures(secure) == figures(plain)
    assert_same_training(secure.workdir, plain.workdir)
    assert [entry["loss"] for entry in secure.report["rounds"]] == [None] * 4

    from flwr.common import bytes_to_ndarray

    for _, message, reply in sites.messages:
        if message.metadata.message_type.startswith("train"):
            assert not any(reply.content.array_records.values())
        if stage_of(message) == "collect_masked_vectors":
            masked = bytes_to_ndarray(reply.content["secaggplus_configs"]["masked_params"][1]) / 2**48
            assert abs(masked.mean() - 0.5) < 5 / np.sqrt(12 * masked.size)  # Unmasked, it would be below 1e-5.


@pytest.mark.parametrize("stage", ["setup", "share_keys", "collect_masked_vectors", "unmask"])
def test_a_dropout_at_any_stage_costs_at_most_its_own_part(stage, tmp_path):
    images = write_sites(tmp_path / "images", ALIKE)
    sites = Sites(images, tmp_path / "memory")
    sites.meddle = lambda site, message, answer: None if (site, stage_of(message)) == ("c", stage) else answer()
    secure = sites.run(tmp_path / "run", "config.py:ridge", SHARED, **SECURE)
    assert bool(secure.report["rounds"][0]["sites"]["absent"]) == (stage != "unmask")
    if stage != "unmask":  # By then its vector is in the sum.
        lines = (images / "table.csv").read_text().splitlines()
        (images / "table.csv").write_text("\n".join(line for line in lines if not line.startswith("c/")))
    assert_same_training(secure.workdir, simulate(images, tmp_path / "one", "config.py:ridge", SHARED).workdir)


def test_too_few_sites_reveal_nothing_and_the_run_stops(sites, tmp_path):
    sites.meddle = lambda site, message, answer: (
        None if site != "a" and stage_of(message) == "collect_masked_vectors" else answer()
    )
    with pytest.raises(c2.C2PromptError, match="needs 2 sites to finish"):
        sites.run(tmp_path / "run", "config.py:ridge", **SECURE)
    assert "unmask" not in [stage_of(message) for _, message, _ in sites.messages]


@pytest.mark.parametrize("unit", ["image", "client"])
def test_private_statistics_are_summed_securely(unit, tmp_path, monkeypatch):
    pytest.importorskip("dp_accounting")
    monkeypatch.setattr("c2prompt_jax.federation.privacy.mechanisms.WithPrivacy._noise", lambda _, like: 0 * like)
    images, fields = write_sites(tmp_path / "images", ALIKE), SHARED | {"privacy.epsilon": 500, "privacy.unit": unit}
    secure = Sites(images, tmp_path / "memory").run(tmp_path / "run", "config.py:c2prompt_plus", fields, **SECURE)
    assert_same_training(secure.workdir, simulate(images, tmp_path / "one", "config.py:c2prompt_plus", fields).workdir)


@pytest.mark.parametrize("seed", range(3))
def test_digits_add_up_exactly_over_the_whole_range(seed):
    random = np.random.default_rng(seed)
    vectors = (random.normal(size=(7, 501)) * 10.0 ** random.integers(-12, 11, 501)).astype(np.float32)
    digits = np.array(list(map(fixed_point.to_digits, vectors)))
    assert (digits == digits.round()).all() and np.abs(digits).max() <= fixed_point.LARGEST_DIGIT
    np.testing.assert_allclose(fixed_point.from_digits(digits.sum(0)), vectors.sum(0, float), rtol=1e-12, atol=1e-15)
    for value in (np.nan, 2e11):
        with pytest.raises(c2.C2PromptError, match="not finite, or too large"):
            fixed_point.to_digits(np.array([value]))
