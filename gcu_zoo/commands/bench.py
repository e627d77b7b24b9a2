"""`gcu-zoo bench`"""

from pathlib import Path

from gcu_zoo.commands import command_parser

USUAL_PARTS = ("activation", "figure6", "step", "pinn", "calls", "fit", "sweep", "gpu")
PARTS = (*USUAL_PARTS, "conversion", "transfer")


def run(argv: list[str]) -> None:
    parser = command_parser("bench")
    parser.add_argument("--out", type=Path, default="runs/bench", metavar="DIR", help="default: %(default)s")
    parser.add_argument(
        "--only",
        nargs="+",
        type=str.lower,
        choices=PARTS,
        default=USUAL_PARTS,
        help="the parts to run (default: all but conversion and transfer, which download pretrained weights)",
    )
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    args = parser.parse_args(argv)

    from gcu_zoo.bench.parts import run_benchmark

    out = args.out.expanduser()
    for text in run_benchmark(args.only, out, args.quick):
        print(text, flush=True)
    print(f"\nFiles: {out}")
