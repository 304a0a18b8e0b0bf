"""Prints the tables of a run, a sweep or several, and writes them with the figures as one page."""

import sys

import c2prompt_jax as c2
from c2prompt_jax.cli.flags import Parser, add_model_flags, run_code_of


def main(arguments: list[str]) -> None:
    parser = Parser("c2prompt report", __doc__)
    parser.add_argument("paths", nargs="+", metavar="DIR")
    parser.add_argument("--output", help="the folder to write to (default: report, in DIR or beside the first)")
    formats = ("text", "markdown", "csv", "latex")
    parser.add_argument("--format", type=str.lower, choices=formats, default="text", help="what is printed")
    parser.add_argument("--baseline", metavar="ROW", help="the method or row that paired differences are taken from")
    parser.add_argument("--convention", type=str.lower, choices=("defined", "published"), help="of FT, BT and CT")
    parser.add_argument(
        "--images", nargs="+", default=(), metavar="PATH", help="up to 12, to draw prompt attention over"
    )
    parser.add_argument(
        "--compare", nargs="+", default=(), metavar="ROW", help="whose attention (default: two with prompts)"
    )
    parser.add_argument("--rows", nargs="+", default=(), metavar="ROW", help="the methods or rows to show, in order")
    parser.add_argument("--columns", nargs="+", default=(), metavar="METRIC", help="as in --columns FAA FM")
    parser.add_argument(
        "--code-names", action="store_false", dest="display_names", help="write c2prompt, and not C²Prompt"
    )
    add_model_flags(parser)
    options = vars(parser.parse_intermixed_args(arguments))
    paths, printed = options.pop("paths"), options.pop("format")
    run_code_of(options.pop("config"))
    report = c2.report(*paths, **options)
    print(report.tables(printed), flush=True)
    print(f"The page, with the figures: {report.page}", file=sys.stderr)
