"""What cannot work at real sites is refused before any of them trains."""

import pytest

import c2prompt_jax as c2
from c2prompt_jax.config import get_config
from tests.sites.federation import APP, SITES, Sites, simulate, write_sites

SHARED = {"scenario.name": "class_incremental"}
SECURE = {"secure-aggregation": True}


@pytest.mark.parametrize(
    ("config", "fields", "options", "message"),
    [
        ("own_code.py:mine", {"method.asks": "closure"}, {}, r"<lambda> \(line \d+ of .*own_code.py\).*module level"),
        ("own_code.py:mine", {"method.asks": "images"}, {}, "a result of each image, for 'pixels'"),
        ("config.py:linear", {"federation.dropout": 0.5}, {}, "federation.dropout is for simulations"),
        ("config.py:linear", {"federation.mode": "central"}, {}, "federation.mode is for simulations"),
        ("config.py:linear", {"evaluation.references": True}, {}, "evaluation.references is for simulations"),
        ("config.py:linear", {"scenario.name": "domains"}, {}, "give each site a folder for each phase"),
        ("config.py:linear", {"train.epoch": 1}, {}, "train.epochs"),
        ("config.py:linear", {}, {"set": "train.epochs 2"}, "`set` must be like"),
        ("config.py:linear", {}, {"time-out": 3}, "timeout"),
        ("config.py:linear", {}, {"sites": 4}, "Only 3 of 4 sites connected"),
        ("config.py:c2prompt", {}, SECURE, "reads single uploads"),
        ("config.py:c2prompt_plus", {}, SECURE, "asks each site for 'class statistics'"),
        ("config.py:fed_lora", {"aggregator.rule": "krum"}, SECURE, "reads single uploads"),
        ("config.py:fed_lora", {"aggregator.rule": "median"}, SECURE, "reads single uploads"),
        ("config.py:linear", {}, SECURE, "reads single uploads"),  # Each task has a head of its own.
        ("config.py:linear", SHARED | {"aggregator.rule": "quantise"}, SECURE, "reads single uploads"),
        ("config.py:linear", SHARED | {"federation.sample_share": 0.3}, SECURE, "only one site would send"),
    ],
)
def test_it_is_refused_with_the_remedy(config, fields, options, message, sites, tmp_path, own_methods):
    with pytest.raises(c2.C2PromptError, match=message):
        sites.run(tmp_path / "run", config, fields, **options)
    assert {message.metadata.message_type for _, message, _ in sites.messages} <= {"query"}
    assert not (tmp_path / "run").exists()


def test_fedmd_may_not_publish_a_sites_images(tmp_path):
    sites = Sites(write_sites(tmp_path / "images", SITES | {"d": {0: (0, 1)}}, "d"), tmp_path / "memory")
    with pytest.raises(c2.C2PromptError, match="a result of each image, for 'public images'"):
        sites.run(tmp_path / "run", "config.py:fedmd")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"set": "backbone.name=random:small"}, r"differs from the server in the weights \(\['random:small'\]"),
        ({"set": "data.centre_share=0.5"}, "its node config sets data.centre_share"),
        ({"name": "A"}, "Several nodes are called a"),
        ({"folder": ""}, "The node config must give `folder`"),
        ({"data": "/nowhere/secret"}, r"(?s)^(?!.*secret).*its images cannot be read"),
    ],
)
def test_a_site_that_is_set_up_wrongly_is_named(node, message, sites, tmp_path):
    sites.node_config["b"] = node
    with pytest.raises(c2.C2PromptError, match=message):
        sites.run(tmp_path / "run", "config.py:ridge")


def test_a_site_checks_the_preprocessing_and_its_images_with_every_message(sites, images, tmp_path):
    def meddle(site, message, answer):
        if message.metadata.message_type == "evaluate" and site == "a":
            text = message.content["text"]
            text["json"] = text["json"].replace('"data.centre_share": 1.0', '"data.centre_share": 0.9')
            next(images.glob("b/phase-0/train/*/*.png")).unlink()
        return answer()

    sites.meddle = meddle
    absent = sites.run(tmp_path / "run", "config.py:ridge").report["sites"]["tests"][0]["absent"]
    assert "data.centre_share (1.0, where the server has 0.9)" in absent["a"]
    assert absent["b"] == "its images are no longer those that it declared"


def test_sites_do_not_continue_a_simulation(sites, images, tmp_path):
    simulate(images, tmp_path / "one", "config.py:ridge")
    with pytest.raises(c2.C2PromptError, match="That run was a simulation"):
        sites.run(tmp_path / "run", "config.py:ridge", {"origin.workdir": tmp_path / "one"})


def test_check_method_finds_a_closure(own_methods):
    get_config(APP / "own_code.py")
    others = "resuming export batch_independence padding micro_batches rows empty_client dropout learning"
    with pytest.raises(c2.C2PromptError, match=r"(?s)failed the sites check.*module level"):
        c2.testing.check_method("mine", fields={"method.asks": "closure"}, skip=others.split())
