from dataclasses import replace

import jax
import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.runner.engine import Engine
from tests.toys import assert_agree, assert_identical, clients_of, play, simulate, toy_config


def test_without_its_two_parts_c2prompt_is_powder():
    plain = play(simulate(toy_config(method__lcdc=False, method__cpa=False)), 4).method
    powder = play(simulate(toy_config("powder")), 4).method
    assert_identical({name: getattr(plain, name) for name in vars(powder)}, vars(powder))


@pytest.mark.parametrize("part", ["lcdc", "cpa"])
def test_each_part_changes_the_prompts(part):
    pools = [play(simulate(toy_config(**{f"method__{part}": on})), 1).method.pool["P"] for on in (True, False)]
    assert np.abs(pools[0] - pools[1]).max() > 1e-3


def test_global_distributions_are_those_of_all_tasks_images():
    simulation = simulate(toy_config())
    state, data, backbone = play(simulation, 3).method, simulation.experiment.data, simulation.frozen.backbone
    rows = np.concatenate([task.all_train for task in data.plan.tasks if task.first_phase < 2])
    features = np.asarray(backbone.finish(backbone.embed(data.store.load(rows, data.centre, (12, 12)) / 255), 0), float)
    for label in np.unique(data.catalogue.labels[rows]):
        members = features[data.catalogue.labels[rows] == label]
        assert_agree([part[label] for part in state.class_moments], [members.mean(0), members.var(0), len(members)])


def test_compensation_lowers_its_loss_on_real_images(pretrained):
    pretrained("facebook/dinov2-small", 28)
    config = toy_config(
        backbone__name="facebook/dinov2-small", backbone__image_size=28, scenario__clients=1, scenario__phases=1
    )
    simulation, journal = simulate(config), Journal()
    simulation.server.change_phase(simulation.init(), simulation.backend(journal), journal)
    by_epoch = np.reshape(journal.losses[0]["compensation"], (5, -1)).mean(1)
    assert by_epoch[-1] < 0.9 * by_epoch[0]


def test_compensation_never_reaches_a_test_image():
    simulation = simulate(toy_config())
    state = play(simulation, 2)
    poisoned = state._replace(clients={"compensation": state.clients["compensation"] * np.nan})
    assert np.abs(state.clients["compensation"]).max() > 0
    assert simulation.evaluate(poisoned) == simulation.evaluate(state)


def test_ended_slots_and_heads_stay_as_they_were():
    simulation = simulate(toy_config())
    before = play(simulation, 2)
    after, _ = simulation.round(before)
    ended = simulation.timeline.last_phases == 0
    assert ended.any()
    assert_identical(
        *(jax.tree.map(lambda leaf: leaf[ended], (s.method.pool, s.method.heads)) for s in (before, after))
    )


def test_a_users_aggregator_takes_the_place_of_cpa():
    def paper_rule(uploads):
        clients, blocks, components, _ = uploads.histograms.shape
        rows = uploads.histograms / jax.numpy.maximum(uploads.class_counts, 1)[:, None, None]
        rows = rows / jax.numpy.linalg.norm(rows, axis=-1, keepdims=True)

        def mix_block(rows, slots):
            weights = c2.aggregation.class_aware_weights(rows.reshape(clients * components, -1), 0.1)
            flat = jax.tree.map(lambda leaf: leaf.reshape(clients * components, -1), slots)
            return jax.tree.map(lambda new, old: new.reshape(old.shape), c2.aggregation.mix(weights, flat), slots)

        assert (clients, blocks, components) == (3, 2, 10)
        return jax.vmap(mix_block, in_axes=1, out_axes=1)(rows, uploads.prompts)

    assert_agree(play(simulate(toy_config(), paper_rule), 1).method.pool, play(simulate(toy_config()), 1).method.pool)
    kept = play(simulate(toy_config(), lambda uploads: uploads.prompts), 2).method
    assert_identical(kept, play(simulate(toy_config(method__cpa=False)), 2).method)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda uploads: uploads.prompts["P"], "must return the shapes of uploads.prompts"),
        (lambda uploads: jax.tree.map(lambda leaf: leaf.mean(0), uploads.prompts), "must return the shapes"),
        (lambda uploads: uploads.prompts if uploads.round else uploads.previous, "It is jitted"),
        (lambda uploads: uploads.loss, r"on line \d+ of .*test_methods.py.*\n.*losses.*images"),
        ("fedavg", "must be a function"),
    ],
)
def test_a_wrong_aggregator_is_refused_before_training(rule, message, tmp_path):
    with pytest.raises(c2.C2PromptError, match=message):
        c2.run(toy_config(), tmp_path / "run", rule)
    assert not (tmp_path / "run").exists()


def test_traffic_of_a_round():
    simulation = simulate(toy_config("powder"))
    sent = simulation.round(play(simulation, 1))[1].summary
    slot, head = 2 * 10 * (2 + 8) * 32 * 4, 4 * 33 * 4
    mixed_slots, mixture, distillation_weight = 3 * slot, 3 * 3 * 4, 4  # A mixture has three numbers for each slot.
    assert sent["bytes_up"] == 3 * (slot + head)
    assert sent["bytes_down"] == 3 * (slot + head + mixed_slots + mixture + distillation_weight)


def test_the_released_variant_follows_its_schedules():
    simulation = simulate(toy_config("c2prompt_released", method__top_tasks=1))
    first, log = simulation.round(simulation.init())
    second, _ = simulation.round(first)
    flatter = np.asarray(first.method.relations)[:3, :3] ** 0.95
    assert_agree(second.method.relations[:3, :3], flatter / flatter.sum(1, keepdims=True))
    assert {len(entry["loss"]) for entry in log.losses if entry["purpose"] == "compensation"} == {20}
    assert [simulation.server.method.selection(simulation.timeline.round(number)) for number in (0, 2, 5)] == [
        (1, 3),
        (2, 3),
        (3, 3),
    ]
    assert not log.summary["diagnostics"]


def test_a_task_may_have_several_clients():
    experiment = simulate(toy_config("powder")).experiment
    task = experiment.data.plan.tasks[0]
    shared = replace(task, train={0: task.all_train[:9], 2: task.all_train[9:]}, last_phase=0)
    data = replace(experiment.data, plan=replace(experiment.data.plan, tasks=(shared,), phases=1))
    simulation, now = Engine(replace(experiment, data=data)), data.timeline.round(0)
    method = simulation.server.method
    clients = clients_of(simulation, simulation.init())
    state = method.start_phase(method.init(), now, clients)
    state, uploads = method.train(state, now, clients)
    state = method.commit(state, now, uploads)
    assert now.class_counts.tolist() == [[7, 2, 0, 0], [0, 0, 0, 0], [0, 5, 7, 7]]
    assert_agree(state.heads["weight"][0], np.einsum("ky,kyd->yd", now.class_counts / 7, uploads.heads["weight"]))
    assert_identical(state.pool["P"], uploads.prompts["P"][[0, 2]])
