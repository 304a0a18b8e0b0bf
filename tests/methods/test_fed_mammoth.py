"""Against numbers that fed-mammoth's own functions computed. `tests/write_mammoth_numbers.py` says how."""

from types import SimpleNamespace

import jax
import numpy as np

from c2prompt_jax.base.arrays import in_float64
from c2prompt_jax.equations import losses
from c2prompt_jax.methods import Batch
from c2prompt_jax.methods.low_rank import lorm, pilora
from c2prompt_jax.methods.parts.encoders import FrozenFeature
from c2prompt_jax.methods.parts.fisher import fisher_information
from c2prompt_jax.methods.parts.regression_mean import gram, over_gram, times_gram
from c2prompt_jax.methods.parts.tuning import ModelLoss
from tests.toys import ROOT, assert_agree


def numbers(case):
    with np.load(ROOT / "tests/samples/fed_mammoth.npz") as arrays:
        return SimpleNamespace(**{name.split(".")[1]: arrays[name] for name in arrays if name.startswith(f"{case}.")})


def test_regmean():
    theirs = numbers("regmean")
    grams = np.stack([gram(rows, np.ones(9, bool)) for rows in theirs.inputs])
    assert_agree(over_gram(grams.sum(0), times_gram(grams, theirs.weights.mT, 0.5).sum(0), 0.5).T, theirs.merged)


def test_lorm():
    theirs = numbers("lorm")
    downs, ups, diagonals = (array[:, None] for array in (theirs.a.mT, theirs.b.mT, theirs.diagonals))
    assert_agree(lorm.merge_down(downs[0], downs, diagonals)[0].T, theirs.merged_a)
    assert_agree(lorm.merge_up(downs[0], ups, diagonals)[0].T, theirs.merged_b)
    merged = in_float64(lorm.merge_phases({"layer": {"down": downs, "up": ups}}, {"layer": diagonals})["layer"])
    assert_agree((merged["down"] @ merged["up"])[0].T, theirs.over_tasks)


def test_fisher_information():
    theirs = numbers("fisher")
    batch = Batch(None, None, theirs.inputs, theirs.labels, np.ones(9, bool), np.ones(4, bool), classes=np.arange(4))
    model = {"encoder": {}, "head": {"weight": theirs.weight, "bias": theirs.bias}}
    head = jax.jit(fisher_information)(ModelLoss(FrozenFeature(())), model, None, batch)["head"]
    assert_agree(np.append(head["weight"], head["bias"]), theirs.information)


def test_piloras_prototypes():
    theirs = numbers("pilora")
    assert_agree(pilora.reweighted(theirs.prototypes, theirs.means, 5), theirs.merged)


def test_distillation():
    theirs = numbers("distillation")
    given = theirs.student, theirs.teacher, np.ones(4, bool)
    assert_agree([losses.soft_cross_entropy(*given, 2).mean()] * 2, [theirs.lwf, theirs.target_client])
    assert_agree(losses.divergence(*given, 20).mean(), theirs.target_server)
