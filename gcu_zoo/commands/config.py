from gcu_zoo.commands import command_parser
from gcu_zoo.shipped_configs import find_config


def run(argv: list[str]) -> None:
    parser = command_parser("config")
    parser.add_argument("name", help="a name from `gcu-zoo list configs`")
    print(find_config(parser.parse_args(argv).name).read_text(encoding="utf-8"), end="")
