"""`gcu-zoo validate` and `gcu-zoo test`. They write nothing."""

from collections.abc import Sequence

from gcu_zoo.errors import InputError
from gcu_zoo.hardware import keep_freed_memory
from gcu_zoo.training.classifier import Diverged
from gcu_zoo.training.cli import ZooCLI
from gcu_zoo.training.messages import describe_scores


def evaluate(command: str, argv: Sequence[str]) -> None:
    keep_freed_memory()
    cli = ZooCLI(command, argv)
    split, run = ("val", cli.trainer.validate) if command == "validate" else ("test", cli.trainer.test)
    try:
        run(cli.model, datamodule=cli.datamodule, verbose=False)
    except Diverged as error:
        raise InputError(f"this model's outputs aren't finite: {error}.") from error
    if split not in cli.model.scores:
        raise InputError(f"trainer.limit_{split}_batches leaves nothing to score.")
    if cli.trainer.is_global_zero:
        scores = cli.model.scores[split]
        for name, value in scores.as_metrics(split).items():
            print(f"{name:<18}{value:.6f}")
        print(describe_scores(split, vars(scores)))
