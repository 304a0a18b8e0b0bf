"""Half-finished runs of an earlier release, and the logits that it ended them with.

`python -m tests.halfway FOLDER` writes them with the code at hand, for the sample of a new format.
"""

import sys
from contextlib import suppress
from pathlib import Path
from shutil import copytree
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

import c2prompt_jax as c2
from tests.colours import colour_config, colours
from tests.samples import own_code


class Case(NamedTuple):
    method: object
    scenario: str
    rounds_done: int = 1
    changes: tuple = ()
    rule: object = None

    def config(self):
        sgd = {"train__optimizer": "sgd", "train__epochs": 2, "train__augment": "flip"}
        return colour_config(self.method, self.scenario, **sgd | dict(self.changes))


_RECORDED = ("runtime__record_uploads", True), ("runtime__keep_rounds", (1,))
_NO_CPA = ("method__cpa", False)
# Those that mix components stop in the last phase, since rounding used to decide the next phase's slots.
CASES = {
    "c2prompt": Case("c2prompt", "overlapping", 3),
    "c2prompt_alone": Case("c2prompt", "overlapping", 1, (_NO_CPA, ("federation__mode", "alone"))),
    "c2prompt_plus": Case("c2prompt_plus", "class_incremental"),
    "c2prompt_released": Case("c2prompt_released", "overlapping"),
    "powder": Case("powder", "overlapping", 1, _RECORDED),
    "fed_l2p": Case("fed_l2p", "overlapping", 1, (*_RECORDED, ("federation__dropout", 0.3))),
    "fed_dual": Case("fed_dual", "class_incremental"),
    "fed_coda": Case("fed_coda", "class_incremental", 1, (("federation__mode", "central"),)),
    "fed_cprompt": Case("fed_cprompt", "overlapping", 1, (("train__learning_rate", 1e-4),)),
    "linear": Case("linear", "domains", 1, _RECORDED),
    "ncm": Case("ncm", "class_incremental"),
    "ridge": Case("ridge", "class_incremental", 1, (("method__random_features", 12), ("method__regulariser", 3.0))),
    "own_method": Case(own_code.Ewc, "class_incremental", 1, (("train__augment", "crop"),), own_code.RULE),
    "own_c2prompt": Case(own_code.Damped, "class_incremental", 1, (_NO_CPA,)),
    "own_ncm": Case(own_code.Nearest, "class_incremental"),
}


def logits_of(workdir, case):
    client = 1 if ("federation__mode", "alone") in case.changes else None
    return np.nan_to_num(c2.load(workdir, client=client).logits(colours().images[::17]), neginf=0)


def write(case, folder):
    def stop(number, figures):
        if number + 1 == case.rounds_done:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        c2.run(case.config(), folder, case.rule, data=colours(), callback=stop)
    with TemporaryDirectory() as scratch:
        finished = copytree(folder, Path(scratch, "run"))
        c2.run(case.config(), finished, case.rule, data=colours())
        np.savez(folder / "logits.npz", halfway=logits_of(folder, case), final=logits_of(finished, case))


if __name__ == "__main__":
    for name, case in CASES.items():
        write(case, Path(sys.argv[1], name))
