"""`gcu-zoo report DIR`"""

import argparse
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gcu_zoo.commands import command_parser
from gcu_zoo.tables import printable

if TYPE_CHECKING:
    from gcu_zoo.report.writing import Report


def run(argv: list[str]) -> None:
    parser = command_parser("report")
    parser.add_argument("dir", metavar="DIR", type=Path, help="holds the runs, and receives the report")
    add_question_flags(parser)
    for flag, figure in ("--mode", "--metric"), ("--select_mode", "--select"):
        parser.add_argument(
            flag, choices=("max", "min"), help=f"for trials: whether a higher or a lower {figure} is better"
        )
    args = parser.parse_args(argv)

    from gcu_zoo.report.writing import load_report

    names = "baseline", "metric", "mode", "select", "select_mode", "detect", "paired"
    show_report(load_report(args.dir, **{name: getattr(args, name) for name in names}))


def add_question_flags(parser: Any) -> None:
    """The flags that `sweep --seeds auto` shares, on a parser or on a group of its arguments."""
    several: dict[str, Any] = {"action": "extend", "type": _comma_list, "default": []}
    parser.add_argument(
        "--baseline",
        metavar="CONV[/DENSE]",
        help="the activation to compare with; repeat it, or use commas, for several "
        "(default: the untouched network if it is there, else relu)",
        **several,
    )
    parser.add_argument(
        "--metric",
        metavar="NAME",
        help="what the verdict and --select go by: accuracy (default), balanced_accuracy or loss; "
        "for the trials of compare(), any figure that they returned",
    )
    parser.add_argument(
        "--select",
        metavar="KEY",
        help="keep each activation's best value of KEY on validation, e.g. model.lr; repeat it, or use "
        "commas, for several; for trials, the figure that chooses among the grid's points",
        **several,
    )
    parser.add_argument(
        "--detect",
        metavar="SIZE",
        type=float,
        help="the difference that matters, in points for an accuracy; within it, two are equivalent",
    )
    parser.add_argument(
        "--paired",
        action=argparse.BooleanOptionalAction,
        help="compare seed by seed, where a seed means the same split or fold on both sides",
    )


def show_report(report: "Report") -> None:
    for warning in report.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    print(f"{report}\n\nTables and plots: {report.page}, and {report.path.name} beside it")


def _comma_list(text: str) -> list[str]:
    """A comma within brackets is part of a trial's label, such as `snake(a=1, b=2)`."""
    return [name.strip() for name in re.split(r",(?![^(]*\))", text)]
