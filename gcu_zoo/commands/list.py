import sys

import gcu_zoo
from gcu_zoo.commands import command_parser
from gcu_zoo.shipped_configs import shipped_configs


def run(argv: list[str]) -> None:
    parser = command_parser("list")
    parser.add_argument("kind", type=str.lower, choices=["activations", "models", "weights", "configs"])
    kind = parser.parse_args(argv).kind
    if kind == "configs":
        for name, path in shipped_configs().items():
            print(f"{name:<24}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
    elif names := getattr(gcu_zoo, "list_pretrained" if kind == "weights" else f"list_{kind}")():
        print(*names, sep="\n")
    else:
        print(f"No {kind} ship with this version.", file=sys.stderr)
