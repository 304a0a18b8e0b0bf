"""The class-incremental and domain scenarios, and the folders that the second reads."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.backbone.random import random_architecture
from c2prompt_jax.backends.vmap import planner
from c2prompt_jax.config import resolve
from c2prompt_jax.data.catalogue import Catalogue
from c2prompt_jax.runner.preparation import prepare_data
from c2prompt_jax.scenarios import class_incremental, domains
from tests.colours import DOMAINS, colour_config, colours
from tests.pictures import archived, encoded, picture, write_files


def catalogue_of(classes, train, test, domain_names=None):
    labels = np.tile(np.repeat(np.arange(classes), train + test), len(domain_names or "1"))
    splits = (np.arange(len(labels)) % (train + test) >= train).astype(int)
    named = domain_names and np.repeat(domain_names, classes * (train + test))
    return Catalogue(tuple(map(str, range(classes))), labels, splits, domains=named)


@pytest.mark.parametrize("beta", [0.5, 0.05])
def test_the_papers_plan_uses_every_image_once(beta):
    catalogue = catalogue_of(100, 500, 100)
    plan = class_incremental.plan(class_incremental.Settings(beta=beta), catalogue, seed=3)
    assert [task.classes for task in plan.tasks] == [tuple(range(start, start + 10)) for start in range(0, 100, 10)]
    assert sorted(np.concatenate([h.rows for h in plan.holdings])) == np.flatnonzero(catalogue.splits == 0).tolist()
    assert all(set(catalogue.labels[h.rows]) <= set(plan.tasks[h.task].classes) for h in plan.holdings)
    assert (len(plan.holdings), plan.rounds, {len(task.test) for task in plan.tasks}) == (100, 50, {1000})
    assert min(len(holding.rows) for holding in plan.holdings) >= 6


@pytest.mark.parametrize("devices", [1, 2, 4, 8])
@pytest.mark.parametrize(("classes", "train"), [(100, 500), (200, 120)])
def test_padding_stays_under_a_quarter_at_the_strongest_skew(classes, train, devices, monkeypatch):
    """Idle lanes, idle devices and the unused places of partial batches, on accelerators with room for every client."""
    monkeypatch.setattr(planner.jax, "devices", lambda: [SimpleNamespace(process_index=0)] * devices)
    monkeypatch.setattr(
        planner.Devices, "of", lambda listed, rows: SimpleNamespace(rows=rows, mesh=SimpleNamespace(size=len(listed)))
    )
    settings = resolve(c2.get_config("cifar100_fcil").to_dict() | {"runtime": {"memory_gb": 140}})
    for seed in range(5):
        plan = class_incremental.plan(class_incremental.Settings(beta=0.05), catalogue_of(classes, train, 1), seed)
        work = planner.Workload(plan, settings.train, random_architecture("random:vit_b16", 224), (224, 224), 4, 3, 10)
        chosen, places = planner.choose_execution(work, settings.runtime, "tpu"), 0
        for task in plan.tasks:
            steps = [math.ceil(len(task.train[client]) / 16) for client in range(10)]
            queues = [sorted(steps[row :: chosen.devices.rows], reverse=True) for row in range(chosen.devices.rows)]
            for start in range(0, len(queues[0]), chosen.lanes):
                longest = max(queue[start] for queue in queues if queue[start:])
                places += longest * len(queues) * chosen.lanes * chosen.micro_batch * chosen.micro_batches
        assert places < 1.25 * classes * train


def test_a_client_without_images_is_harmless():
    config = colour_config("linear", scenario__clients=9, scenario__beta=1e-4)
    report = c2.run(config, data=colours()).report
    assert all(len(task["clients"]) <= 3 for task in report["tasks"])
    assert {"acc": None, "fgt": None} in report["client_metrics"]
    assert report["metrics"]["defined"]["avg"] == np.mean(report["accuracy"][-1]) > 50


def test_an_impossible_partition_names_config_fields():
    with pytest.raises(c2.C2PromptError, match=r"It works with scenario.min_images=\d+ or scenario.clients="):
        c2.run(colour_config("ncm", scenario__min_images=13), data=colours())


def test_domains_arrive_in_turn_at_groups_of_clients():
    catalogue = catalogue_of(3, 12, 2, ["a", "b", "c", "d", "Real World"])
    settings = domains.Settings(clients=5, order=("c", "A", "d", "b"), held_out="real_world")
    plan = domains.plan(settings, catalogue, seed=0)
    outline = [(task.name, task.first_phase, task.last_phase, sorted(task.train)) for task in plan.tasks]
    assert outline == [("c", 0, 0, [0, 2, 4]), ("a", 0, 1, [1, 3]), ("d", 1, 2, [0, 2, 4]), ("b", 2, 2, [1, 3])]
    for task in plan.tasks:
        assert set(catalogue.domains[np.concatenate([task.all_train, task.test])]) == {task.name}
        assert len(set(task.all_train)) == len(task.all_train) == 36
    assert sorted(plan.held_out) == np.flatnonzero(catalogue.domains == "Real World").tolist()


def test_a_domain_run_reports_each_client_and_the_held_out_domain(tmp_path):
    data = colours()
    report = c2.run(colour_config("linear", "domains", train__epochs=1), tmp_path, data=data).report
    (first, second, _), last = report["accuracy"]
    assert report["metrics"]["defined"]["acc"] == pytest.approx(np.mean(last))
    assert report["metrics"]["defined"]["fgt"] == pytest.approx(first - last[0])
    assert report["client_metrics"][0] == pytest.approx({"acc": (last[0] + last[2]) / 2, "fgt": first - last[0]})
    assert (report["client_metrics"][1], second is None) == ({"acc": last[1], "fgt": None}, False)
    unseen = data.domains == "dots"
    hits = c2.load(tmp_path).predict(data.images[unseen]) == data.labels[unseen]
    assert (report["held_out"]["name"], report["held_out"]["accuracy"][-1]) == (
        "dots",
        pytest.approx(100 * hits.mean()),
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scenario__held_out": "dot"}, "Did you mean dots?"),
        ({"scenario__order": "rows,dots"}, "not the held-out one"),
        ({"scenario__order": "rows,ROWS"}, "each domain once"),
        ({"scenario__order": "rows"}, "each group needs a domain"),
        ({"scenario__groups": 4}, "only 3 clients"),
    ],
)
def test_bad_domain_settings_are_named(changes, message):
    with pytest.raises(c2.C2PromptError, match=message):
        c2.run(colour_config("ncm", "domains", **changes), data=colours())


def domain_files(pattern):
    return {
        pattern.format(domain=domain, label=f"class {label}", split="test" if index == 4 else "train", index=index): (
            encoded(picture(label, 5 * position + index))
        )
        for position, domain in enumerate(DOMAINS)
        for label in range(3)
        for index in range(5)
    }


def read_domains(path, **changes):
    config = colour_config("ncm", "domains", data__name="domain_folders", data__path=str(path), **changes)
    return prepare_data(resolve(config))


def test_domain_folders_as_people_have_them(tmp_path):
    files = domain_files("{domain}/{label}/{index}.png")
    clean = read_domains(write_files(tmp_path / "clean", files))
    assert (clean.catalogue.class_names, set(clean.catalogue.domains)) == (
        ("class 0", "class 1", "class 2"),
        {*DOMAINS},
    )
    messy = {f"PACS/kfold/{name.replace('rows/class', 'rows/Class')}": content for name, content in files.items()}
    messy |= {"PACS/README.txt": b"", "PACS/kfold/rows/.DS_Store": b"", "PACS/kfold/rows/cover.png": files.popitem()[1]}
    write_files(tmp_path, {"messy.zip": archived(messy, "zip")})
    assert read_domains(tmp_path / "messy.zip").fingerprint == clean.fingerprint
    assert set(read_domains(tmp_path / "clean", data__domains="Rows,dots,plain").catalogue.domains) == {
        "rows",
        "dots",
        "plain",
    }

    above, below = (
        read_domains(write_files(tmp_path / str(len(pattern)), domain_files(pattern)))
        for pattern in ("{split}/{domain}/{label}/{index}.png", "{domain}/{split}/{label}/image{index}.png")
    )
    assert above.fingerprint == below.fingerprint
    assert [len(task.test) for task in above.plan.tasks] == [3, 3, 3]


def test_folders_without_domains_are_refused(tmp_path):
    write_files(tmp_path, domain_files("{label}/{domain}{index}.png"))
    with pytest.raises(c2.C2PromptError, match=r"For <class>/<image>, set data\.name=folder"):
        read_domains(tmp_path)
    with pytest.raises(c2.C2PromptError, match="<domain>/<class>/<image>"):
        prepare_data(resolve(colour_config("ncm", "domains", data__path=str(tmp_path))))


def test_domainnet_in_the_domain_scenario(tmp_path):
    files = {}
    for position, domain in enumerate(("clipart", "real", "sketch")):
        for split, indices in ("train", range(4)), ("test", range(4, 6)):
            listed = {
                f"{domain}/c{label}/{index}.jpg": (label, 6 * position + index)
                for label in range(3)
                for index in indices
            }
            files |= {name: encoded(picture(*which), "JPEG") for name, which in listed.items()}
            files[f"{domain}_{split}.txt"] = "".join(f"{name} {which[0]}\n" for name, which in listed.items()).encode()
    path = str(write_files(tmp_path, files))
    report = c2.run(
        colour_config("ncm", "domains", data__name="domainnet", data__path=path, scenario__held_out="sketch")
    ).report
    assert ({task["name"] for task in report["tasks"]}, report["held_out"]["images"]) == ({"clipart", "real"}, 18)


def test_pacs_small_runs_on_pacs(assets, tmp_path, capsys):
    flags = f"--config.data.path={assets / 'data/pacs'}", "--config.backbone.name=random:tiny", f"--workdir={tmp_path}"
    assert cli.main(["--config=pacs_small:ncm", *flags]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("ACC", "FGT", "Client 3, on its own domains", "held-out images, of sketch"))
