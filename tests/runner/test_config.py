import json
import subprocess
import sys
import time

import pytest

import c2prompt_jax as c2
from c2prompt_jax import cli, methods
from c2prompt_jax.base.names import shipped_names
from c2prompt_jax.base.settings import FAST_FIELDS
from c2prompt_jax.cli.flags import Parser, add_config_flags, parse_with_config
from c2prompt_jax.cli.train import default_workdir
from c2prompt_jax.config import flatten, resolve
from tests.toys import ROOT, toy_config, toy_flags


def parse(*arguments):
    parser = Parser("c2prompt", "")
    add_config_flags(parser)
    return parse_with_config(parser, list(arguments))[1]


@pytest.mark.parametrize("name", shipped_names())
def test_every_config_loads_under_every_method_and_survives_json(name):
    for method in methods.NAMES:
        settings = resolve(c2.get_config(name, method))
        assert settings.method.name == method
        assert resolve(json.loads(json.dumps(settings.to_dict()))) == settings


def test_flags_are_read_as_their_fields_types():
    flags = "--config.method.tau 1 --config.method.blocks=(1,2) --noconfig.method.cpa --config.evaluation.references"
    settings = parse(
        f"--config={ROOT}/configs/quickstart.py:C2Prompt", *flags.split(), "--config.scenario.share=None"
    ).settings
    assert (settings.method.tau, settings.method.blocks, settings.method.cpa) == (1.0, (1, 2), False)
    assert (settings.evaluation.references, settings.scenario.share) == (True, None)


def test_fast_stands_for_its_fields_and_yields_to_one_that_is_named(capsys):
    spelt_out = [f"--config.{field}={value}" for field, value in FAST_FIELDS.items()]
    config = c2.get_config("imagenet_r")
    assert resolve(c2.fast(config)) == parse("--config=imagenet_r", "--fast").settings
    assert resolve(c2.fast(config)) == parse("--config=imagenet_r", *spelt_out).settings != resolve(config)
    train = parse("--config=imagenet_r", "--config.train.fixed_crops=5", "--fast").settings.train
    assert (train.fixed_crops, train.query_view) == (5, "test")

    def planned(*flags):
        cli.main(["sweep", "--config=quickstart", "--vary", "train.fixed_crops=3,4", "--dry-run", *flags])
        return capsys.readouterr().out.split()

    assert planned("--fast") == planned(*spelt_out) != planned()
    assert len(planned("--fast")) == 2


def test_the_default_workdir_follows_the_experiment_only():
    plain, chunked, longer = (
        default_workdir(parse("--config=quickstart", *flags))
        for flags in ([], ["--config.runtime.client_chunk=1"], ["--config.train.epochs=9"])
    )
    assert plain == chunked != longer


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.train.epoch=2", "Did you mean train.epochs?"),
        ("--config=quickstart:powdr", "Unknown method 'powdr'. Did you mean powder?"),
        ("--config=quickstrat", "Did you mean quickstart?"),
        ("--config=configs/missing.py", "does not exist"),
        ("--config.method.name=powder", "--config=CONFIG:powder"),
        ("--config.backbone.name=random:huge", "Unknown backbone.name"),
        ("--config.backbone.name=resnet", "neither a folder nor a Hub name"),
        ("--config.method.tau=0", "method.tau must be above 0"),
        ("--config.method.tau=nan", "method.tau must be a finite number"),
        ("--config.train.epochs=1.5", "train.epochs must be a whole number"),
        ("--config.seed=-1", "seed must be from 0"),
        ("--config.train.augment=mixup", "Choose from: crop, flip, none"),
        ("--config.method.blocks=4,8", "includes block 8"),
        ("--config.scenario.share=20", "scenario.share must be a fraction"),
        ("--config.scenario.classes_per_task=11", "the data has 10 classes"),
        ("--config.scenario.share=0.001", "No training image is left for task 0"),
        ("--config.scenario.share=0.9", "disjoint slices. Set scenario.share to at most"),
        ("--config.scenario.share=0.5 --config.scenario.slicing=by_phase", "at most 0.3333"),
        ("--config.data.name=cifar100 --config.data.path=/no/such", "does not exist"),
        ("--config.runtime.devices=99", "runtime.devices is 99"),
        ("--epochs=3", "unrecognized arguments"),
    ],
)
def test_a_bad_setting_gets_one_message(flags, message, tmp_path, capsys):
    assert cli.main([*toy_flags(), *flags.split(), f"--workdir={tmp_path / 'run'}"]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_an_interrupt_that_python_drops_still_ends_the_command(monkeypatch):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def work(arguments):
        Interrupted()
        for _ in range(1000):
            time.sleep(0.01)

    monkeypatch.setattr("c2prompt_jax.cli.train.main", work)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    assert cli.main([]) == 130


def test_what_an_interrupt_leaves_half_built_goes_quietly():
    program = """if True:
        import asyncio, socket, sys
        from c2prompt_jax import cli
        from c2prompt_jax.cli import train

        def interrupt():
            raise KeyboardInterrupt

        socket.socketpair = interrupt  # Which an event loop calls as it is being built, as Orbax's are at every save.
        train.main = lambda arguments: asyncio.run(asyncio.sleep(0))
        sys.exit(cli.main([]))
    """
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert ended.returncode == 130
    assert ended.stderr.strip() == "Interrupted. The same command goes on from the last finished round."


def test_a_field_added_in_python_is_refused():
    config = toy_config()
    config.train.epoch = 3
    with pytest.raises(c2.C2PromptError, match=r"Did you mean train\.epochs"):
        c2.run(config)


def test_a_broken_config_file_is_named(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config():\n    return undefined\n")
    with pytest.raises(c2.C2PromptError, match=r"mine\.py failed on line 2: NameError"):
        c2.get_config(tmp_path / "mine.py")


def test_importing_loads_no_tensorflow_and_sets_nothing():
    program = """
import sys, jax
before = dict(jax.config.values)
import c2prompt_jax as c2
[getattr(c2, name) for name in c2.__all__]
assert not {"tensorflow", "tensorflow_datasets", "torch"} & set(sys.modules)
assert before.items() <= jax.config.values.items()
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_the_docs_explain_every_field():
    page = (ROOT / "docs/configuration.md").read_text()
    fields = {
        field
        for name in shipped_names()
        for method in methods.NAMES
        for field in flatten(c2.get_config(name, method).to_dict())
    }
    assert sorted(field for field in fields if f"`{field}`" not in page) == []
