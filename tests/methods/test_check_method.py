"""`check_method` passes sound methods, refuses wrong arguments, and leaves nothing behind.

`C2PROMPT_TEST_EVERY_METHOD=1` puts every built-in method through it, instead of a few.
"""

import os
import runpy
import tempfile
from pathlib import Path

import jax
import pytest

import c2prompt_jax as c2
from c2prompt_jax import methods
from c2prompt_jax.base.names import METHOD_FOLDERS
from c2prompt_jax.methods import registry
from c2prompt_jax.testing import check_method
from tests.colours import QUICK_SYNTHESIS
from tests.methods.sound_head import Head, Logits, Loss, assert_fails, check, cross_entropy, head_with

EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = {
    "first_block": 10,
    "projector_widths": (9, 5),
    **QUICK_SYNTHESIS,
}  # Two tuned blocks compile sooner than twelve.


CHECKED = ["linear", "ridge", "c2prompt_plus", "glfc"]
if os.environ.get("C2PROMPT_TEST_EVERY_METHOD"):
    CHECKED = [name for name in methods.NAMES if not methods.find(name).has_client_models]
UNLABELLED = {"scenario.unlabelled": "striped", "scenario.groups": 1, "scenario.clients": 3}


@pytest.mark.parametrize(
    "name", [name if name == "linear" else pytest.param(name, marks=pytest.mark.slow) for name in CHECKED]
)
def test_built_in_methods_pass(name):
    quick = {f"method.{field}": QUICK[field] for field in QUICK.keys() & vars(methods.find(name).Settings())}
    if METHOD_FOLDERS[name] == "unlabelled":
        assert check_method(name, fields=quick | UNLABELLED, scenarios="domains") is None
    else:
        assert check_method(name, fields=quick) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adapter", "lora", "replay"])
def test_the_examples_pass(name, monkeypatch):
    monkeypatch.setattr(registry, "_USERS", {})
    runpy.run_path(str(EXAMPLES / f"{name}_method.py"))
    assert check_method(name) is None


def test_it_leaves_no_file_print_registration_or_setting_behind(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("C2PROMPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    settings = dict(jax.config.values)
    check_method(Head, scenarios=["class_incremental", "domains"])
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")
    assert not registry.is_users("head") and jax.config.values == settings


def test_a_failure_puts_back_the_class_that_had_the_name(monkeypatch):
    monkeypatch.setattr(registry, "_USERS", {"head": Head})
    assert_fails(head_with(init=lambda self: {"steps": 0}), "shapes", "state.steps is of type int")
    assert methods.find("head") is Head


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("lienar", {}, "Did you mean linear"),
        (Loss, {}, "A method is a name or a subclass"),
        (Head, {"fields": {"method.blok": 1}}, "Did you mean method.block"),
        (Head, {"fields": {"method.block": 12}}, "the backbone's are 0 to 11"),
        (Head, {"fields": {"federation.mode": "alone"}}, "out of `fields`"),
        (Head, {"scenarios": "overlaping"}, "Did you mean overlapping"),
        (Head, {"scenarios": []}, "at least one scenario"),
        (Head, {"skip": "pading"}, "Did you mean padding"),
    ],
)
def test_wrong_arguments_are_refused(method, options, message):
    with pytest.raises(c2.C2PromptError, match=message):
        check_method(method, **options)


@methods.pytree
class Noisy(Loss):
    def terms(self, backbone, params, own, batch):
        of_images = jax.vmap(lambda key: jax.random.normal(key, (32,)))(batch.keys)
        noise = of_images + jax.random.normal(batch.key, batch.query.shape)
        return {"cross_entropy": cross_entropy(params, batch.query + 0.1 * noise, batch)}, batch.query.sum(0)


class Averaged(Head):
    def train(self, head, now, clients):
        trained = clients.average("training", Loss(), head, methods.Recipe.of(self.federation.train))
        return trained.params, methods.no_uploads(self.federation, now)

    def commit(self, head, now, uploads):
        return head


@methods.pytree
class FromPixels(Logits, methods.PixelPredictor):
    def predict(self, backbone, pixels, query, task):
        return self.of(backbone.finish(backbone.embed(pixels), 0), task)


class Personal(Head):
    """Only the clients' own heads learn."""

    def initial_client_memory(self):
        return {"head": self.init()}

    def train(self, head, now, clients):
        clients.minimise(
            "training", Loss(), methods.Memory("head"), methods.Recipe.of(self.federation.train), keep="head"
        )
        return head, methods.no_uploads(self.federation, now)

    def commit(self, head, now, uploads):
        return head

    def personal_predictor(self, head, now):
        return Logits(methods.Memory("head"), self.federation.task_classes)


@pytest.mark.parametrize(
    "method",
    [head_with(objective=Noisy()), Averaged, head_with(model=FromPixels), Personal],
    ids=["sampling", "average", "pixels", "personal"],
)
def test_unusual_but_sound_methods_pass(method):
    assert check(method) is None


def test_a_class_that_a_factory_made_can_go_to_sites():
    assert check(head_with(objective=Noisy(), model=FromPixels), only="sites") is None


def test_a_rule_with_state_resumes():
    assert check(Head, only="resuming", fields={"aggregator.rule": "fedadam"}) is None
