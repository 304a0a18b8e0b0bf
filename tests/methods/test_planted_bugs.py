"""`check_method` names the bug that is planted in each of these methods."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax import methods
from tests.methods.sound_head import Head, Logits, Loss, assert_fails, check, cross_entropy, head_with, place


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: {"key": jax.random.key(0)}, "state.key is a random key"),
        (lambda: {"sums": np.zeros(3)}, "state.sums is float64"),
        (lambda: {"means": jnp.zeros(3) / 0}, "state.means is not finite"),
    ],
)
def test_a_state_that_cannot_be_saved(state, message):
    assert_fails(head_with(init=lambda self: state()), "shapes", message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda head: head | {"old": head["bias"]}, "state.old from absent to float32[6]"),
        (lambda head: head | {"bias": head["bias"][None]}, "state.bias from float32[6] to float32[1, 6]"),
        (lambda head: head | {"bias": head["bias"].astype("float16")}, "state.bias from float32[6] to float16[6]"),
    ],
)
def test_a_state_that_changes_its_form(change, message):
    def start_phase(self, head, now, clients):
        return change(head)

    assert_fails(head_with(start_phase=start_phase), "shapes", message, place(start_phase))


def test_uploads_without_the_client_axis():
    def train(self, head, now, clients):
        return head, Head.train(self, head, now, clients)[1]._replace(previous=head)

    assert_fails(head_with(train=train), "shapes", "uploads.previous.bias in the shape [6]", place(train))


def test_params_without_the_client_axis():
    def train(self, head, now, clients):
        clients.minimise("training", Loss(), head, methods.Recipe.of(self.federation.train))

    assert_fails(head_with(train=train), "shapes", "params.bias in the shape [6]", "client axis first")


def test_a_loss_that_is_already_a_mean():
    @methods.pytree
    class Mean(Loss):
        def terms(self, backbone, params, own, batch):
            return {"cross_entropy": cross_entropy(params, batch.query, batch).mean()}, None

    assert_fails(head_with(objective=Mean()), "shapes", "'cross_entropy' the shape []", place(Mean.terms))


def test_an_exception_gives_its_line():
    @methods.pytree
    class Branching(Loss):
        def terms(self, backbone, params, own, batch):
            return super().terms(backbone, params, own, batch) if batch.mask.any() else None

    line = inspect.getsourcelines(Branching.terms)[1] + 1
    assert_fails(head_with(objective=Branching()), "shapes", f"line {line} of {__file__}", "jnp.where")


def test_logits_that_ignore_the_task():
    @methods.pytree
    class AllClasses(Logits):
        def predict(self, backbone, hidden, query, task):
            return self.of(query, None)

    assert_fails(head_with(model=AllClasses), "shapes", "[24, 6], and not [24, 3]", place(AllClasses.predict))


def test_a_personal_predictor_that_is_not_finite():
    def personal_predictor(self, head, now):
        return self.predictor(head | {"bias": methods.Memory("bias")}, now)

    broken = head_with(
        initial_client_memory=lambda self: {"bias": jnp.full(6, jnp.nan)}, personal_predictor=personal_predictor
    )
    assert_fails(broken, "shapes", "logits for task 0 that are not finite")


def test_a_method_that_does_not_learn():
    def commit(self, head, now, uploads):
        return head

    assert_fails(head_with(commit=commit), "learning", "A guess gets 33%", place(commit))


def test_a_counter_on_self():
    def commit(self, head, now, uploads):
        self.rounds = getattr(self, "rounds", 0) + 1
        return jax.tree.map(
            lambda old, new: old + (new - old) / self.rounds, head, Head.commit(self, head, now, uploads)
        )

    assert_fails(head_with(commit=commit), "resuming", "resumes after round 0", "The run changed self.rounds")


def test_a_value_that_only_start_phase_puts_on_self():
    class Anchored(Head):
        def start_phase(self, head, now, clients):
            self.anchor = head
            return head

        def commit(self, head, now, uploads):
            return super().commit(head, now, uploads) | {"bias": self.anchor["bias"]}

    assert_fails(Anchored, "resuming", "AttributeError", "The run changed self.anchor")


def test_unseeded_randomness():
    def commit(self, head, now, uploads):
        return Head.commit(self, head, now, uploads) | {"bias": jnp.asarray(np.random.default_rng().normal(size=6))}

    assert_fails(head_with(commit=commit), "resuming", "different values of state.bias", "federation.key")


def test_a_predictor_that_an_export_cannot_trace():
    def predictor(self, head, now):
        return Head.predictor(self, jax.tree.map(np.asarray, head), now)

    assert_fails(head_with(predictor=predictor), "export", "An export traces init and predictor", __file__)


def test_a_predictor_that_reads_self():
    class Scaled(Head):
        scale = 1.0

        def commit(self, head, now, uploads):
            self.scale += 1
            return super().commit(head, now, uploads)

        def predictor(self, head, now):
            return super().predictor(head | {"weight": self.scale * head["weight"]}, now)

    assert_fails(Scaled, "export", "gets other logits", "self.scale", place(Scaled.predictor))


def test_logits_that_are_centred_over_the_batch():
    @methods.pytree
    class Centred(Logits):
        def predict(self, backbone, hidden, query, task):
            return self.of(query - query.mean(0), task)

    assert_fails(head_with(model=Centred), "batch_independence", "other images of its batch", place(Centred.predict))


@methods.pytree
class BatchMean(Loss):
    def terms(self, backbone, params, own, batch):
        return {"cross_entropy": cross_entropy(params, batch.query - 0.1 * batch.query.mean(0), batch)}, None


@methods.pytree
class UnmaskedWeights(Loss):
    def weights(self, own, labels, mask):
        return {"cross_entropy": jnp.ones(len(labels)) / len(labels)}


@methods.pytree
class WrappedTally(Loss):
    def terms(self, backbone, params, own, batch):
        tally = {"spread": jnp.square(batch.query.sum(0))}
        return super().terms(backbone, params, own, batch)[0], tally


@pytest.mark.parametrize(
    ("objective", "phrases"),
    [
        (BatchMean, ["the update of params.", place(BatchMean.terms), "from that image alone"]),
        (UnmaskedWeights, [place(UnmaskedWeights.weights), "Multiply by `mask`"]),
        (WrappedTally, ["the tally.spread", place(WrappedTally.terms)]),
    ],
)
def test_training_that_counts_padding(objective, phrases):
    assert_fails(head_with(objective=objective()), "padding", "the images that pad a batch", *phrases)


def test_a_fold_that_counts_padding():
    def features(backbone, own, batch):
        return batch.query.sum(0)

    def start_phase(self, head, now, clients):
        clients.sum("features", features, combine=jnp.add)
        return head

    assert_fails(head_with(start_phase=start_phase), "padding", "In 'features'", place(features), "batch.mask is False")


def test_padding_in_a_clients_memory_counts_only_if_a_model_reads_it():
    def features(backbone, own, batch):
        return batch.query.sum(0)[:6]

    class Remembering(Head):
        def initial_client_memory(self):
            return {"sums": jnp.zeros(6)}

        def start_phase(self, head, now, clients):
            clients.sum("features", features, combine=jnp.add, keep="sums")
            return head

    class Reading(Remembering):
        def personal_predictor(self, head, now):
            return self.predictor(head | {"bias": methods.Memory("sums")}, now)

    assert check(Remembering, only="padding") is None
    assert_fails(Reading, "padding", "In 'features'", place(features))


def test_a_masked_mean_still_depends_on_the_micro_batch():
    @methods.pytree
    class MaskedMean(Loss):
        def terms(self, backbone, params, own, batch):
            mean = batch.mask @ batch.query / jnp.maximum(batch.mask.sum(), 1)
            return {"cross_entropy": cross_entropy(params, batch.query - mean, batch)}, None

    method = head_with(objective=MaskedMean())
    assert check(method, only="padding") is None
    assert_fails(method, "micro_batches", "the size of a micro-batch", place(MaskedMean.terms))


def test_rows_that_are_read_but_not_sent():
    @methods.pytree
    class Shifted(Loss):
        shifts: jax.Array

        def terms(self, backbone, params, own, batch):
            return {"cross_entropy": cross_entropy(params, batch.query + self.shifts.sum(0), batch)}, None

    def train(self, head, now, clients):
        objective = Shifted(methods.Rows(jnp.full((4, 32), 0.1), np.eye(4, dtype=bool)))
        return head, methods.train_copies(objective, head, self.federation, now, clients)[0]

    assert_fails(head_with(train=train), "rows", "rows that client 0 is not sent", place(train))


def _products(table, backbone, own, batch):
    return table @ (batch.mask @ batch.query)


def test_results_for_rows_that_were_not_sent_count_only_if_the_server_uses_them():
    def using(used):
        def start_phase(self, head, now, clients):
            table = methods.Rows(head["weight"], np.arange(6) < 3)
            products = clients.sum("products", jax.tree_util.Partial(_products, table)).sum(0)
            return head | {"bias": head["bias"] + 1e-3 * products * (np.arange(6) < used)}

        return head_with(start_phase=start_phase)

    assert check(using(3), only="rows") is None
    assert_fails(using(4), "rows", "In 'products'", "is not sent")


def test_a_plain_mean_over_clients():
    def commit(self, head, now, uploads):
        return jax.tree.map(lambda leaf: leaf.mean(0), uploads.prompts)

    assert_fails(head_with(commit=commit), "empty_client", "which has no images, changes the logits", place(commit))


def test_a_division_by_an_empty_clients_images():
    def commit(self, head, now, uploads):
        each = uploads.updates["bias"] / uploads.images[:, None]
        return Head.commit(self, head, now, uploads) | {"bias": head["bias"] + each.sum(0)}

    assert_fails(head_with(commit=commit), "empty_client", "state.bias is not finite", place(commit))


def test_the_answer_of_a_client_that_dropped_out():
    def train(self, head, now, clients):
        uploads = Head.train(self, head, now, clients)[1]
        return methods.store_shared(head, uploads), uploads

    eager = head_with(train=train, commit=lambda self, head, now, uploads: head)
    assert_fails(eager, "dropout", "dropped out reaches state.bias", "clients.answered", place(train))


def test_the_first_clients_row_taken_for_everyones():
    def commit(self, head, now, uploads):
        return jax.tree.map(lambda leaf: leaf[0], uploads.prompts)

    method = head_with(aggregator=c2.aggregation.fedavg(), commit=commit)
    assert_fails(method, "dropout", "the work of the others is lost too", place(commit))
