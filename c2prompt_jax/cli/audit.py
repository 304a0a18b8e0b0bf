"""Measures how well what the server saw in a run tells a training image from an unused one."""

import json
from dataclasses import asdict

import c2prompt_jax as c2
from c2prompt_jax.cli.flags import Parser, refuse_several_runs, run_code_of


def main(arguments: list[str]) -> None:
    parser = Parser("c2prompt audit", __doc__)
    parser.add_argument("run", metavar="RUN", help="a work directory")
    parser.add_argument("--round", type=int, help="whose uploads to attack (default: the last)")
    parser.add_argument("--data", metavar="PATH", help="where the run's images are now, if they have moved")
    parser.add_argument("--config", metavar="FILE[:METHOD]", help="the file that defines the method, if it is your own")
    parser.add_argument("--format", type=str.lower, choices=("text", "json"), default="text")
    refuse_several_runs(arguments)
    flags = parser.parse_args(arguments)
    run_code_of(flags.config)
    attacks = c2.audit(flags.run, flags.round, data_path=flags.data)
    if flags.format == "json":
        print(json.dumps([asdict(attack) for attack in attacks], indent=1))
        return
    print(f"{'The attacker sees':<36}{'AUROC':>8}{'TPR at 1 %':>12}{'Images':>8}")
    for attack in attacks:
        print(f"{attack.target:<36}{attack.auroc:>8.1f}{attack.tpr_at_1:>12.1f}{attack.images:>8,}")
    print("Chance gives 50 and 1. A stronger attack may find more, so a low figure proves nothing.")
