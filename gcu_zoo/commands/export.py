"""gcu-zoo export WEIGHTS --out FILE.onnx"""

from pathlib import Path

from gcu_zoo.commands import command_parser
from gcu_zoo.commands.predict import WEIGHTS_HELP


def run(argv: list[str]) -> None:
    parser = command_parser("export")
    parser.add_argument("weights", metavar="WEIGHTS", help=WEIGHTS_HELP)
    parser.add_argument(
        "--out", required=True, type=Path, metavar="FILE.onnx", help="FILE.json goes beside it"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that are there")
    args = parser.parse_args(argv)

    from gcu_zoo.zoo import load_pretrained
    from gcu_zoo.zoo.onnx_export import check_output, description_path, export_onnx

    out = args.out.expanduser()
    check_output(out, args.overwrite)
    difference = export_onnx(load_pretrained(args.weights), out)
    print(f"Wrote {out}, and its classes and preprocessing to {description_path(out)}.")
    print(f"onnxruntime's logits are within {difference:.1e} of PyTorch's.")
