"""gcu-zoo verify [WEIGHTS...]"""

import sys
from typing import Any

from gcu_zoo.commands import command_parser
from gcu_zoo.errors import InputError
from gcu_zoo.tables import text_table

# Processors round differently, which can tip an image that lies on the border of two classes.
TOLERANCE = 0.0002


def run(argv: list[str]) -> None:
    parser = command_parser("verify")
    parser.add_argument(
        "weights", metavar="WEIGHTS", nargs="*", help="by default, all that ship for this data"
    )
    parser.add_argument("--data.root", dest="root", metavar="DIR", help="the data set, as for fit")
    args = parser.parse_intermixed_args(argv)

    from gcu_zoo.zoo.loading import list_pretrained, shipped_config
    from gcu_zoo.zoo.scoring import is_data_for

    rows, skipped = [], []
    for name in args.weights or list_pretrained():
        if args.weights or is_data_for(shipped_config(name)["metrics"], args.root):
            rows.append(_verified(name, args.root))
        else:
            skipped.append(name)
    if not rows:
        raise InputError(f"none of the shipped models is for the data in {args.root}.")
    print(text_table(rows))
    for name in skipped:
        print(f"{name}  skipped: its figures are from other data")
    if any(verdict.startswith("DIFFERS") for *_, verdict in rows):
        sys.exit(1)


def _verified(name: str, root: str | None) -> tuple[str, str, str, str]:
    from gcu_zoo.zoo import read_weights
    from gcu_zoo.zoo.model_card import accuracy_text
    from gcu_zoo.zoo.scoring import score

    weights = read_weights(name)
    measured, listed = score(weights, name, root), weights.metrics
    shown = f"listed {accuracy_text(listed)}" if "accuracy" in listed else "lists no accuracy"
    if measured.get("data_fingerprint") != listed.get("data_fingerprint"):
        verdict = f"not compared: it lists no figures for these {measured['samples']:,} photos"
    else:
        verdict = "ok" if _are_close(measured, listed) else "DIFFERS"
    precision = weights.recipe.get("trainer", {}).get("precision") or "32-true"
    if verdict == "DIFFERS" and precision != "32-true" and "scored_as" not in listed:
        verdict += f" (listed in {precision}, measured in fp32: `publish --rescore` lists the latter)"
    return name, shown, f"measured {accuracy_text(measured)}", verdict


def _are_close(measured: dict[str, Any], listed: dict[str, Any]) -> bool:
    # JPEG decoders differ too, so a set of photos has room for one image, however small it is.
    room = max(TOLERANCE, 1 / measured["samples"]) if "samples" in measured else TOLERANCE
    keys = {"accuracy", "original_accuracy", "agreement"} & measured.keys() & listed.keys()
    return all(abs(measured[key] - listed[key]) <= room + 1e-9 for key in keys)
