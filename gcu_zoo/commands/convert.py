"""`gcu-zoo convert SOURCE --data.root DIR --out FOLDER`"""

from gcu_zoo.commands import command_parser
from gcu_zoo.commands.predict import WEIGHTS_HELP
from gcu_zoo.compat.argparse_internals import read_negative_slices_as_values
from gcu_zoo.errors import InputError


def run(argv: list[str]) -> None:
    parser = command_parser("convert")
    read_negative_slices_as_values(parser)
    parser.usage = "%(prog)s SOURCE --data.root DIR --out FOLDER [OPTIONS] [FIT_FLAGS ...]"
    parser.description = f"{parser.description}. SOURCE is timm/<name>, {WEIGHTS_HELP}"
    parser.epilog = (
        "--data.root is any folder of images, which need no labels. Other flags are those of `fit`:"
        " --data.dataset, --data.image_size, --model.dense_activation, --run_dir and so on."
    )
    parser.add_argument("--out", metavar="FOLDER", help="or any other destination of `publish`")
    parser.add_argument("--activation", "--conv_activation", default="gcu", help="default: gcu")
    parser.add_argument("--sites", action="append", help="name globs, indices or slices, separated by commas")
    parser.add_argument("--epochs", type=int, default=0, help="of distillation, as a `fit` run (default: 0)")
    parser.add_argument("--max_error", type=float, help="a larger relative error is refused (default: 0.5)")
    parser.add_argument("--fp16", action="store_true", help="store the weights in half the space")
    parser.add_argument(
        "--differences", action="store_true", help="store only what differs from timm's pretrained weights"
    )
    parser.add_argument("--public", action="store_true", help="make a new Hugging Face repository public")
    parser.add_argument("--overwrite", action="store_true", help="replace the model that is there")
    args, rest = parser.parse_known_args(argv)
    if not rest or rest[0].startswith("-"):
        parser.error("give SOURCE, before any flags for fit")
    if args.out is None:
        parser.error("give --out FOLDER")
    if args.epochs < 0:
        raise InputError(f"--epochs must be 0 or more, not {args.epochs}.")

    from gcu_zoo.training.convert_weights import convert_weights

    choice = {"conv_activation": args.activation, "sites": args.sites}
    options = {key: getattr(args, key) for key in ("max_error", "fp16", "differences", "public", "overwrite")}
    if address := convert_weights(rest[0], args.out, choice, args.epochs, rest[1:], **options):
        print(f"Published to {address}")
