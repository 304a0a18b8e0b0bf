"""Runs methods on one config, each from a cold start, and records their accuracy, time and traffic."""

import argparse
from pathlib import Path

import jax
from common import configured, report

import c2prompt_jax as c2

NINE = ["c2prompt", "powder", "fed_l2p", "fed_dual", "fed_coda", "fed_cprompt", "linear", "ncm", "ridge"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--data", help="data.path")
    parser.add_argument("--methods", nargs="+", default=NINE)
    parser.add_argument("--set", nargs="+", default=[], metavar="FIELD=VALUE")
    parser.add_argument("--json", type=Path)
    flags = parser.parse_args()
    fields, rows = dict(field.split("=", 1) for field in flags.set), {}
    for method in flags.methods:
        jax.clear_caches()
        run = c2.run(configured(flags.config, method, {"data.path": flags.data} | fields)).report
        rows[method] = {
            **{name: run["metrics"]["defined"][name] for name in ("avg", "aia", "fgt")},
            "avg_without_task": run["task_free"]["metrics"]["defined"]["avg"],
            "pooled": run["pooled_accuracy"][-1],
            "held_out": run["held_out"] and run["held_out"]["accuracy"][-1],
            "seconds": round(run["timings"]["total"], 1),
            "bytes": run["bytes"],
            "parameters": run["parameters"]["total"],
        }
        report({"config": flags.config, "fields": fields, "methods": rows}, flags.json)
