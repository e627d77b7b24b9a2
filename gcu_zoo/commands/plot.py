"""`gcu-zoo plot FIGURE`"""

from argparse import Namespace
from pathlib import Path

from gcu_zoo.commands import command_parser
from gcu_zoo.errors import InputError
from gcu_zoo.files import write_figure

PAPER_ACTIVATIONS = ["gcu", "relu", "leaky_relu", "sigmoid", "tanh", "swish", "mish"]
MAX_LIMIT = 1000


def run(argv: list[str]) -> None:
    parser = command_parser("plot")
    figures = parser.add_subparsers(dest="figure", required=True)

    activations = figures.add_parser(
        "activations", help="activations and their derivatives", allow_abbrev=False
    )
    activations.add_argument(
        "names",
        nargs="*",
        metavar="ACTIVATION",
        default=PAPER_ACTIVATIONS,
        help="default: those of the paper",
    )
    activations.add_argument(
        "--limit", type=float, default=5, help="z runs from -LIMIT to LIMIT (default: 5)"
    )
    activations.set_defaults(draw=_activations)

    for figure in figures.choices.values():
        figure.add_argument(
            "--out", type=Path, default="runs/plots", metavar="DIR", help="default: %(default)s"
        )
    args = parser.parse_args(argv)
    args.out = args.out.expanduser()
    args.draw(args)


def _activations(args: Namespace) -> None:
    if not 0 < args.limit <= MAX_LIMIT:
        raise InputError(f"--limit must be above 0 and at most {MAX_LIMIT}, not {args.limit}.")

    from gcu_zoo.experiments.activation_plot import draw_activations, fixed_activations

    path = args.out / "activations.png"
    write_figure(path, draw_activations(fixed_activations(args.names), args.limit))
    print(path)
