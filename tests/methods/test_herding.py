"""Which exemplars a client keeps, and that they stay with it."""

import jax
import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax.methods.parts.exemplars import herding_ranks
from tests.colours import colour_config, colours
from tests.probes import engine_of, images_of
from tests.toys import assert_agree, play


def test_a_case_worked_by_hand():
    """At length 1, the first four have the mean (0.47, 0.69), to which (0.6, 0.8) is nearest.

    Adding each of the others takes the chosen ones' mean to 0.44, 0.27 and 0.19 from it. Then (1, 0) takes it to 0.19
    and (0, 1) to 0.29, though (0, 1) is itself the nearer of the two.
    """
    features = np.array([[1, 0], [0, 5], [0.6, 0.8], [0.28, 0.96], [9, 9]])
    ranks = herding_ranks(features, np.zeros(5, int), np.arange(5) < 4, 3)
    assert ranks.tolist() == [2, np.inf, 0, 1, np.inf]


def herded(features):
    features, order = features / np.linalg.norm(features, axis=1, keepdims=True), []
    while left := [row for row in range(len(features)) if row not in order]:
        order.append(min(left, key=lambda row: np.linalg.norm(features.mean(0) - features[[*order, row]].mean(0))))
    return order


@pytest.mark.parametrize("seed", range(3))
def test_each_class_is_herded_by_itself(seed):
    random = np.random.default_rng(seed)
    features, labels, mask = random.normal(size=(40, 5)), random.choice([3, 8, 90], 40), random.random(40) < 0.8
    ranks = np.asarray(herding_ranks(features, labels, mask, 40))
    assert np.isinf(ranks[~mask]).all()
    for label in (3, 8, 90):
        own = mask & (labels == label)
        assert np.argsort(ranks[own]).tolist() == herded(features[own])


def test_a_client_keeps_the_first_of_each_class():
    engine = engine_of("glfc", scenario="overlapping", scenario__switch_share=1.0, scenario__share=0.16)
    kept = play(engine, 3).clients["exemplars"]
    for client in range(3):
        _, queries, labels = images_of(engine, client)
        for label in np.unique(labels):
            own = queries[labels == label]
            assert len(own) > 3
            assert_agree(kept.query[client][kept.real_labels[client] == label], own[herded(own)[:3]])


@pytest.mark.slow
def test_exemplars_are_reported_and_reach_neither_the_server_nor_an_export(tmp_path):
    def run(count):
        config = colour_config("glfc", method__exemplars=count)
        report = c2.run(config, tmp_path / str(count), data=colours()).report
        export = c2.export(tmp_path / str(count), tmp_path / f"model{count}")
        state = engine_of("glfc", method__exemplars=count).init().method
        sizes = (
            report["bytes"],
            [leaf.shape for leaf in jax.tree.leaves(state)],
            sum(f.stat().st_size for f in export.glob("*.safetensors")),
        )
        return report["client_memory"], sizes

    (few, sizes), (many, same_sizes) = run(9), run(90)
    assert (few, many) == ({"exemplars": 9 * (4 * 32 + 8)}, {"exemplars": 90 * (4 * 32 + 8)})
    assert sizes == same_sizes and sizes[2] > 0
    assert "MB kept" in c2.report(tmp_path / "90").tables()


def test_the_central_client_keeps_no_image_twice():
    fields = {"scenario__phases": 3, "federation__mode": "central", "method__exemplars": 200}
    kept = play(engine_of("glfc", scenario="overlapping", **fields), 5).clients["exemplars"]
    queries = kept.query[0][np.isfinite(kept.priorities[0])]
    assert len(np.unique(queries, axis=0)) == len(queries) > 20
