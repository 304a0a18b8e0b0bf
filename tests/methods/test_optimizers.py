"""`train.*`'s optimisers, against PyTorch's on the same batches."""

import json
import math

import numpy as np
import optax
import pytest

import c2prompt_jax as c2
from c2prompt_jax.backends.vmap.batches import draw_schedule
from tests.colours import colour_config, colours
from tests.probes import engine_of, images_of
from tests.toys import assert_agree, assert_identical, play, play_for_updates


def second_round(**changes):
    engine = engine_of(**{f"train__{name}": value for name, value in changes.items()}, runtime__client_chunk=3)
    return engine, engine.round(play(engine, 1))[1].uploads


@pytest.mark.parametrize(
    ("changes", "kind", "options"),
    [
        ({"optimizer": "adamw"}, "AdamW", {}),
        (
            {"optimizer": "AdamW", "weight_decay": 2, "momentum": 0.5},
            "AdamW",
            {"weight_decay": 2, "betas": (0.5, 0.999)},
        ),
        ({"weight_decay": 0.5, "schedule": "cosine"}, "Adam", {"weight_decay": 0.5}),
        (
            {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.3, "clip_norm": 0.2},
            "SGD",
            {"momentum": 0.9, "weight_decay": 0.3},
        ),
        ({"optimizer": "sgd", "schedule": "cosine", "warmup": 0.7}, "SGD", {}),
        ({"optimizer": optax.sgd(0.02, 0.8, nesterov=True)}, "SGD", {"momentum": 0.8, "nesterov": True}),
        ({"optimizer": optax.adamax, "warmup": 0.6}, "Adamax", {}),
    ],
)
def test_a_round_agrees_with_pytorch(changes, kind, options):
    torch = pytest.importorskip("torch")
    engine, uploads = second_round(**changes)
    warmup = changes.get("warmup", 0)
    for client in range(3):
        _, queries, labels = images_of(engine, client)
        start = {name: torch.tensor(np.asarray(leaf[client], float)) for name, leaf in uploads.previous.items()}
        head = {name: leaf.clone().requires_grad_() for name, leaf in start.items()}
        optimiser = getattr(torch.optim, kind)(head.values(), 0.02, **options)
        steps = draw_schedule(
            (0, "training", 1, client), np.ones((len(labels), 2)), engine.federation.train, 7, 6
        ).positions
        for step, positions in enumerate(steps):
            done, batch = (len(steps) + step) / (2 * len(steps)), positions[positions >= 0]
            decay = (1 + math.cos(math.pi * (done - warmup) / (1 - warmup))) / 2 if "schedule" in changes else 1
            optimiser.param_groups[0]["lr"] = 0.02 * (done / warmup if done < warmup else decay)
            optimiser.zero_grad()
            logits = torch.tensor(queries[batch]) @ head["weight"].T + head["bias"]
            mask = torch.tensor(engine.federation.class_mask[0])
            torch.nn.functional.cross_entropy(logits.masked_fill(~mask, -1e30), torch.tensor(labels[batch])).backward()
            torch.nn.utils.clip_grad_norm_(head.values(), changes.get("clip_norm", math.inf))
            optimiser.step()
        assert_agree(uploads.updates["weight"][client], (head["weight"] - start["weight"]).detach().numpy(), 1e-3)


@pytest.mark.parametrize(
    ("changes", "epsilon"),
    [({}, 1e-3), ({"method__adam_epsilon": 0.1, "train__optimizer": "adamw", "train__weight_decay": 0}, 0.1)],
)
def test_fedweits_adam_takes_small_steps_for_small_gradients(changes, epsilon):
    """Adam's first step is the rate times g / (|g| + ε), and that of SGD gives g."""

    def first_step(**changes):
        engine = engine_of("fedweit", train__epochs=1, train__batch_size=64, **changes)
        return np.asarray(play_for_updates(engine, 1)[1][0]["head"]["weight"]) / 0.02

    descent = first_step(train__optimizer="sgd")
    assert_agree(first_step(**changes), descent / (abs(descent) + epsilon), 2e-3)


def test_a_run_with_a_transformation_is_stored_by_its_fingerprint(tmp_path):
    def run(optimizer):
        return c2.run(
            colour_config("linear", train__optimizer=optimizer, runtime__keep_rounds=1), tmp_path, data=colours()
        )

    result = run(optax.lion(0.01))
    assert json.loads((tmp_path / "results.json").read_text())["config"]["train"]["optimizer"].startswith("own-")
    assert run(optax.lion(0.01)).report == result.report
    with pytest.raises(c2.C2PromptError, match=r"train\.optimizer is 'own-"):
        run(optax.lion(0.02))
    with pytest.raises(c2.C2PromptError, match="only the fingerprint"):
        c2.fork(tmp_path, 1, data=colours())
    images = colours().images[:3]
    assert_identical(c2.load(c2.export(tmp_path, tmp_path / "model")).logits(images), c2.load(tmp_path).logits(images))
    assert ",linear," in c2.report(tmp_path).tables("csv")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train__optimizer": optax.sgd(1.0), "train__schedule": "cosine"}, "train.schedule cannot change your own"),
        ({"train__optimizer": optax.sgd, "train__momentum": 0.9}, "train.momentum cannot change your own"),
        ({"train__optimizer": lambda: 3}, "It raised TypeError"),
        ({"train__optimizer": abs}, "It gave a float"),
        ({"train__optimizer": "adamv"}, "Did you mean adam"),
        ({"train__warmup": 1}, "train.warmup must be a fraction"),
    ],
)
def test_a_mistake_is_explained(changes, message):
    with pytest.raises(c2.C2PromptError, match=message):
        c2.run(colour_config("linear", **changes), data=colours())
