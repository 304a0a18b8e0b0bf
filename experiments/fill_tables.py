"""Rewrites the tables of the docs from results/. A comment before each table says what it is made of.

python experiments/fill_tables.py
"""

import json
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from c2prompt_jax.study.formats import Section, as_markdown
from c2prompt_jax.study.further_scores import FURTHER_SCORES
from c2prompt_jax.study.groups import benchmarks_of
from c2prompt_jax.study.labels import differing_fields
from c2prompt_jax.study.metric_columns import chosen_columns
from c2prompt_jax.study.runs import find_runs
from c2prompt_jax.study.tables import Number, Table, find_row, paired_difference, tables_of

RESULTS = Path(__file__).with_name("results")
PAGES = [Path(__file__).parent.with_name("docs") / name for name in ("results.md", "new-knowledge.md", "privacy.md")]
# The report's titles for these columns have commas, which separate the columns in a page's comments.
REPORT_TITLES = {"Training seconds": "Of them, training", "Without the task": "Avg, no task"}


def _benchmarks(sweeps):
    """Of one sweep, or of several joined by +. With `:SCENARIO` at the end, only those of that scenario."""
    names, _, scenario = sweeps.partition(":")
    found = benchmarks_of(find_runs([RESULTS / name for name in names.split("+")]), display_names=False)
    return [benchmark for benchmark in found if scenario in ("", benchmark.fields["scenario.name"])]


def ranking(sweeps, columns, *baseline):
    """Some columns of `c2prompt report`'s tables, side by side, with the most accurate row first."""
    benchmarks, tables = _benchmarks(sweeps), []
    for benchmark in benchmarks:
        entries, better = defaultdict(dict), {}
        for table in tables_of(benchmark, None, " ".join(baseline) or None, chosen_columns([])):
            better |= table.better
            for row in table.rows if table.name in ("accuracy", "differences", "cost") else ():
                entries[row["Method"]] |= row
        average, titles = benchmark.average_name, columns.replace("_", " ").split(",")
        titles = [average if title == "Accuracy" else title for title in titles]
        rows = [
            {"Method": label} | {title: _cell(row, title) for title in titles}
            for label, row in sorted(entries.items(), key=lambda item: -item[1][average].value)
        ]
        better = {title: better[name] for title in titles if (name := REPORT_TITLES.get(title, title)) in better}
        tables.append(_markdown(benchmark.heading if len(benchmarks) > 1 else _files(sweeps), rows, better))
    return "\n".join(tables)


def _cell(row, title):
    if title == "Interval" and "to" in row:
        return f"{row['95 % from'].value:z.1f} to {row['to'].value:z.1f}"
    entry = row.get(REPORT_TITLES.get(title, title))
    return entry and entry._replace(decimals=min(entry.decimals, 1))


def _files(sweeps):
    """A comparison whose settings follow from its trials has a script in place of a sweep file."""
    names = sweeps.partition(":")[0].split("+")
    return " and ".join(name + (".py" if (RESULTS.parent / f"{name}.py").exists() else ".yaml") for name in names)


def single_runs(*sweeps):
    """A row for each sweep, and a column for each method."""
    rows = [
        {"Sweep": f"{sweep}.yaml"}
        | {row.label: Number.mean_of(row.values("avg").values(), 1) for row in _benchmarks(sweep)[0].rows}
        for sweep in sweeps
    ]
    return _markdown("Final accuracy with seed 0", rows)


def trials(sweep):
    """The setting that each method did best with."""
    benchmarks, tables = _benchmarks(sweep), []
    for benchmark in benchmarks:
        by_method = defaultdict(dict)
        for row in benchmark.rows:
            (accuracy,) = row.values("avg", section="validation").values()
            method, _, setting = row.label.partition(" ")
            by_method[method][setting or "its only trial"] = accuracy
        rows = [
            {"Method": method, "Trials": Number(len(tried), decimals=0), "Best setting": max(tried, key=tried.get)}
            | {"Best": Number(max(tried.values()), decimals=1), "Worst": Number(min(tried.values()), decimals=1)}
            for method, tried in by_method.items()
        ]
        tables.append(_markdown(benchmark.heading, rows))
    return "\n".join(tables)


def weights(*sweeps):
    rows = []
    for sweep in sweeps:
        for row in (row for benchmark in _benchmarks(sweep) for row in benchmark.rows):
            rounds = [entry["diagnostics"] for run in row.runs.values() for entry in run.results["rounds"]]
            if all(rounds):
                own, within = (
                    100 * np.mean([each[name] for each in rounds]) for name in ("self_weight", "within_client_weight")
                )
                shares = {"itself": own, "its client's others": within - own, "other clients": 100 - within}
                rows.append(
                    {"Sweep": f"{sweep}.yaml", "Method": row.label}
                    | {name: Number(share, decimals=1) for name, share in shares.items()}
                )
    return _markdown("Where a component's mixing weight goes, in percent", rows)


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
        rows = []
        for name, own in scores.items():
            paired = {} if name == "c2prompt_plus" else paired_difference(own - scores["c2prompt_plus"])
            rows.append(
                {"Head": name, "Accuracy": Number.mean_of(own, 1)}
                | {title: _cell(paired, title) for title in ("Difference", "Interval")}
            )
        tables.append(_markdown(f"{config}_validation.py", rows))
    return "\n".join(tables)


SCORES = {
    "Accuracy": lambda results: results["metrics"]["defined"]["avg"],
    "Held out": lambda results: results["held_out"]["accuracy"][-1],
    **{score.title: score.read for score in FURTHER_SCORES},
}


def gains(folder, scores, *baseline):
    """One table for a sweep. The first score is compared with that of the `baseline`, or else of the first row."""
    benchmarks, titles = _benchmarks(folder), scores.replace("_", " ").split(",")
    varied = differing_fields([{name: each.fields[name] for name in each.fields if "." in name} for each in benchmarks])
    rows = []
    for benchmark in benchmarks:
        base = find_row(benchmark.rows, " ".join(baseline)) or benchmark.rows[0]
        seeds = sorted({seed for row in benchmark.rows for seed in row.runs})
        of_base = _by_seed(base, seeds, SCORES[titles[0]])
        for row in sorted(benchmark.rows, key=lambda row: row is not base):
            found = {title: _by_seed(row, seeds, SCORES[title]) for title in titles}
            paired = {} if row is base else paired_difference(found[titles[0]] - of_base)
            rows.append(
                {name.rpartition(".")[2]: str(benchmark.fields[name]) for name in varied}
                | {"Method": row.label}
                | {title: Number.mean_of(values, 1) for title, values in found.items()}
                | {name: entry._replace(decimals=1) for name, entry in paired.items() if name != "Pairs"}
            )
    return _markdown(f"{folder}.yaml", rows)


def _by_seed(row, seeds, read):
    if missing := sorted(set(seeds) - set(row.runs)):
        raise SystemExit(f"Error: {row.label} cannot be paired with the other rows, since it lacks seeds {missing}.")
    return np.array([read(row.runs[seed].results) for seed in seeds])


def new_backbone():
    rows = [
        {"Method": method, "Backbone": way}
        | {
            title: Number.mean_of(values, 1)
            for title, values in zip(
                ("Earlier classes", "New classes"), np.transpose(list(by_seed.values())), strict=True
            )
        }
        | {"Both": Number.mean_of(np.mean(list(by_seed.values()), 1), 1)}
        for method, ways in json.loads((RESULTS / "new_backbone.json").read_bytes()).items()
        for way, by_seed in ways.items()
    ]
    return _markdown("new_backbone.py", rows)


def privacy_curve():
    found, rows = json.loads((RESULTS / "privacy_curve.json").read_bytes()), []
    for epsilon, of_ridge in found["ridge"].items():
        row = {"ε": epsilon.replace("None", "no noise")}
        for method in (method for method in found if epsilon in found[method]):
            row[method] = Number.mean_of([run["accuracy"] for run in found[method][epsilon].values()], 1)
        audits = np.array([run["audit"]["the server's class means"] for run in of_ridge.values()])
        rows.append(row | {"AUROC": Number.mean_of(audits[:, 0], 1), "TPR at 1 %": Number.mean_of(audits[:, 1], 1)})
    return _markdown("Final accuracy, and the audit of ridge's class means", rows)


def _markdown(title, rows, better=None):
    return as_markdown([Section("", [Table("", title, rows, better=better or {})])])


def filled(page):
    """Titles become captions, and the report's footnotes go, since the page says the same once."""
    makers = {
        maker.__name__: maker
        for maker in (
            ranking,
            single_runs,
            trials,
            weights,
            inside_lcdc,
            other_heads,
            gains,
            new_backbone,
            privacy_curve,
        )
    }

    def block(match):
        maker, *arguments = match[1].split()
        parts = [
            part.strip() for part in makers[maker](*arguments).split("\n\n") if part.strip().startswith(("#", "|"))
        ]
        body = re.sub(r"^#+ (.*)", r"*\1*", "\n\n".join(parts), flags=re.MULTILINE)
        return f"<!-- {match[1]} -->\n\n{body}\n\n<!-- end -->"

    return re.sub(r"<!-- ([^\n]*?) -->.*?<!-- end -->", block, page, flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8")), "utf-8")
