"""Times a whole run, from the first import to the results, and says where the time went.

By default it is C²Prompt at ImageNet-R's size on generated pixels, which wants an accelerator.
"""

import time

STARTED = time.perf_counter()

import argparse  # noqa: E402
import tempfile  # noqa: E402
from collections import Counter  # noqa: E402
from pathlib import Path  # noqa: E402

import jax  # noqa: E402
from common import configured, generated, report  # noqa: E402

from c2prompt_jax import run  # noqa: E402


def main(flags: argparse.Namespace) -> None:
    start_up, events = time.perf_counter() - STARTED, Counter[str]()
    jax.monitoring.register_event_duration_secs_listener(lambda event, seconds, **_: events.update({event: seconds}))
    fields = dict(field.split("=", 1) for field in flags.fields)
    data = None if flags.config else generated(classes=200, train=120, test=30, size=256)
    config = configured(
        flags.config or "imagenet_r",
        "c2prompt",
        fields if flags.config else {"backbone.name": "random:vit_b16"} | fields,
    )
    with tempfile.TemporaryDirectory() as workdir:
        started = time.perf_counter()
        results = run(config, workdir, data=data).report
        total = start_up + time.perf_counter() - started
    compilation = sum(seconds for event, seconds in events.items() if "/compile/" in event)
    seconds = {"start-up": start_up, **results["timings"], "total": total, "of which compilation": compilation}
    by_purpose = sum((Counter(entry["seconds_by_purpose"]) for entry in results["rounds"]), Counter[str]())
    named = {
        "config": flags.config or "imagenet_r on generated pixels",
        "precision": results["provenance"]["precision"],
        "training_seconds_by_purpose": dict(by_purpose),
    }
    report(
        {**named, "seconds": seconds, "metrics": results["metrics"]["defined"], "accuracy": results["accuracy"][-1]},
        flags.json,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--config", help="time this config, on its own data")
    parser.add_argument("fields", nargs="*", metavar="FIELD=VALUE")
    main(parser.parse_args())
