import gcu_zoo
from gcu_zoo.commands import command_parser
from gcu_zoo.shipped_configs import shipped_configs


def run(argv: list[str]) -> None:
    parser = command_parser("list")
    parser.add_argument("kind", type=str.lower, choices=["activations", "models", "weights", "configs"])
    kind = parser.parse_args(argv).kind
    if kind == "configs":
        for name, path in shipped_configs().items():
            print(f"{name:<28}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
    elif kind == "weights":
        _list_weights()
    else:
        print(*getattr(gcu_zoo, f"list_{kind}")(), sep="\n")


def _list_weights() -> None:
    from gcu_zoo.zoo import list_pretrained, read_weights

    for name in list_pretrained():
        listed = read_weights(name).metrics
        print(
            f"{name:<28}{listed['accuracy']:.2%} {listed['split']} accuracy on {listed['dataset']},"
            f" {listed['parameters']:,} parameters, {listed['epochs']} epochs"
        )
