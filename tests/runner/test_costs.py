"""What a run is planned to cost, and that its step suits devices that are not here."""

import re
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.backends.vmap import planner
from c2prompt_jax.backends.vmap.mesh import chunks_of
from c2prompt_jax.backends.vmap.planner import choose_execution, choose_precision, image_steps
from c2prompt_jax.base.machine import plain_failures
from c2prompt_jax.base.settings import RuntimeSettings
from c2prompt_jax.config import resolve
from c2prompt_jax.runner.costs import estimate_costs
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import prepare_experiment
from tests.toys import assert_agree, simulate, toy_config, toy_flags


@pytest.fixture(scope="module")
def paper_sized():
    """ImageNet-R's settings for one phase: 5 clients with 480 images each, on ViT-B/16."""
    config = c2.get_config("imagenet_r", "powder")
    config.backbone.name = "random:vit_b16"
    config.scenario.update(phases=1, share=1.0)
    images, labels = np.random.default_rng(0).integers(0, 256, (500, 8, 8, 3), np.uint8), np.arange(500) % 20
    return prepare_experiment(resolve(config), c2.Arrays(images[:480], labels[:480], images[480:], labels[480:]))


def plan_for(experiment, augment="crop", **runtime):
    settings = replace(experiment.settings, train=replace(experiment.settings.train, augment=augment))
    experiment = replace(experiment, settings=settings)
    if augment != "crop":
        experiment = replace(experiment, data=replace(experiment.data, training_form=experiment.data.centre))
    return Engine(experiment), choose_execution(
        experiment.workload(experiment.data.plan), RuntimeSettings(**runtime), "tpu"
    )


@pytest.mark.parametrize(("augment", "least", "most"), [("crop", 100, 110), ("flip", 50, 58)])
@pytest.mark.slow
def test_gflop_per_training_image(paper_sized, augment, least, most):
    simulation, execution = plan_for(paper_sized, augment, memory_gb=80)
    experiment, flops = simulation.experiment, estimate_costs(simulation, execution).flops
    assert (
        least
        < (flops["training"] + flops["kept views"]) / image_steps(experiment.data.plan, experiment.settings.train) / 1e9
        <= most
    )


def test_the_step_lowers_for_tpu_and_cuda_with_the_weights_as_arguments(paper_sized):
    program = estimate_costs(*plan_for(paper_sized, memory_gb=16, precision="bfloat16")).programs["training"]
    for platform in ("tpu", "cuda"):
        text = program.lower(lowering_platforms=(platform,)).as_text()
        products = re.findall(r"dot_general.*", text)
        assert len(text) < 5e6
        assert any("xbf16>" in product for product in products)
        assert all("HIGHEST" in product for product in products if "xbf16>" not in product)


def test_five_clients_keep_eight_hosts_busy(paper_sized, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(process_index=index) for index in range(8)])
    monkeypatch.setattr(jax, "process_count", lambda: 8)
    monkeypatch.setattr(planner.Devices, "of", lambda devices, rows: (rows, len(devices) // rows))
    assert planner._choose_devices(paper_sized.workload(paper_sized.data.plan), RuntimeSettings()) == (1, 8)


def test_an_80_gb_gpu_takes_all_five_clients(paper_sized):
    runtime = RuntimeSettings(memory_gb=80, precision="bfloat16")
    execution = choose_execution(paper_sized.workload(paper_sized.data.plan), runtime, "gpu")
    assert (execution.lanes, execution.micro_batch) == (5, 64)


def test_less_memory_gives_smaller_pieces_of_the_same_batch(paper_sized):
    large, small, scant = (plan_for(paper_sized, memory_gb=size, precision="bfloat16")[1] for size in (141, 16, 0.3))
    assert (large.lanes, large.micro_batch, large.remat) == (5, 64, False)
    assert (small.lanes, small.remat) == (1, False)
    assert (scant.micro_batch, scant.remat) == (1, True)
    assert {execution.batch_size for execution in (large, small, scant)} == {64}


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ({"platform": "tpu"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "9.0"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "7.5"}, "float32"),
        ({"platform": "gpu", "compute_capability": "12.0"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "gfx942"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "gfx90a:sramecc+:xnack-"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "gfx1100"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "gfx906"}, "float32"),
        ({"platform": "gpu", "compute_capability": "gfx1030"}, "float32"),
        ({"platform": "cpu"}, "float32"),
    ],
)
def test_precision_follows_the_device(device, precision):
    assert choose_precision(RuntimeSettings(), SimpleNamespace(**device)) == precision


def test_bfloat16_stays_in_the_backbone():
    backbone, pixels = (
        simulate(toy_config()).experiment.weights.backbone,
        np.random.default_rng(0).random((3, 12, 12, 3), np.float32),
    )
    full, half = (
        jax.jit(lambda net: net.finish(net.embed(pixels), 0))(backbone.prepared(dtype, False, False))
        for dtype in ("float32", "bfloat16")
    )
    assert half.dtype == np.float32
    assert np.abs(half - full).max() > 1e-4
    assert_agree(half, full, 0.05)


def test_chunks_group_like_sizes_and_keep_clients_in_their_rows():
    chunks = chunks_of({0: 5, 1: 9, 2: 70, 4: 6, 6: 80}, rows=2, lanes=2)
    assert [chunk.tolist() for chunk in chunks] == [[[6, 2], [1, -1]], [[4, 0], [-1, -1]]]


@pytest.mark.slow
def test_a_dry_run_foretells_steps_and_traffic(tmp_path, capsys):
    assert cli.main([*toy_flags("powder"), "--dry-run", f"--workdir={tmp_path / 'run'}"]) == 0
    output = capsys.readouterr().out
    assert all(title in output for title in ("Steps:", "Compute:", "Traffic:", "Disk:", "Memory for training"))
    assert not (tmp_path / "run").exists()

    simulation, logs = simulate(toy_config()), []
    state, costs = simulation.init(), estimate_costs(simulation)
    for _ in range(6):
        state, log = simulation.round(state)
        logs.append(log)
    for way in ("bytes_up", "bytes_down"):
        assert getattr(costs.journal, way) == sum(log.summary[way] for log in logs)
    assert costs.steps.total() == sum(len(entry["loss"]) for log in logs for entry in log.losses)


def test_running_out_of_memory_names_the_settings():
    with pytest.raises(c2.C2PromptError, match=r"runtime\.memory_gb"), plain_failures():
        jax.jit(lambda one: jax.numpy.full(2**48, one))(1.0).block_until_ready()
