"""`gcu-zoo plot FIGURE`"""

from argparse import Namespace
from pathlib import Path

from gcu_zoo.commands import command_parser
from gcu_zoo.commands.predict import WEIGHTS_HELP
from gcu_zoo.errors import InputError
from gcu_zoo.files import write_figure

PAPER_ACTIVATIONS = ["gcu", "relu", "leaky_relu", "sigmoid", "tanh", "swish", "mish"]
MAX_LIMIT = 1000
MAX_MODELS = 6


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

    features = figures.add_parser("features", help="models' feature maps, side by side", allow_abbrev=False)
    features.add_argument(
        "weights", nargs="+", metavar="WEIGHTS", help=f"1 to {MAX_MODELS} of: {WEIGHTS_HELP}"
    )
    features.add_argument("--image", required=True, type=Path, metavar="FILE", help="the photo to show them")
    chosen = features.add_mutually_exclusive_group()
    chosen.add_argument(
        "--layers", type=int, default=3, metavar="N", help="N evenly spaced layers (default: 3)"
    )
    chosen.add_argument("--sites", help="layers by name glob, index or slice, such as 2,5,9")
    features.set_defaults(draw=_features)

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

    from gcu_zoo.paper.activation_plot import draw_activations, fixed_activations

    path = args.out / "activations.png"
    write_figure(path, draw_activations(fixed_activations(args.names), args.limit))
    print(path)


def _features(args: Namespace) -> None:
    if args.layers < 1 or len(args.weights) > MAX_MODELS:
        raise InputError(f"a figure takes 1 to {MAX_MODELS} models, and --layers must be at least 1.")

    from gcu_zoo.paper.feature_plot import feature_figure

    path = args.out / "features.png"
    write_figure(path, feature_figure(args.weights, args.image.expanduser(), args.sites or args.layers))
    print(path)
