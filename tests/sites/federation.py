"""Sites with folders of images, a table of the same images for a simulation, and a grid that calls the `ClientApp`."""

import copy
import csv
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import c2prompt_jax as c2
from c2prompt_jax.base.names import split_method
from c2prompt_jax.config import configured
from tests.colours import COLOURS

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
pytest.importorskip("flwr")

from flwr.app import Context, Error, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from c2prompt_jax.backends.flower.link import FlowerLink
from c2prompt_jax.deployment.options import run_options, server_settings
from c2prompt_jax.deployment.server import serve

APP = Path(__file__).parent
NAMES = ("red", "green", "blue", "cyan", "magenta", "yellow")
# By site and phase, its classes. Site c goes on with its first task.
SITES = {"a": {0: (0, 1, 2), 1: (3, 4)}, "b": {0: (1, 2), 1: (3, 4, 5)}, "c": {0: (0, 2)}}
ALIKE = {site: {0: (0, 1, 2), 1: (3, 4, 5)} for site in "abc"}


def write_sites(folder, sites=SITES, unlabelled=None):
    """Writes SITE/phase-N/SPLIT/CLASS/, and the table that gives a simulation the same images."""
    for site, phases in sites.items():
        for phase, labels in phases.items():
            for label in labels:
                random = np.random.default_rng([ord(site[0]), phase, label])
                for split, count in {"train": random.integers(3, 7), "test": 3}.items():
                    name = "" if site == unlabelled and split == "train" else NAMES[label]
                    (place := folder / site / f"phase-{phase}" / split / name).mkdir(parents=True, exist_ok=True)
                    for index in range(count):
                        pixels = 70 * COLOURS[label] + random.integers(0, 180, (8, 8, 3))
                        Image.fromarray(pixels.astype(np.uint8)).save(place / f"{label}-{index}.png")
    with (folder / "table.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "client", "phase", "split", "label"])
        for path in sorted(each.relative_to(folder) for each in folder.glob("*/phase-*/**/*.png")):
            site, phase, split, *label, _ = path.parts
            table.writerow([path, site, phase.removeprefix("phase-"), split, "".join(label)])
    return folder


def simulate(images, workdir, config="config.py:c2prompt", fields=None):
    name, method = split_method(config)
    return c2.run(
        configured(str(APP / name), method, {"data.path": str(images / "table.csv"), **(fields or {})}), workdir
    )


class Sites:
    """Stands for Flower's grid. Each message goes to the real `ClientApp`, as a copy and with nothing kept in memory.

    Attributes:
        meddle: If set, is given a site, its message and a function that answers it, and returns the reply or None.
        messages: Each site's name, a message to it and its reply.
    """

    def __init__(self, images, memory, names=None):
        self.images, self.memory, self.meddle, self.messages = images, memory, None, []
        self.nodes, self.node_config, self._replies, self._run_config, self._states = {}, {}, {}, {}, {}
        for name in names or sorted(each.name for each in images.iterdir() if each.is_dir()):
            self.connect(name)

    def connect(self, name):
        """Under a new number, as a SuperNode without a key is."""
        self.disconnect(name)
        self._states[node := 100 + len(self._states)] = RecordDict()
        self.nodes[node] = name

    def disconnect(self, name):
        self.nodes = {node: other for node, other in self.nodes.items() if other != name}

    def run(self, workdir, config="config.py:c2prompt", fields=None, **options):
        changes = " ".join(f"{name}={value}" for name, value in (fields or {}).items())
        self._run_config = {"config": config, "workdir": str(workdir), "sites": len(self.nodes), "set": changes}
        self._run_config |= {"timeout": 0.3} | options
        TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = 7, 8, 1
        parsed = run_options(self._run_config)
        link = FlowerLink(self, Context(7, 1, {}, RecordDict(), self._run_config), parsed.timeout)
        return serve(link, server_settings(APP, parsed), parsed)

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        (message,), identity = messages, f"message {len(self.messages)}"
        message.metadata.__dict__["_message_id"], message.metadata.ttl = identity, 3600
        node = message.metadata.dst_node_id
        name, sent = self.nodes.get(node), copy.deepcopy(message)

        def answer():
            return self._answer(node, name, copy.deepcopy(sent))

        reply = name and (self.meddle(name, sent, answer) if self.meddle else answer())
        self.messages.append((name, sent, reply))
        self._replies[identity] = reply
        return [identity]

    def pull_messages(self, identities):
        return [reply for each in identities if (reply := self._replies.pop(each, None))]

    def _answer(self, node, name, message):
        paths = {"data": str(self.images / name), "folder": str(self.memory / name), "set": "runtime.quiet=true"}
        context = Context(7, node, paths | self.node_config.get(name, {}), self._states[node], self._run_config)
        return c2.flower_apps(APP).client(message, context)


def refusal(message):
    return Message(Error(1, "it was switched off"), reply_to=message)


def server_state(workdir):
    """The floating-point arrays of the last checkpoint's state."""
    from c2prompt_jax.runner.stored_model import _open

    stored = _open(workdir, None)
    return stored.state.method, stored.mode.method.init()


def assert_same_training(found, expected, tolerance=1e-3):
    """Compares the changes of the servers' states since `init`, since what has not moved agrees in any case."""
    (mine, start), (theirs, _) = server_state(found), server_state(expected)
    for (path, first), one, other in zip(
        jax.tree.leaves_with_path(start), *map(jax.tree.leaves, (mine, theirs)), strict=True
    ):
        one, other = (np.asarray(leaf, float) - np.asarray(first, float) for leaf in (one, other))
        allowed = tolerance * np.abs(other).max(initial=0) + 1e-6 * np.abs(np.asarray(first, float)).max(initial=0)
        allowed = max(allowed, 1e-12)  # The Fisher information of a key's bias is nothing but rounding.
        assert np.abs(one - other).max(initial=0) <= allowed, (path, np.abs(one - other).max(), allowed)


def figures(result):
    names = (
        "accuracy balanced_accuracy pooled_accuracy recall task_free within_task client_accuracy held_out validation"
    )
    return {name: result.report[name] for name in [*names.split(), "tasks", "class_names", "bytes", "client_metrics"]}
