"""What a method may add to local training: a step of its own, a summary, a weighted merge, and two rates."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from c2prompt_jax import methods
from c2prompt_jax.methods.server_work import skipping_server_work
from tests.probes import clients_of, engine_of, images_of
from tests.toys import assert_agree

SGD = methods.Recipe("sgd", 1.0, 1)


@pytest.fixture(scope="module")
def engine():
    return engine_of(runtime__micro_batch=4, runtime__client_chunk=2)


def steps_of(engine):
    return -(-engine.timeline.round(0).class_counts.sum(1) // 7)


@methods.pytree
class Climbing(methods.Objective):
    """A step of SGD adds its rate to every value."""

    def terms(self, backbone, params, own, batch):
        return {"height": jnp.full(len(batch.mask), -sum(leaf.sum() for leaf in jax.tree.leaves(params)))}, None

    def summarise(self, backbone, params, own, batch):
        return params * (batch.mask @ batch.query)


@methods.pytree
class Slipping(Climbing):
    def after_step(self, params, own):
        return own * params


def summaries(engine):
    return steps_of(engine)[:, None] * np.array([images_of(engine, client)[1].sum(0) for client in range(3)])


def test_after_step_follows_every_real_step_and_no_padded_one(engine):
    steps, kept = steps_of(engine), np.array([0.5, 0.25, 0.1], "f")
    assert len(set(steps)) > 1
    trained = clients_of(engine)[0].minimise("climb", Slipping(), np.zeros(3, "f"), SGD, kept)
    assert_agree(trained.params, kept * (1 - kept**steps) / (1 - kept))


def test_the_summary_is_of_the_trained_parameters(engine):
    trained = clients_of(engine)[0].minimise("climb", Climbing(), np.zeros(3, "f"), SGD, summarise=True)
    assert_agree(trained.tally, summaries(engine))


def test_a_merge_adds_up_the_weighed_updates_of_those_who_take_part(engine):
    who, start = np.array([True, False, True]), np.zeros((), "f")
    totals = clients_of(engine)[0].merge("climb", Climbing(), start, SGD, lambda sums, step: sums[0] * step, who=who)
    assert_agree(totals.tally, who @ summaries(engine))
    assert_agree(totals.params, who @ (summaries(engine)[:, 0] * steps_of(engine)))


def test_the_head_has_a_rate_of_its_own(engine):
    recipe = methods.Recipe.of(replace(engine.federation.train, optimizer="sgd", epochs=1), encoder_rate=0.5)
    trained = clients_of(engine)[0].minimise(
        "climb", Climbing(), dict.fromkeys(["head", "lora"], np.zeros(3, "f")), recipe
    )
    assert_agree(trained.params, {"head": 0.02 * steps_of(engine), "lora": 0.5 * steps_of(engine)})


@methods.pytree
class FromTable(methods.Objective):
    table: np.ndarray

    def terms(self, backbone, params, own, batch):
        return {"error": params * self.table[batch.labels]}, self.table[batch.labels].sum()


def looked_up(table, backbone, own, batch):
    return table[batch.labels].sum()


def test_work_that_nobody_takes_part_in_may_index_a_numpy_array(engine):
    clients, table, nobody = clients_of(engine)[0], np.ones(3, "f"), np.zeros(3, bool)
    assert clients.minimise("fit", FromTable(table), table, SGD, who=nobody).tally.tolist() == [0, 0, 0]
    assert clients.sum("sum", jax.tree_util.Partial(looked_up, table), who=nobody).tolist() == [0, 0, 0]


def test_a_dry_run_skips_the_servers_work():
    assert methods.on_server(jnp.outer, jnp.ones(2), jnp.ones(3)).all()
    with skipping_server_work():
        np.testing.assert_array_equal(
            methods.on_server(jnp.outer, jnp.ones(2), jnp.ones(3)), np.zeros((2, 3)), strict=False
        )
