"""Runs methods × seeds × values of any config fields. The same command resumes, and skips what is finished.

c2prompt sweep --config=quickstart --methods=c2prompt,powder --seeds=0-2 --vary method.tau=0.1,1
c2prompt sweep --config=quickstart --methods=my_file.py:my_method,powder
c2prompt sweep FILE.yaml
"""

import re
from dataclasses import replace
from pathlib import Path

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.names import split_method
from c2prompt_jax.cli.flags import Parser, add_config_flags, fields_set_by, split_overrides


def main(arguments: list[str]) -> None:
    parser = Parser("c2prompt sweep", __doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a YAML file; flags take the place of what it says")
    add_config_flags(parser, required=False)
    parser.add_argument("--methods", nargs="+", metavar="A,B", help="names, or FILE.py:METHOD for a method of your own")
    parser.add_argument("--seeds", nargs="+", metavar="0,1|0-2")
    parser.add_argument("--vary", action="append", default=[], metavar="FIELD=A,B", help="may be repeated")
    parser.add_argument("--workdir", help="the folder of all runs (default: runs/sweep-NAME)")
    parser.add_argument("--shard", default="0/1", metavar="I/N", help="for job I, from 0, of an array of N")
    parser.add_argument("--dry-run", action="store_true", help="list the runs, without starting any")
    overrides, rest = split_overrides(arguments)
    flags = parser.parse_args(rest)
    if not (flags.file or flags.config):
        parser.error("Give --config or a sweep file")
    if not (shard := re.fullmatch(r"\s*([0-9]+)\s*/\s*([0-9]+)\s*", flags.shard)):
        parser.error(f"--shard must be as in 0/4, but is {flags.shard!r}")
    if wrong := [given for given in flags.vary if "=" not in given]:
        parser.error(f"--vary must be as in method.tau=0.1,1, but is {wrong[0]!r}")

    from c2prompt_jax.study import sweep_files, sweeps

    name, method = split_method(flags.config or "")
    methods = flags.methods or (method and [method])
    pairs = [given.removeprefix("config.").split("=", 1) for given in flags.vary]
    vary = {field.strip(): sweep_files.split_values(values) for field, values in pairs}
    if len(vary) < len(pairs):
        parser.error("--vary names a field twice. List its values together")
    fields = fields_set_by(flags, overrides)
    grids = [
        replace(
            grid,
            config=name or grid.config,
            methods=sweep_files.method_names(methods) if methods else grid.methods,
            seeds=sweep_files.seed_values(flags.seeds)
            if flags.seeds
            else None
            if "seed" in (*vary, *fields)
            else grid.seeds,
            vary={field: values for field, values in grid.vary.items() if field not in fields} | vary,
            fields={**grid.fields, **fields},
        )
        for grid in (sweep_files.read_grids(flags.file) if flags.file else [sweeps.Grid(name)])
    ]
    workdir = flags.workdir or Path("runs") / f"sweep-{Path(flags.file or name).stem}"
    if flags.dry_run:
        print("\n".join(cell.workdir.name for cell in sweeps.plan_cells(grids, workdir)))
        return
    cells = sweeps.run_grids(grids, workdir, (int(shard[1]), int(shard[2])))
    if failed := sum(cell.error is not None for cell in cells):
        raise C2PromptError(f"{failed} of the runs failed. The same command tries them again.")
