"""The ε that a run states, and its budget over resumed and continued runs."""

import shutil

import numpy as np
import pytest
from scipy.special import binom, logsumexp

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.runner.privacy_report import privacy_report
from c2prompt_jax.store.checkpoints import Checkpoints
from tests.colours import colour_config, colours
from tests.probes import engine_of
from tests.toys import ROOT, simulate

IMAGE = {"privacy__epsilon": 2.0, "privacy__unit": "image"}


def composed(library, releases, delta=1e-5):
    accountant = library.rdp.RdpAccountant()
    for release in releases:
        event = library.GaussianDpEvent(release["noise_std"] / release["bound"])
        accountant.compose(event if release["sample_rate"] == 1 else library.PoissonSampledDpEvent(0.3, event))
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize(
    ("method", "scenario", "fields", "releases", "entered", "bound"),
    [
        ("ncm", "class_incremental", IMAGE, 2, 1, 2**0.5),  # An image is in one task.
        ("ridge", "domains", IMAGE | {"scenario__groups": 1}, 3, 3, 3**0.5),  # Every task has its class.
        ("c2prompt_plus", "class_incremental", {"privacy__clip_norm": 9.0}, 2, 2, 9.0),
        ("linear", "class_incremental", {"federation__sample_share": 0.5}, 4, 4, 1.0),  # That is not Poisson.
        ("linear", "class_incremental", {"privacy__sample_rate": 0.3, "privacy__delta": 1e-7}, 4, 4, 1.0),
    ],
)
def test_epsilon_is_dp_accountings_for_the_releases_that_a_unit_enters(
    method, scenario, fields, releases, entered, bound, accountant
):
    stated = privacy_report(engine_of(method, scenario=scenario, **{"privacy__epsilon": 2.0} | fields).experiment)
    assert [release["bound"] for release in stated["releases"]] == [bound] * releases
    assert {release["sample_rate"] for release in stated["releases"]} == {fields.get("privacy__sample_rate", 1)}
    assert stated["epsilon"] == pytest.approx(composed(accountant, stated["releases"][:entered], stated["delta"]))
    assert 1.999 < stated["epsilon"] <= 2


def test_the_renyi_bound_of_whole_orders_is_a_little_looser():
    fields = {"privacy__epsilon": 3.0, "privacy__sample_rate": 0.1, "scenario__rounds_per_phase": 50}
    multiplier = engine_of(**fields).experiment.releases[0].noise_multiplier

    def epsilon(order):
        drawn = np.arange(order + 1)
        chances = binom(order, drawn) * 0.1**drawn * 0.9 ** (order - drawn)
        divergence = logsumexp((drawn**2 - drawn) / (2 * multiplier**2), b=chances) / (order - 1)
        return 100 * divergence + np.log(1 - 1 / order) - np.log(1e-5 * order) / (order - 1)

    assert 3 <= min(map(epsilon, range(2, 100))) < 3.03


@pytest.mark.parametrize("epsilon", [0.05, 1000])
@pytest.mark.parametrize("delta", [1e-12, 0.1])
def test_every_allowed_budget_can_be_calibrated(epsilon, delta):
    engine = engine_of("ncm", privacy__epsilon=epsilon, privacy__delta=delta)
    assert privacy_report(engine.experiment)["epsilon"] <= epsilon


def test_a_continuation_shares_the_budget_unless_its_classes_are_new(tmp_path, accountant):
    fields = IMAGE | {"scenario__phases": 1}
    first = c2.run(colour_config("ncm", **fields), tmp_path / "first", data=colours(range(3))).report["privacy"]
    config = colour_config("ncm", **fields, origin__workdir=str(tmp_path / "first"))

    further = c2.run(config, data=[colours(range(3)), colours(range(3, 6))]).report["privacy"]
    assert further["epsilon"] == pytest.approx(first["epsilon"])
    assert [release["noise_std"] for release in further["releases"]] == [first["releases"][0]["noise_std"]] * 2

    again = [colours(range(3)), colours(range(3), seed=1)]
    with pytest.raises(c2.C2PromptError, match="have spent ε = 2,"):
        c2.run(config, data=again)
    renamed = c2.Arrays(again[0].images, again[0].labels + 3)
    with pytest.raises(c2.C2PromptError, match="under other classes"):
        c2.run(config, data=[again[0], renamed])
    config.privacy.epsilon = 3.0
    both = c2.run(config, tmp_path / "second", data=again).report["privacy"]
    assert both["releases"][0] == first["releases"][0] and [each["round"] for each in both["releases"]] == [0, 2]
    assert both["epsilon"] == pytest.approx(composed(accountant, both["releases"])) == pytest.approx(3, abs=1e-3)

    config.privacy.epsilon = None
    with pytest.raises(c2.C2PromptError, match="in both or in neither"):
        c2.run(config, data=again)


def test_a_round_is_released_once(tmp_path):
    config = colour_config("ncm", **IMAGE, runtime__keep_rounds=(2,))

    def interrupt(number, figures):
        if number == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        c2.run(config, tmp_path, data=colours(), callback=interrupt)
    before = c2.load(tmp_path).logits(colours().images[:9])[:, :3]
    result = c2.run(config, tmp_path, data=colours())
    np.testing.assert_allclose(c2.load(tmp_path).logits(colours().images[:9])[:, :3], before, rtol=1e-5)
    assert c2.run(config, tmp_path, data=colours()).report == result.report

    with pytest.raises(c2.C2PromptError, match="cannot be forked"):
        c2.fork(tmp_path, 2, data=colours())
    shutil.rmtree(tmp_path / "checkpoints/round-0004/state")
    for _ in ("with its results", "without"):
        with pytest.raises(c2.C2PromptError, match="would spend more"):
            c2.run(config, tmp_path, data=colours())
        (tmp_path / "results.json").unlink(missing_ok=True)

    simulation = c2.Simulation(config, data=colours())
    simulation.round(start := simulation.init())
    with pytest.raises(c2.C2PromptError, match="cannot be played again"):
        simulation.round(start)


def test_a_round_whose_checkpoint_fails_leaves_nothing_behind(tmp_path, monkeypatch):
    def save(store, rounds_done, *parts, real=Checkpoints.save, **named):
        if (store._folder.name, rounds_done) == ("checkpoints", 2):
            raise KeyboardInterrupt
        real(store, rounds_done, *parts, **named)

    monkeypatch.setattr(Checkpoints, "save", save)
    fields = {"scenario__phases": 1, "runtime__record_uploads": True, "runtime__keep_rounds": (1, 2)}
    with pytest.raises(KeyboardInterrupt):
        c2.run(colour_config("linear", privacy__epsilon=2.0, **fields), tmp_path, data=colours())
    saved = {str(path.relative_to(tmp_path)) for pattern in ("*/round-*", "*.csv") for path in tmp_path.glob(pattern)}
    assert saved == {"checkpoints/round-0001", "kept/round-0001", "records/round-0000"}


@pytest.mark.parametrize(
    ("method", "fields", "message"),
    [
        ("linear", {"privacy__unit": "image"}, "privacy.unit=client"),
        ("ncm", {"privacy__sample_rate": 0.5}, "none does"),
        ("ncm", {"method__pseudo_labels": True}, "without labels"),
        ("ncm", {"evaluation__novelty": "mahalanobis"}, "cannot be combined"),
        ("linear", {"federation__dropout": 0.1}, "cannot be combined"),
        ("linear", {"federation__mode": "alone"}, "cannot be combined"),
        ("c2prompt_plus", {"method__lcdc": True}, "Unset method.lcdc"),
        ("linear", {"aggregator__rule": "krum"}, "reads single uploads"),
        ("linear", {"aggregator__rule": "fisher"}, "'requests'"),
        ("linear", {"aggregator__rule": "scaffold", "train__optimizer": "sgd"}, "remember something"),
        ("fed_lora", {"train__mixstyle": 0.5}, "'styles'"),
        ("powder", {}, "'signatures'"),
        ("fisher_avg", {}, "a summary"),
        ("ncm", {"privacy__unit": "image", "privacy__clip_norm": 2.0}, "privacy.clip_norm under"),
        ("ncm", {"privacy__unit": "image", "federation__backdoor_clients": (0,)}, "backdoor_clients under"),
        ("ncm", {"scenario": "domains", "scenario__unlabelled": "dots"}, "clients without labels"),
        ("ncm", {"privacy__epsilon": 0}, "from 0.05 to 1000"),
    ],
)
def test_what_is_not_accounted_for_is_refused_before_any_client_works(method, fields, message):
    with pytest.raises(c2.C2PromptError, match=message):
        engine_of(method, **{"privacy__epsilon": 2.0} | fields)


def test_a_rule_cannot_read_the_losses():
    with pytest.raises(c2.C2PromptError, match="These uploads have prompts, previous, class_counts"):
        engine_of(rule=lambda uploads: c2.aggregation.average(uploads, -uploads.losses), privacy__epsilon=2.0)


def test_an_image_at_two_clients_is_refused():
    config = colour_config("ncm", "overlapping", **IMAGE, scenario__slicing="by_phase")
    with pytest.raises(c2.C2PromptError, match=r"scenario\.slicing=disjoint"):
        simulate(config, data=colours())


@pytest.mark.slow
def test_the_docs_name_the_methods_that_a_private_run_accepts():
    accepted = set()
    for method in c2.methods.NAMES:
        try:
            engine_of(method, privacy__epsilon=2.0)
            accepted.add(method)
        except c2.C2PromptError:
            continue
    page = (ROOT / "docs/privacy.md").read_text("utf-8").partition("## What is released")[2].partition("\n## ")[0]
    table = "".join(line.split("|")[1] for line in page.splitlines() if line.startswith("|"))
    assert accepted == {method for method in c2.methods.NAMES if f"`{method}`" in table}


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setattr("c2prompt_jax.federation.privacy.accounting.find_spec", lambda name: None)
    assert cli.main(["--config=cifar100_private"]) == 1
    assert "pip install" in capsys.readouterr().err
