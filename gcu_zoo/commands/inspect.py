"""`gcu-zoo inspect`: a network's sites and gradients around a replacement, or a trained one's signals."""

import argparse
from typing import Any

from gcu_zoo.commands import command_parser
from gcu_zoo.compat.argparse_internals import read_negative_slices_as_values
from gcu_zoo.errors import InputError
from gcu_zoo.yaml_files import parse_yaml


def run(argv: list[str]) -> None:
    parser = command_parser("inspect")
    read_negative_slices_as_values(parser)
    parser.add_argument(
        "arch",
        metavar="ARCH",
        help="for example resnet20 or timm/efficientnet_b0; with --images, any weights",
    )
    parser.add_argument(
        "--images", nargs="+", metavar="PATH", help="show what a trained model's activations do on these"
    )
    parser.add_argument("--conv_activation", default="gcu", help="default: gcu")
    parser.add_argument("--dense_activation", help="default: the network's own")
    parser.add_argument(
        "--activation_args", type=_mapping, default={}, help="for example '{negative_slope: 0.2}'"
    )
    parser.add_argument("--sites", action="append", help="name globs, indices or slices, separated by commas")
    parser.add_argument(
        "--norm_scale", default="auto", help="auto (the default) or a factor; 1.0 turns it off"
    )
    parser.add_argument(
        "--match",
        nargs="?",
        const=True,
        default=False,
        type=_flag,
        help="fit each new activation to the old one",
    )
    parser.add_argument("--arch_args", type=_mapping, default={}, help="for example '{width: 0.5}'")
    parser.add_argument("--image_size", type=int, help="default: the network's own")
    parser.add_argument("--num_classes", type=int, default=10, help="default: 10")
    parser.add_argument("--pretrained", action="store_true", help="download timm's weights first")
    parser.add_argument("--no_gradients", action="store_true", help="list the sites only")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and of the batch; default: 0")
    options = vars(parser.parse_args(argv))
    del options["_import"]
    if images := options.pop("images"):
        weights = options.pop("arch")
        if unused := [name for name, value in options.items() if value != parser.get_default(name)]:
            raise InputError(f"--images takes a trained model as it is, so --{unused[0]} doesn't apply.")

        from gcu_zoo.zoo import load_pretrained
        from gcu_zoo.zoo.site_tables import describe_sites

        print(describe_sites(load_pretrained(weights), images))
        return

    from gcu_zoo.models.inspection import describe

    print(describe(**options))


def _flag(text: str) -> bool:
    """So that `--match true`, as `fit` spells it, works too."""
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() == "true"


def _mapping(text: str) -> dict[str, Any]:
    try:
        mapping = parse_yaml(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if not isinstance(mapping, dict) or not all(isinstance(key, str) for key in mapping):
        raise argparse.ArgumentTypeError(f"expected '{{key: value}}', not {text!r}")
    return mapping
