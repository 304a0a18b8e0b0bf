"""What the server makes of a method's requests: traffic, repeated training, its own statistics, running means."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax import aggregation, methods
from tests.colours import colour_config, colours
from tests.probes import HeadLoss, Probe, engine_of
from tests.toys import assert_agree, assert_identical, play

pytestmark = pytest.mark.usefixtures("own_methods")

HEAD_BYTES = 4 * 3 * 33
SGD = {"train__optimizer": "sgd"}


def first_log(method, rule=None, **changes):
    engine = engine_of(method, rule, **changes)
    return engine.round(engine.init())[1]


def traffic(method, rule=None, **changes):
    summary = first_log(method, rule, **changes).summary
    return summary["bytes_up"], summary["bytes_down"]


def test_traffic_is_the_same_whether_or_not_a_method_counts_it():
    class Counting(Probe):
        def train(self, state, now, clients):
            clients.count_traffic(up=HEAD_BYTES, down=HEAD_BYTES)
            return super().train(state, now, clients)

    assert traffic(Probe) == traffic(Counting) == (3 * HEAD_BYTES, 3 * HEAD_BYTES)


def marked(backbone, own, batch):
    return methods.Symmetric(jnp.ones((5, 5))), methods.ByClass(jnp.zeros((6, 7))), jnp.zeros(2, jnp.uint8)


def test_marked_values_count_as_what_would_cross():
    class Marking(Probe):
        def initial_client_memory(self):
            return {"secret": np.zeros(1000)}

        def train(self, state, now, clients):
            twice, rows = np.zeros((3, 11), "f"), methods.Rows(np.zeros((4, 13), "f"), np.tri(3, 4, dtype=bool))
            own = twice, twice, methods.Memory("secret"), methods.Drawn(0, "noise", (500,)), methods.PerPhase(twice + 1)
            assert clients.sum("marked", marked, own)[0].shape == (3, 5, 5)
            clients.send(rows)
            return state, methods.no_uploads(self.federation, now)

        def commit(self, state, now, uploads):
            return state

    engine = engine_of(Marking)
    state, first = engine.round(engine.init())
    second = engine.round(state)[1]
    assert first.summary["bytes_up"] == 3 * (4 * 15 + 4 * 3 * 7 + 2)
    assert second.summary["bytes_down"] == 4 * (3 * 11 + (1 + 2 + 3) * 13) == first.summary["bytes_down"] - 4 * 3 * 11


class Twice(Probe):
    def train(self, state, now, clients):
        heads = self.heads(state, now)
        self.first = clients.minimise("training", HeadLoss(), heads, self.recipe)
        second = clients.minimise("training", HeadLoss(), self.first.params, self.recipe)
        return state, methods.uploads_of(second, heads, self.federation, now)


def test_a_second_training_trains_and_is_recorded(tmp_path):
    whole_batches = {**SGD, "train__batch_size": 40}
    twice, longer = first_log(Twice, **whole_batches), first_log("linear", **whole_batches, train__epochs=12)
    assert_agree(twice.uploads.updates, longer.uploads.updates)
    assert twice.summary["bytes_up"] == 2 * longer.summary["bytes_up"]
    c2.run(colour_config(Twice, **whole_batches, runtime__record_uploads=True), tmp_path, data=colours())
    assert_identical(c2.Recording(tmp_path, data=colours()).uploads(0).prompts, twice.uploads.prompts)


def count_images(model, batch):
    return batch.mask.sum()


def test_a_methods_statistics_reach_the_rule_beside_its_requests():
    class Reporting(Probe):
        def train(self, state, now, clients):
            state, uploads = super().train(state, now, clients)
            return state, uploads._replace(statistics={"mine": np.arange(3.0)})

    assert first_log(Reporting).uploads.statistics["mine"].tolist() == [0, 1, 2]
    uploads = first_log(Reporting, aggregation.ask(aggregation.fedavg(), images=count_images)).uploads
    assert_identical(uploads.statistics, {"mine": np.arange(3.0), "images": uploads.images})
    with pytest.raises(c2.C2PromptError, match="both have statistics named 'mine'"):
        first_log(Reporting, aggregation.ask(aggregation.fedavg(), mine=count_images))


@methods.pytree
class BareHeadLoss(HeadLoss):
    def logits(self, backbone, params, own, batch):
        return (batch.query + params["prompts"]) @ params["head"].T


def test_a_head_may_be_a_bare_array():
    class Bare(Probe):
        def train(self, state, now, clients):
            params = {"prompts": np.zeros((3, 32), "f"), "head": self.heads(state, now)["weight"]}
            trained = clients.minimise("training", BareHeadLoss(), params, self.recipe)
            return state, methods.uploads_of(trained, params["prompts"], self.federation, now)

        def commit(self, state, now, uploads):
            return state

    uploads = first_log(Bare, aggregation.with_heads(aggregation.fedprox()), federation__dropout=0.5).uploads
    moved = np.abs(uploads.heads - uploads.previous_heads).max((1, 2)) > 0
    assert moved.tolist() == uploads.active.tolist() and 0 < moved.sum() < 3
    c2.testing.check_aggregator(aggregation.fisher(), uploads=uploads, rounds=1)


class Stacked(Probe):
    """One head for all tasks, by FedAvg."""

    def init(self):
        return jax.tree.map(lambda leaf: leaf[0], super().init())

    def train(self, head, now, clients):
        return head, methods.train_copies(HeadLoss(), head, self.federation, now, clients)[0]

    def commit(self, head, now, uploads):
        return methods.store_shared(head, uploads)


class Running(Stacked):
    def train(self, head, now, clients):
        return clients.average("training", HeadLoss(), head, self.recipe).params, methods.no_uploads(
            self.federation, now
        )

    def commit(self, head, now, uploads):
        return head


@pytest.mark.parametrize(
    "changes",
    [
        {"runtime__client_chunk": 2},
        {"federation__dropout": 0.5},
        {"federation__scaled_clients": 0, "federation__broken_clients": 1},
        {"federation__mode": "alone"},
    ],
)
def test_a_running_mean_is_fedavg(changes):
    def outcome(method):
        engine = engine_of(method, **SGD, **changes)
        state, log = engine.round(start := engine.init())
        return jax.tree.map(np.subtract, state.method, start.method), log.summary

    (found, summary), (expected, stacked) = outcome(Running), outcome(Stacked)
    assert_agree(found, expected)
    assert [summary[name] for name in ("clients", "left_out", "bytes_down")] == [
        stacked[name] for name in ("clients", "left_out", "bytes_down")
    ]


def test_a_rule_is_refused_for_a_running_mean():
    with pytest.raises(c2.C2PromptError, match="averages its clients as they arrive"):
        engine_of(Running, aggregation.median()).init()


def test_clients_alone_play_each_round_once_and_leave_no_thread(monkeypatch):
    monkeypatch.setattr("c2prompt_jax.federation.lockstep._MOST_THREADS", 2)
    calls = []

    class Counted(Twice):
        def train(self, state, now, clients):
            calls.append(now.number)
            if len(calls) == 5:
                raise c2.C2PromptError("The second client fails while the first waits.")
            return super().train(state, now, clients)

    engine = engine_of(Counted, federation__mode="alone")
    calls.clear()
    state = play(engine, 1)
    with pytest.raises(c2.C2PromptError, match="second client fails"):
        engine.round(state)
    assert calls == [0, 0, 0, 1, 1]
    assert not [thread for thread in threading.enumerate() if thread.name.endswith("(run)") and thread.daemon]


def test_the_server_never_holds_a_clients_memory():
    simulation = c2.Simulation(colour_config("fed_l2p", "overlapping"), data=colours())
    state = simulation.round(simulation.init())[0]
    rounds_done, method, rule = state
    assert list(vars(method)) == ["pool", "heads"]
    assert (state.clients["uses"] - 1).sum((1, 2)).tolist() == [6 * 5 * 18] * 3  # Epochs, choices and images.
    copies = c2.RunState(rounds_done, method, rule), state._replace(method=method), jax.device_get(state)
    by_hand, *others = (simulation.round(each)[0] for each in (*copies, copies[0]))
    for other in others:
        assert_identical(other, by_hand)
    branch = simulation.round(state._replace(method=jax.tree.map(jnp.negative, method)))[0]
    assert not np.array_equal(branch.clients["uses"], by_hand.clients["uses"])
    assert_identical(simulation.round(c2.RunState(*by_hand))[0], simulation.round(by_hand)[0])
    with pytest.raises(c2.C2PromptError, match="lacks the clients' memory"):
        simulation.round(c2.RunState(*jax.tree.map(jnp.array, tuple(branch))))


def test_each_client_is_scored_on_its_own_label_distribution():
    engine = engine_of("linear", scenario__beta=0.3, train__epochs=1, train__learning_rate=0.004)
    state, data = play(engine, 4), engine.experiment.data
    tested = np.concatenate([task.test for task in data.plan.tasks])
    labels, given = data.catalogue.labels[tested], engine.model(state).predict(colours().images[tested])
    expected = []
    for client in range(3):
        held = data.catalogue.labels[
            np.concatenate([each.rows for each in data.plan.holdings if each.client == client])
        ]
        expected.append(100 * np.mean([(given[labels == label] == label).mean() for label in held]))
    assert len(set(expected)) == 3
    assert engine.evaluate(state)["test"]["client_accuracy"] == pytest.approx(expected)


def test_a_head_stays_with_its_client_while_the_rest_is_shared():
    class Split(Probe):
        def init(self):
            return jnp.zeros(32)

        def initial_client_memory(self):
            return {"head": np.eye(3, 32)}

        def train(self, shift, now, clients):
            params = {"prompts": shift, "head": methods.Memory("head")}
            return shift, methods.train_copies(BareHeadLoss(), params, self.federation, now, clients, keep="head")[0]

        def commit(self, shift, now, uploads):
            return methods.store_shared(shift, uploads)

    engine = engine_of(
        Split, aggregation.chain(aggregation.proximal(), aggregation.fisher()), federation__sample_share=0.7
    )
    state, log = engine.round(engine.init())
    assert (state.clients["head"] != np.eye(3, 32)).any((1, 2)).tolist() == log.uploads.active.tolist()
    assert log.uploads.heads is None and np.abs(state.method).max() > 0
    assert (log.summary["bytes_up"], log.summary["bytes_down"]) == (2 * 2 * 4 * 32, 2 * 4 * 32)


def count_batch(backbone, own, batch):
    return batch.mask.sum()


def test_a_pool_leaves_out_a_client_that_drops_out():
    class Pooling(Probe):
        def train(self, state, now, clients):
            self.pooled = clients.pool("count", count_batch)
            return super().train(state, now, clients)

    engine = engine_of(Pooling, federation__dropout=0.5)
    uploads = engine.round(engine.init())[1].uploads
    assert engine.server.method.pooled == uploads.images.sum() < engine.timeline.round(0).class_counts.sum()


def test_a_value_of_the_phase_is_sent_once_to_each_client_whenever_it_is_sampled():
    class Sending(Probe):
        def train(self, state, now, clients):
            clients.send(methods.PerPhase(np.zeros(5, "f")))
            return super().train(state, now, clients)

    engine = engine_of(Sending, federation__sample_share=0.34, scenario__rounds_per_phase=6)
    state, reached = engine.init(), set()
    for _ in range(6):
        state, log = engine.round(state)
        (client,) = log.summary["clients"]
        assert log.summary["bytes_down"] == HEAD_BYTES + 20 * (client not in reached)
        reached.add(client)
    assert len(reached) > 1


def test_rounds_that_train_differently_are_each_replayed(tmp_path):
    class Later(Twice):
        def train(self, state, now, clients):
            return (Twice if now.phase else Probe).train(self, state, now, clients)

    result = c2.run(colour_config(Later, runtime__record_uploads=True), tmp_path, data=colours())
    recording = c2.Recording(tmp_path, data=colours())
    assert [recording.replay(None, number).by_task for number in (1, 3)] == result.report["accuracy"]
    with pytest.raises(c2.C2PromptError, match="record_uploads has no use"):
        c2.run(colour_config(Running, runtime__record_uploads=True), tmp_path / "running", data=colours())
