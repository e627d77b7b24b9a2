from gcu_zoo.training.evaluate import evaluate


def run(argv: list[str]) -> None:
    evaluate("test", argv)
