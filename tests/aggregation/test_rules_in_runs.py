"""Rules with memory, requests and penalties inside a run, and rules and methods named in a config file."""

import json
import runpy
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import softmax

import c2prompt_jax as c2
from c2prompt_jax import aggregation as rules
from c2prompt_jax import cli
from c2prompt_jax.backends.vmap.batches import draw_schedule
from c2prompt_jax.config.fingerprints import describe_rule
from tests.colours import colour_config, colours, scores
from tests.toys import ROOT, assert_agree, assert_identical, play, simulate

LINEAR = ["--config=quickstart:linear", "--config.backbone.name=random:tiny", "--config.backbone.image_size=12"]


def features_of(simulation, client):
    held, (store, _, form, shape) = simulation.device_cache.held[client], simulation.experiment.data.training_images
    backbone = simulation.frozen.backbone
    return np.asarray(backbone.finish(backbone.embed(store.load(held.rows, form, shape) / 255), 0), float), held


def test_memory_and_keys_survive_a_resume_and_diagnostics_reach_the_results(tmp_path):
    rule = rules.chain(rules.add_noise(0.01), rules.schedule({0: rules.keep_own(), 1: rules.fedadam()}))
    unbroken = c2.run(colour_config("linear"), tmp_path, rule, data=colours())
    lengths = [entry["diagnostics"]["step_length"] for entry in unbroken.report["rounds"]]
    assert lengths[0] is None
    assert len(set(lengths)) == 4
    (tmp_path / "results.json").unlink()
    shutil.rmtree(tmp_path / "checkpoints/round-0004")
    assert scores(c2.run(colour_config("linear"), tmp_path, rule, data=colours())) == scores(unbroken)
    assert c2.load(tmp_path).logits(colours().images[:2]).shape == (2, 6)


def test_the_public_loop_is_the_run():
    simulation = c2.Simulation(colour_config("linear"), rules.fedavgm(), data=colours())
    result, states = c2.run(colour_config("linear"), aggregator=rules.fedavgm(), data=colours()), [simulation.init()]
    for number in range(simulation.rounds):
        state, log = simulation.round(states[-1])
        states.append(state)
        assert log.summary["loss"] == result.report["rounds"][number]["loss"]
    assert simulation.evaluate(state)["test"]["accuracy"] == result.report["accuracy"][-1]
    assert_identical(simulation.round(states[1])[0], states[2])
    with pytest.raises(c2.C2PromptError, match="All 4 rounds"):
        simulation.round(state)
    with pytest.raises(c2.C2PromptError, match="before the first round"):
        simulation.evaluate(states[0])


def test_rules_under_one_seed_are_paired():
    """Under a negligible learning rate a step's loss depends only on its batch."""
    config = colour_config("linear", train__learning_rate=1e-30, train__augment="flip", federation__sample_share=0.7)
    logs = []
    for rule in (rules.keep_own(), rules.chain(rules.add_noise(0), rules.median())):
        simulation = simulate(config, rule, colours())
        logs.append(simulation.round(play(simulation, 2))[1].losses)
    assert logs[0] == logs[1]


def test_requests_arrive_as_sums_and_are_counted():
    asking = simulate(colour_config("linear"), rules.ask(rules.fisher(), classes=rules.class_sums), colours())
    plain = simulate(colour_config("linear"), data=colours())
    log, plain_log = (simulation.round(simulation.init())[1] for simulation in (asking, plain))
    for client in range(3):
        features, held = features_of(asking, client)
        head = jax.tree.map(lambda leaf, row=client: np.asarray(leaf[row], float), log.uploads.prompts)
        errors = np.eye(3)[held.labels] - softmax(features @ head["weight"].T + head["bias"], axis=1)
        found = jax.tree.map(lambda leaf, row=client: leaf[row], log.uploads.statistics)
        assert_agree(found["fisher"], {"weight": errors.T**2 @ features**2, "bias": (errors**2).sum(0)}, 1e-3)
        assert_agree(found["classes"]["sums"], np.eye(6)[held.labels].T @ features)
    assert log.summary["bytes_up"] - plain_log.summary["bytes_up"] == 3 * 4 * (3 * 33 + 2 * 6 * 32)


def test_fedprox_against_a_plain_loop():
    simulation = simulate(
        colour_config("linear", train__optimizer="sgd", runtime__micro_batch=3), rules.fedprox(5), colours()
    )
    log = simulation.round(simulation.init())[1]
    features, held = features_of(simulation, 0)
    inputs = np.hstack([features, np.ones((len(features), 1))])
    head = start = np.column_stack([log.uploads.previous["weight"][0], log.uploads.previous["bias"][0]]).astype(float)
    for positions in draw_schedule((0, "training", 0, 0), held.shapes, simulation.federation.train, 7, 6).positions:
        x, y = inputs[positions[positions >= 0]], np.eye(3)[held.labels[positions[positions >= 0]]]
        head = head - 0.02 * ((softmax(x @ head.T, axis=1) - y).T @ x / len(x) + 5 * (head - start))
    assert_agree(log.uploads.prompts["weight"][0], head[:, :-1])
    assert log.losses[0]["proximal_penalty"][-1] > 0


def test_traffic_follows_the_rule():
    """Under c2prompt, with a penalty and a request that go through its prompts."""
    reads = {}

    def reading(uploads):
        reads.update(uploads._asdict())
        return uploads.prompts

    def bytes_up(rule):
        simulation = simulate(colour_config("c2prompt", "overlapping"), rule, colours())
        return simulation.round(play(simulation, 1))[1].summary["bytes_up"] / 3

    slot, head, histograms = 4 * 5 * (2 + 2) * 32, 4 * 3 * 33, 4 * 3 * 5
    assert bytes_up(None) == bytes_up(reading) == slot + head + histograms
    assert [name for name, value in reads.items() if value is None] == ["statistics"]
    assert bytes_up(rules.chain(rules.quantise(4), rules.fedavg())) == slot / 8 + 3 * 8 + head
    assert bytes_up(rules.chain(rules.proximal(), rules.fisher())) == 2 * slot + head


def test_a_reused_rule_sees_a_changed_global():
    notebook = {"jax": jax, "SCALE": 1.0}
    exec("def update(u, state, key):\n    return jax.tree.map(lambda x: SCALE * x, u.prompts), state", notebook)
    rule = rules.Rule(lambda uploads: None, notebook["update"])
    first = play(simulate(colour_config("linear"), rule, colours()), 1).method
    notebook["SCALE"] = 2.0
    assert_agree(play(simulate(colour_config("linear"), rule, colours()), 1).method["bias"][0], 2 * first["bias"][0])


def test_composed_rules_have_fingerprints_of_their_own():
    def made():
        return [
            *(rules.chain(rules.clip(norm), rules.fedadam(rate)) for norm in (1, 2) for rate in (0.1, 0.2)),
            *(rules.blend(lambda uploads, n=n: n) for n in (1, 2)),
            *(rules.penalise(a=lambda model, batch, n=n: n) for n in (1, 2)),
            *(rules.server_optimizer(optax.sgd(rate)) for rate in (1.0, 2.0)),
            *(rules.schedule({0: rules.fedavg(), first: rules.median()}) for first in (1, 2)),
        ]

    fingerprints = [describe_rule(rule)["fingerprint"] for rule in made()]
    assert len(set(fingerprints)) == len(fingerprints)
    assert fingerprints == [describe_rule(rule)["fingerprint"] for rule in made()]


def test_a_built_in_rule_by_flags(tmp_path):
    flags = "--config.aggregator.faulty=0", "--config.aggregator.rule=Krum", f"--workdir={tmp_path}"
    assert cli.main([*LINEAR, *flags]) == 0
    report = json.loads((tmp_path / "results.json").read_text())
    assert report["config"]["aggregator"] == {"rule": "krum", "with_heads": False, "faulty": 0, "keep": 1}
    assert c2.run(report["config"], tmp_path).report == report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.aggregator.rule=fedavgg", "Did you mean fedavg?"),
        ("--config.aggregator.rule=krum --config.aggregator.tau=1", "aggregator.faulty, aggregator.keep"),
        ("--config.aggregator.rule=fedadam --config.aggregator.b1=2", "aggregator.b1 must be a fraction"),
        ("--config.aggregator.rule=class_aware", "needs histograms"),
        ("--config.aggregator.rule=fedavg --config=quickstart:ridge", "ridge trains nothing"),
        ("--config.federation.dropout=0.5 --config=quickstart:ncm", "ncm trains nothing"),
    ],
)
def test_a_bad_choice_of_rule_gets_one_message(flags, message, tmp_path, capsys):
    assert cli.main([*LINEAR, *flags.split(), f"--workdir={tmp_path / 'run'}"]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


RULE_FILE = """
import jax
import c2prompt_jax as c2

def momentum(decay=0.5):
    def update(uploads, velocity, key):
        velocity = jax.tree.map(lambda v, u: decay * v + u, velocity, uploads.updates)
        return jax.tree.map(lambda p, v: p + v, uploads.previous, velocity), velocity
    return c2.aggregation.Rule(lambda uploads: jax.tree.map(jax.numpy.zeros_like, uploads.prompts), update)

def get_config(method):
    config = c2.get_config("quickstart", method)
    config.aggregator.rule = momentum
    return config
"""


def test_a_users_rule_from_the_command_line(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(RULE_FILE)
    run = tmp_path / "run"
    flags = [*LINEAR, f"--config={tmp_path / 'mine.py'}:linear", f"--workdir={run}", "--config.aggregator.decay=0.9"]
    assert cli.main(flags) == 0
    unbroken = json.loads((run / "results.json").read_text())
    assert unbroken["config"]["aggregator"] == {"rule": "momentum", "with_heads": False, "decay": 0.9}
    (run / "results.json").unlink()
    shutil.rmtree(run / "checkpoints/round-0006")
    assert cli.main(flags) == 0
    assert json.loads((run / "results.json").read_text())["accuracy"] == unbroken["accuracy"]

    assert cli.main(flags[:-1]) == 1
    assert "aggregator.decay is 0.5, but was 0.9" in capsys.readouterr().err
    (tmp_path / "mine.py").write_text(RULE_FILE.replace("decay * v + u", "decay * v + 2 * u"))
    assert cli.main(flags) == 1
    assert "aggregator 'momentum' have changed" in capsys.readouterr().err
    assert c2.load(run).task_classes


def test_a_users_method_resumes_and_an_edited_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("c2prompt_jax.methods.registry._USERS", {})
    source = (ROOT / "examples/adapter_method.py").read_text()
    (tmp_path / "mine.py").write_text(source)
    config = colour_config(runpy.run_path(str(tmp_path / "mine.py"))["Adapter"], method__rank="3")
    result = c2.run(config, tmp_path / "run", rules.fedyogi(0.02), data=colours())
    assert result.metrics["defined"]["avg"] >= 80
    assert result.report["parameters"]["prompts"] == 2 * 3 * 32

    runpy.run_path(str(tmp_path / "mine.py"))
    assert c2.run(config, tmp_path / "run", rules.fedyogi(0.02), data=colours()).report == result.report
    (tmp_path / "mine.py").write_text(source.replace("jax.nn.gelu", "jax.nn.softplus"))
    runpy.run_path(str(tmp_path / "mine.py"))
    with pytest.raises(c2.C2PromptError, match="the source of the method adapter has changed"):
        c2.run(config, tmp_path / "run", rules.fedyogi(0.02), data=colours())
    monkeypatch.setattr("c2prompt_jax.methods.registry._USERS", {})
    with pytest.raises(c2.C2PromptError, match="must be imported first"):
        c2.load(tmp_path / "run")


def test_a_rule_that_goes_non_finite_stops_the_run():
    with pytest.raises(c2.C2PromptError, match="The result of the aggregator is not finite"):
        c2.run(
            colour_config("linear"), aggregator=lambda uploads: jax.tree.map(jnp.log, uploads.prompts), data=colours()
        )
