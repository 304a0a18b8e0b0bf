"""What bfloat16 does: the accuracy of `cifar100_small` trained in it, and that model's logits in both precisions."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from common import configured, report

import c2prompt_jax as c2
from c2prompt_jax.config import resolve
from c2prompt_jax.data.sources import open_dataset

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--data", help="CIFAR-100's folder")
    flags = parser.parse_args()
    fields = {"data.path": flags.data, "runtime.precision": "bfloat16", "evaluation.task_free": False}
    config = configured("cifar100_small", "c2prompt", fields)
    dataset = open_dataset(resolve(config).data, resolve(config).runtime)
    with tempfile.TemporaryDirectory() as workdir:
        result = c2.run(config, workdir)
        images = np.asarray(dataset.images)[np.isin(dataset.catalogue.labels, result.report["tasks"][0]["classes"])]
        full, half = (c2.load(workdir, precision=name).logits(images[-200:], 0) for name in ("float32", "bfloat16"))
    measured = {
        "avg_trained_in_bfloat16": result.metrics["defined"]["avg"],
        "largest_logit": float(np.abs(full).max()),
        "largest_logit_difference": float(np.abs(half - full).max()),
        "rms_logit_difference": float(np.sqrt(np.square(half - full).mean())),
        "same_prediction": float((half.argmax(1) == full.argmax(1)).mean()),
    }
    report(measured, flags.json)
