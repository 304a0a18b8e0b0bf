"""Each of the clients' operations, against NumPy on their images."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax import methods
from tests.probes import clients_of, engine_of, images_of
from tests.toys import assert_agree, assert_identical

LAYOUTS = [{"runtime__micro_batch": 5, "runtime__client_chunk": 2}, {"runtime__keep_gb": 0}]


@pytest.fixture(scope="module", params=LAYOUTS, ids=["kept", "streamed"])
def engine(request):
    return engine_of(**request.param)


@jax.jit
def careless(backbone, own, batch):
    """Only one of these looks at the mask."""
    return {
        "queries": batch.query.sum(0),
        "images": jnp.ones_like(batch.labels).sum(),
        "masked": batch.membership.sum(0),
    }


def test_a_sum_that_ignores_the_mask_counts_no_padding(engine):
    clients = clients_of(engine)[0]
    found, queries = clients.sum("sum", careless), [images_of(engine, client)[1] for client in range(3)]
    assert any(len(each) % 5 for each in queries)
    assert_agree(found["queries"], np.array([each.sum(0) for each in queries]))
    assert found["images"].tolist() == found["masked"].sum(1).tolist() == [len(each) for each in queries]
    assert_agree(clients.pool("pool", careless)["queries"], np.concatenate(queries).sum(0))


@methods.pytree
class CarelessTally(methods.Objective):
    def terms(self, backbone, params, own, batch):
        return {"error": jnp.square(batch.query @ params)}, careless(backbone, own, batch)


def test_a_tally_that_ignores_the_mask_counts_no_padding(engine):
    tally = (
        clients_of(engine)[0]
        .minimise("fit", CarelessTally(), np.zeros((3, 32), "f"), methods.Recipe("sgd", 1, 2))
        .tally
    )
    assert_agree(tally["queries"], np.array([2 * images_of(engine, client)[1].sum(0) for client in range(3)]))
    assert tally["images"].tolist() == tally["masked"].sum(1).tolist()


def per_batch(backbone, own, batch):
    return jnp.ones(())


def test_a_constant_of_each_batch_is_not_taken_for_padding():
    engine = engine_of(runtime__keep_gb=0)
    batches = [-(-len(images_of(engine, client)[1]) // 7) for client in range(3)]
    assert clients_of(engine)[0].sum("count", per_batch).tolist() == batches


@methods.pytree
class CountingSteps(methods.Objective):
    """It also compares a batch's examples with each other, and lengthens the batch, as older methods do."""

    def terms(self, backbone, params, own, batch):
        doubled = batch._replace(**{name: jnp.concatenate([getattr(batch, name)] * 2) for name in batch._fields[:5]})
        assert doubled.membership.shape == doubled.each(lambda one: one.membership[0]).shape
        return {"nearest": params * jax.lax.top_k(batch.query @ batch.query.T, 2)[0][:, 1]}, batch.mask[0] * 0 + 1


def test_a_padded_step_adds_nothing_to_the_tally():
    engine = engine_of(runtime__client_chunk=3)
    steps = [2 * -(-len(images_of(engine, client)[1]) // 7) for client in range(3)]
    trained = clients_of(engine)[0].minimise("count", CountingSteps(), np.zeros(3, "f"), methods.Recipe("sgd", 1, 2))
    assert trained.tally.tolist() == steps != [max(steps)] * 3


def least_square(backbone, own, batch):
    return jnp.square(batch.query).min(0) + 1


def test_a_fold_starts_from_its_first_batch(engine):
    found = clients_of(engine)[0].sum("least", least_square, who=np.array([True, False, True]), combine=jnp.minimum)
    least = [np.square(images_of(engine, client)[1]).min(0) + 1 for client in (0, 2)]
    assert_agree(found, np.array([least[0], np.zeros(32), least[1]]))


def seen(backbone, own, batch):
    return batch.query, batch.real_labels, batch.labelled, batch.membership.sum(1)


def test_a_map_keeps_each_clients_order_and_labels_can_be_withheld(engine):
    (queries, labels, labelled, members), mask = (
        clients_of(engine)[0].without_labels(np.arange(3) == 1).map("map", seen)
    )
    for client in range(3):
        _, expected, classes = images_of(engine, client)
        assert_agree(queries[client][mask[client]], expected)
        assert labels[client][mask[client]].tolist() == (classes * (client != 1)).tolist()
        assert labelled[client].sum() == members[client].sum() == len(classes) * (client != 1)


@methods.pytree
class Drawing(methods.Objective):
    """The tally has each step's draws, and how each image's further views differ from its first."""

    def terms(self, backbone, params, own, batch):
        at_step, draws = jax.nn.one_hot(batch.step, 40), jax.vmap(jax.random.uniform)(batch.keys)
        differences = jnp.abs(batch.views - batch.pixels[:, None]).mean((2, 3, 4))
        brightness = jnp.abs(batch.views.mean((2, 3)) - batch.pixels.mean((1, 2))[:, None]).max((1, 2))
        return {"nothing": params * draws}, {
            "images": at_step * batch.mask.sum(),
            "of the step": at_step * jax.random.uniform(batch.key) * batch.mask.sum(),
            "of the images": at_step * (draws * batch.mask).sum(),
            "differences": batch.mask @ differences,
            "of another colour": (batch.mask * (brightness > 0.25)).sum(),
        }


def test_keys_steps_and_views_do_not_depend_on_the_layout():
    def tally(layout, number=0):
        clients = clients_of(engine_of(train__augment="crop", **layout), number)[0]
        return clients.minimise("draw", Drawing(), np.zeros(3, "f"), methods.Recipe("sgd", 1, 9), views=2).tally

    first, second = map(tally, LAYOUTS)
    assert_agree(first, second)
    assert (first["images"][:, 17] > 0).any(), "The steps must go on into a second segment."
    for name in ("of the step", "of the images"):
        rounds = np.array([first[name], tally(LAYOUTS[1], 1)[name]])
        draws = (rounds / first["images"].clip(1))[:, first["images"] > 0].ravel()
        assert len(np.unique(draws)) == len(draws) and 0.4 < draws.mean() < 0.6
    assert (first["differences"] > 0).all() and len(np.unique(first["differences"])) == 6
    assert not first["of another colour"].any()


def add_to_entry(entry, result):
    return entry + result["queries"], result["images"]


def scaled_count(backbone, own, batch):
    return own[0] * batch.mask.sum()


def test_memory_is_written_and_read_only_by_those_who_take_part(engine):
    before = {"total": np.ones((3, 32), "f"), "copy": np.zeros((3, 32), "f")}
    (clients, memory), who = clients_of(engine, memory=before), np.array([True, False, True])
    counts = clients.sum("sum", careless, who=who, keep=methods.Keep("total", add_to_entry))
    expected = np.array([1 + who[client] * images_of(engine, client)[1].sum(0) for client in range(3)])
    assert_agree(memory.entries["total"], expected)
    assert clients.answered.tolist() == who.tolist() and (before["total"] == 1).all()
    given = methods.Keep("copy", lambda entry, result, own: (entry, own + entry[0] + 1), own=np.arange(3.0))
    assert clients.sum("sum", careless, who=who, keep=given).tolist() == [1, 0, 3]
    clients.remember("copy", methods.Memory("total"))
    assert_identical(memory.entries["copy"], memory.entries["total"])
    assert_agree(clients.sum("read", scaled_count, methods.Memory("copy"), who), expected[:, 0] * counts)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda clients: clients.sum("a", scaled_count, methods.Memory("totl")), "Did you mean total"),
        (lambda clients: clients.sum("a", careless, keep="total"), "'total' of a client's memory has the shapes"),
        (
            lambda clients: clients.minimise(
                "a",
                CarelessTally(),
                methods.Memory("total"),
                methods.Recipe("sgd", 1, 1),
                keep=methods.Keep("total", lambda *both: (both[0], 0)),
            ),
            "must give the new entry and a Trained",
        ),
        (lambda clients: clients.send(methods.Memory("total")), "differs between clients"),
        (lambda clients: clients.map("a", careless), "a result for each image"),
        (lambda clients: clients.minimise("a", CarelessTally(), 0, methods.Recipe("adm", 1, 1)), "Did you mean adam"),
    ],
)
def test_a_mistake_is_explained(engine, mistake, message):
    with pytest.raises(c2.C2PromptError, match=message):
        mistake(clients_of(engine, memory={"total": np.ones((3, 32), "f")})[0])
