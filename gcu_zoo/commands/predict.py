"""gcu-zoo predict WEIGHTS PATH..."""

import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gcu_zoo.commands import command_parser
from gcu_zoo.errors import InputError
from gcu_zoo.files import FORMAT, print_csv
from gcu_zoo.tables import printable, text_table

if TYPE_CHECKING:
    from gcu_zoo.zoo.prediction import Failure, Prediction

WEIGHTS_HELP = "a shipped name, a run or published folder, a .ckpt file, hf-hub:... or wandb:..."
_COLUMNS = ("path", "rank", "class", "probability")


def run(argv: list[str]) -> None:
    parser = command_parser("predict")
    parser.add_argument("weights", metavar="WEIGHTS", help=WEIGHTS_HELP)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="image files, or folders to search")
    parser.add_argument("--top_k", type=int, default=1, help="classes to give for each image (default: 1)")
    parser.add_argument(
        "--format", type=str.lower, choices=("table", "csv", "json"), default="table", help="default: table"
    )
    parser.add_argument("--batch_size", type=int, default=32, help="images at a time (default: 32)")
    args = parser.parse_intermixed_args(argv)
    if min(args.top_k, args.batch_size) < 1:
        raise InputError("--top_k and --batch_size must be at least 1.")

    from tqdm import tqdm

    from gcu_zoo.hardware import prediction_device
    from gcu_zoo.zoo import load_pretrained
    from gcu_zoo.zoo.prediction import Failure, find_images, predict

    model = load_pretrained(args.weights)
    files, failures = find_images(args.paths)
    answers = predict(model, files, args.top_k, args.batch_size, prediction_device())
    predictions = []
    for answer in tqdm(answers, total=len(files), unit=" images", leave=False, disable=None):
        if isinstance(answer, Failure):
            failures.append(answer)
        else:
            predictions.append(answer)

    if args.format == "json":
        _print_json(predictions, failures)
    elif args.format == "csv":
        print_csv(sys.stdout, [_COLUMNS, *_rows(predictions)])
    elif predictions:
        _print_table(predictions)
    for failure in failures:
        print(f"error: {printable(failure.message)}", file=sys.stderr)
    if failures:
        sys.exit(2)


def _rows(predictions: list["Prediction"]) -> Iterator[tuple[str, int, str, float]]:
    for prediction in predictions:
        path = prediction.path.encode(errors="backslashreplace").decode()  # A file's name need not be UTF-8.
        for rank, (name, probability) in enumerate(prediction.top, 1):
            yield path, rank, name, round(probability, 6)


def _print_table(predictions: list["Prediction"]) -> None:
    rows = [(path, name, f"{probability:.2%}") for path, _, name, probability in _rows(predictions)]
    print(text_table([("path", "class", "probability"), *rows], right=[2]))


def _print_json(predictions: list["Prediction"], failures: list["Failure"]) -> None:
    images = [
        {"path": image.path, "top": [{"class": name, "probability": round(p, 6)} for name, p in image.top]}
        for image in predictions
    ]
    errors = [vars(failure) for failure in failures]
    print(json.dumps({"format": FORMAT, "predictions": images, "errors": errors}, indent=2))
