import gcu_zoo
from gcu_zoo.commands import command_parser
from gcu_zoo.shipped_configs import shipped_configs
from gcu_zoo.tables import text_table


def run(argv: list[str]) -> None:
    parser = command_parser("list")
    parser.add_argument(
        "kind", type=str.lower, choices=["activations", "models", "weights", "configs"], help="what to list"
    )
    kind = parser.parse_args(argv).kind
    if kind == "configs":
        titles = (
            (name, path.read_text(encoding="utf-8").splitlines()[0])
            for name, path in shipped_configs().items()
        )
        print(text_table((name, title.removeprefix("# ")) for name, title in titles))
    elif kind == "weights":
        _list_weights()
    else:
        print(*getattr(gcu_zoo, f"list_{kind}")(), sep="\n")


def _list_weights() -> None:
    from gcu_zoo.zoo.loading import list_pretrained, shipped_config
    from gcu_zoo.zoo.model_card import summary

    print(text_table((name, summary(shipped_config(name)["metrics"])) for name in list_pretrained()))
