"""Rewrites the tables of docs/results.md from results/. A comment before each table says what it is made of.

python experiments/fill_tables.py
"""

import json
import re
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import c2prompt_jax as c2
from c2prompt_jax.study.formats import Section, as_markdown
from c2prompt_jax.study.groups import benchmarks_of
from c2prompt_jax.study.runs import find_runs
from c2prompt_jax.study.tables import Number, Table, paired_difference

RESULTS = Path(__file__).with_name("results")
PAGE = Path(__file__).parent.with_name("docs") / "results.md"


def report(folder, tables, *baseline):
    with tempfile.TemporaryDirectory() as output:
        made = c2.report(RESULTS / folder, output=output, baseline=" ".join(baseline) or None)
        return made.tables("markdown", tables.split(","))


def weights(folder):
    rows = []
    for row in (row for benchmark in benchmarks_of(find_runs([RESULTS / folder])) for row in benchmark.rows):
        rounds = [entry["diagnostics"] for run in row.runs.values() for entry in run.results["rounds"]]
        if all(rounds):
            own, within = (
                100 * np.mean([each[name] for each in rounds]) for name in ("self_weight", "within_client_weight")
            )
            shares = {"itself": own, "its client's others": within - own, "other clients": 100 - within}
            rows.append({"Method": row.label} | {name: Number(share, decimals=1) for name, share in shares.items()})
    return _markdown("Where a component's weight in W goes, in percent", rows)


def inside_lcdc():
    by_budget = defaultdict(list)
    for entry in json.loads((RESULTS / "inside_lcdc.json").read_bytes()):
        by_budget[entry.pop("epochs")].append({name: entry[name] for name in entry if name not in ("seed", "client")})
    rows = [
        {"LCDC epochs": str(epochs or "no tokens")}
        | {name: Number(np.mean([entry[name] for entry in entries])) for name in entries[0]}
        for epochs, entries in sorted(by_budget.items())
    ]
    return _markdown("Features of a client's training images", rows)


def other_heads():
    tables = []
    for config, by_seed in json.loads((RESULTS / "other_heads.json").read_bytes()).items():
        scores = {name: np.array([seed[name] for seed in by_seed.values()]) for name in next(iter(by_seed.values()))}
        rows = [
            {"Head": name, "Accuracy": Number.mean_of(own)}
            | ({} if name == "c2prompt_plus" else paired_difference(own - scores["c2prompt_plus"]))
            for name, own in scores.items()
        ]
        tables.append(_markdown(f"{config}_validation.py", rows))
    return "\n".join(tables)


def _markdown(title, rows):
    return as_markdown([Section("", [Table("", title, rows)])])


def filled(page):
    """Titles become captions, and the report's footnotes go, since the page says the same once."""
    makers = {maker.__name__: maker for maker in (report, weights, inside_lcdc, other_heads)}

    def block(match):
        maker, *arguments = match[1].split()
        parts = [
            part.strip() for part in makers[maker](*arguments).split("\n\n") if part.strip().startswith(("#", "|"))
        ]
        body = re.sub(r"^#+ (.*)", r"*\1*", "\n\n".join(parts), flags=re.MULTILINE)
        return f"<!-- {match[1]} -->\n\n{body}\n\n<!-- end -->"

    return re.sub(r"<!-- ([^\n]*?) -->.*?<!-- end -->", block, page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")
