"""Methods of other kinds than ours, written with public names: replay, LoRA, a whole model, personal heads."""

import csv
import runpy
import shutil
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import c2prompt_jax as c2
from c2prompt_jax import methods
from c2prompt_jax.backends.vmap.planner import choose_execution
from c2prompt_jax.base.settings import RuntimeSettings
from tests.colours import colour_config, colours, scores
from tests.probes import HeadLoss, Probe, engine_of, images_of
from tests.toys import ROOT, assert_agree, assert_identical, play

pytestmark = pytest.mark.usefixtures("own_methods")


def example(name):
    file = ROOT / f"examples/{name}_method.py"
    assert len(file.read_text().splitlines()) <= 80
    return runpy.run_path(str(file))[name.title()]


def test_exemplars_are_the_clients_own_images_and_share_the_room():
    engine = engine_of(
        example("replay"), method__exemplars=6, scenario__phases=3, scenario__beta=100, runtime__micro_batch=3
    )
    kept = play(engine, 5).clients["exemplars"]
    for client in range(3):
        pixels, queries, labels = map(
            np.concatenate, zip(*(images_of(engine, client, phase) for phase in (0, 1)), strict=True)
        )
        found = [np.abs(pixels * 255 - image).max((1, 2, 3)).argmin() for image in kept.images[client]]
        assert_identical(kept.images[client], (255 * pixels[found]).round())
        assert_agree(kept.query[client], queries[found])
        assert kept.real_labels[client].tolist() == labels[found].tolist() and len(set(found)) == 6
        assert sorted(Counter(labels[found]).values()) == [1, 1, 2, 2]


def test_replay_forgets_less_resumes_and_sends_no_exemplar(tmp_path):
    config, data = colour_config(replay := example("replay"), scenario__beta=100), colours()
    result = c2.run(config, tmp_path, data=data)

    class Forgetting(replay):
        def end_phase(self, head, now, clients):
            return head

    (tmp_path / "results.json").unlink()
    shutil.rmtree(tmp_path / "checkpoints/round-0004")
    assert scores(c2.run(config, tmp_path, data=data)) == scores(result)
    assert result.report["bytes"] == {"up": 4 * 3 * 4 * 6 * 33, "down": 4 * 3 * (4 * 6 * 33 + 6)}
    assert (c2.export(tmp_path, tmp_path / "model") / "model.safetensors").stat().st_size < 4 * 6 * 33 + 200
    assert (
        result.accuracy[-1, 0]
        > 90
        > 60
        > c2.run(colour_config(Forgetting, scenario__beta=100), data=data).accuracy[-1, 0]
    )


def test_lora_learns_and_sends_only_its_factors():
    engine = engine_of(example("lora"), scenario="overlapping", method__rank=3, method__first_block=6)
    state, log = engine.round(engine.init())
    assert all(
        np.abs(factors["up"]).max() > 0.01 for block in state.method["lora"].values() for factors in block.values()
    )
    assert log.summary["bytes_up"] == 3 * 4 * (2 * 2 * 2 * 3 * 32 + 3 * 33)
    assert min(engine.evaluate(state)["test"]["accuracy"][:3]) > 80


def whole_logits(backbone, params, pixels):
    tuned = backbone.with_weights(params["weights"])
    return methods.apply_head(params["head"], tuned.finish(tuned.embed(pixels), 0))


@methods.pytree
class WholeLoss(methods.Objective):
    def terms(self, backbone, params, own, batch):
        logits = whole_logits(backbone, params, batch.pixels)
        return {"cross_entropy": c2.losses.cross_entropy(logits, batch.real_labels, jnp.ones(6, bool))}, None


@methods.pytree
class WholePredictor(methods.PixelPredictor):
    params: dict

    def predict(self, backbone, pixels, query, task):
        return whole_logits(backbone, self.params, pixels)


class Whole(Probe):
    def init(self):
        return {"weights": self.federation.backbone.weights(), "head": methods.initial_class_head(self.federation)}

    def train(self, state, now, clients):
        return clients.average("training", WholeLoss(), state, self.recipe).params, methods.no_uploads(
            self.federation, now
        )

    def commit(self, state, now, uploads):
        return state

    def predictor(self, state, now):
        return WholePredictor(state)


@pytest.mark.slow
def test_a_whole_model_is_tuned_tested_and_exported(tmp_path):
    config = colour_config(Whole, scenario__phases=1, train__learning_rate=0.002, runtime__unroll=False)
    result, images = c2.run(config, tmp_path, data=colours()), colours().images[::17]
    assert result.metrics["defined"]["avg"] > 90
    engine = engine_of(Whole, scenario__phases=1, train__learning_rate=0.002, runtime__unroll=False)
    state, backbone = play(engine, 2).method, engine.experiment.weights.backbone
    assert (
        np.abs(state["weights"]["embedding"]["patches"]["kernel"] - backbone.embedding["patches"]["kernel"]).max()
        > 1e-3
    )
    model = c2.load(c2.export(tmp_path, tmp_path / "model"))
    assert_agree(model.logits(images), whole_logits(backbone, state, images / 255))
    assert_agree(model.novelty(images), -logsumexp(model.logits(images), axis=1))


def test_the_trained_size_limits_the_clients_at_a_time():
    def lanes(method):
        experiment = engine_of(method, scenario="overlapping").experiment
        work = experiment.workload(experiment.data.plan)._replace(first_block=7)
        return choose_execution(work, RuntimeSettings(memory_gb=0.02, micro_batch=1), "tpu").lanes

    assert (lanes(Probe), lanes(Whole)) == (3, 1)


@methods.pytree
class OwnHead(methods.Predictor):
    head: dict

    def predict(self, backbone, hidden, query, task):
        return methods.apply_head(self.head, query)

    def unknown_score(self, backbone, hidden, query):
        return query[:, 0]


class Personal(Probe):
    """The server learns nothing, and each client a head of its own."""

    def initial_client_memory(self):
        return {"head": jax.tree.map(lambda leaf: leaf[0], self.init())}

    def train(self, state, now, clients):
        assert clients.minimise("personal", HeadLoss(), methods.Memory("head"), self.recipe, keep="head").params is None
        return state, methods.no_uploads(self.federation, now)

    def commit(self, state, now, uploads):
        return state

    def personal_predictor(self, state, now):
        return OwnHead(methods.Memory("head"))


def test_personal_models_are_scored_loaded_and_never_sent_or_exported(tmp_path):
    data = colours()
    report = c2.run(colour_config(Personal, scenario__phases=1, scenario__beta=0.1), tmp_path, data=data).report
    assert report["bytes"] == {"up": 0, "down": 0}
    assert report["client_accuracy"]["worst"] > 90 > 50 > report["pooled_accuracy"][-1]
    assert report["client_accuracy"]["mean"] == pytest.approx(np.mean(report["client_accuracy"]["by_client"]))
    lines = [line for line in csv.DictReader((tmp_path / "predictions.csv").open()) if line["split"] == "test"]
    for client in range(3):
        own, model = [line for line in lines if line["client"] == str(client)], c2.load(tmp_path, client=client)
        images = data.images[[int(line["image"].split()[1]) for line in own]]
        assert (
            [model.class_names[label] for label in model.predict(images)] == [line["prediction"] for line in own] != []
        )
    assert not np.allclose(model.novelty(images), -logsumexp(model.logits(images), axis=1))
    with pytest.raises(c2.C2PromptError, match="nothing of a client's memory"):
        c2.load(c2.export(tmp_path, tmp_path / "model"), client=0)


@pytest.mark.parametrize("mode", ["alone", "central"])
def test_under_a_bound_the_personal_model_is_the_model(mode, tmp_path):
    config = colour_config(Personal, scenario__phases=1, federation__mode=mode)
    assert c2.run(config, tmp_path, data=colours()).report["client_accuracy"]["worst"] > 90
    with pytest.raises(c2.C2PromptError, match="never exported"):
        c2.export(tmp_path, tmp_path / "model")


def test_classes_with_the_same_fields_never_share_a_compiled_program():
    """As when a notebook's cell is edited and run again. Only some pairs used to collide, so it takes many."""

    def giving(answer):
        @methods.pytree
        class Edited:
            value: float

            def result(self):
                return self.value * answer

        return Edited(1.0)

    compiled = jax.jit(lambda node: node.result())
    assert jax.tree.structure(giving(1)) != jax.tree.structure(giving(2))
    assert [compiled(giving(answer)) for answer in range(60)] == list(range(60))
