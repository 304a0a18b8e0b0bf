"""`experiments/paper.yaml` has every row of the paper's tables, and each of its methods gets through a run."""

from functools import cache

import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.shapes import ShapesBackend
from c2prompt_jax.config import resolve
from c2prompt_jax.methods.server_work import skipping_server_work
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.study import paper
from c2prompt_jax.study.sweep_files import read_grids
from c2prompt_jax.study.sweeps import plan_cells
from tests.toys import ROOT

pytestmark = pytest.mark.slow

FILE = ROOT / "experiments/paper.yaml"
NAMES = {"C²Prompt": "c2prompt", "L2P": "fed_l2p", "CODA-P": "fed_coda", "FisherAvg": "fisher_avg"}


@cache
def cells():
    return plan_cells(read_grids(FILE), "runs")


def test_its_dry_run_lists_three_seeds_of_every_row(capsys):
    assert cli.main(["sweep", str(FILE), "--dry-run"]) == 0
    assert capsys.readouterr().out.split() == [cell.workdir.name for cell in cells()]
    planned = {
        (each.data.name, getattr(each.scenario, "beta", None), each.method.name, each.seed)
        for each in (resolve(cell.config) for cell in cells())
    }
    rows = [
        (dataset, beta, NAMES.get(row, row.lower().replace("-", "_")))
        for tables, betas in ((paper._OVERLAPPING, [None]), (paper._CLASS_INCREMENTAL, paper._BETAS))
        for dataset in tables
        for row in tables[dataset]
        for beta in betas
    ]
    assert len(rows) == 13 * (3 + 2 * 3)
    assert {(*row, seed) for row in rows for seed in range(3)} <= planned


def test_each_baseline_plays_two_phases_on_shapes_with_its_published_settings():
    by_method = {cell.config.method.name: cell.config for cell in cells()}
    images, labels = np.random.default_rng(0).integers(0, 256, (2000, 8, 8, 3), np.uint8), np.arange(2000) % 20
    for method, config in by_method.items():
        config.backbone.update(name="random:tiny", image_size=8)
        config.scenario.update(phases=2, rounds_per_phase=1)
        if config.scenario.name == "class_incremental":
            config.scenario.update(min_images=0)
        config.runtime.quiet = True
        engine, journal = Engine.of(config, data=c2.Arrays(images, labels)), Journal()
        state = engine.init()
        with skipping_server_work():
            for _ in range(2):
                state, _ = engine.server.play(state, ShapesBackend(engine.federation), journal)
        assert min(journal.bytes_up, journal.bytes_down) > 0, method
