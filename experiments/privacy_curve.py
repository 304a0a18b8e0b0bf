"""Accuracy against ε on all of CIFAR-100, with the audit of each run. What is in the results file is skipped.

python experiments/privacy_curve.py --data CIFAR_100_FOLDER
"""

import argparse
import json
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

import c2prompt_jax as c2
from c2prompt_jax.base.reuse import reusing
from c2prompt_jax.study.canvas import STYLE

RESULTS = Path(__file__).with_name("results") / "privacy_curve.json"
FIGURE = Path(__file__).parent.with_name("docs") / "privacy.png"
METHODS, EPSILONS, SEEDS = ("ncm", "ridge", "c2prompt_plus"), (0.25, 0.5, 1, 2, 4, 8, None), (0, 1, 2)
AUDITED = "the server's class means"


def measure(method: str, epsilon: float | None, seed: int, data: str | None, workdir: Path) -> dict:
    config = c2.get_config("cifar100_private", method)
    config.seed, config.data.path, config.privacy.epsilon, config.runtime.quiet = seed, data, epsilon, True
    result = c2.run(config, workdir / f"{method}-{epsilon}-{seed}")
    audit = {attack.target: [round(attack.auroc, 2), round(attack.tpr_at_1, 2)] for attack in c2.audit(result.workdir)}
    return {"accuracy": round(result.metrics["defined"]["avg"], 2), "audit": audit}


@rc_context(STYLE)
def draw(found: dict) -> None:
    figure = Figure((8, 3))
    panels = {
        "Final accuracy (%)": lambda run: run["accuracy"],
        "AUROC of the audit (%)": lambda run: run["audit"][AUDITED][0],
    }
    for axes, (title, read) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for method, by_epsilon in found.items():
            values = np.array([[read(run) for run in runs.values()] for runs in by_epsilon.values()])
            axes.errorbar(range(len(values)), values.mean(1), values.std(1, ddof=1), marker="o", label=method)
        axes.set(xlabel="ε for each image", ylabel=title)
        axes.set_xticks(range(len(EPSILONS)), [str(epsilon or "no noise") for epsilon in EPSILONS])
    figure.axes[0].legend(frameon=False)
    figure.savefig(FIGURE, dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="data.path")
    parser.add_argument("--workdir", type=Path, default=Path("runs/privacy_curve"))
    flags = parser.parse_args()
    found = json.loads(RESULTS.read_bytes()) if RESULTS.exists() else {}
    with reusing():
        for seed, method, epsilon in product(SEEDS, METHODS, EPSILONS):
            if (method, epsilon) == ("c2prompt_plus", None):  # That would train prompts, so it is another method.
                continue
            if str(seed) not in (by_seed := found.setdefault(method, {}).setdefault(str(epsilon), {})):
                by_seed[str(seed)] = measure(method, epsilon, seed, flags.data, flags.workdir)
                print(method, epsilon, seed, by_seed[str(seed)], flush=True)
                RESULTS.write_text(json.dumps(found) + "\n")
    draw(found)
