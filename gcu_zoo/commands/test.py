from gcu_zoo.training.config.parsing import describe_run
from gcu_zoo.training.results import evaluate


def run(argv: list[str]) -> None:
    evaluate(describe_run("test", argv))
