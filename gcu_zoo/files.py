"""Files written whole or not at all, and users' text kept as text inside them."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **content}, indent=2, allow_nan=False) + "\n")


def write_figure(path: Path, figure: "Figure") -> None:
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=120)


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        print_csv(file, rows)


def print_csv(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write rows, with an apostrophe before text that a spreadsheet would run as a formula."""
    csv.writer(file).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell for cell in row]
        for row in rows
    )


def markdown_text(text: object) -> str:
    """Escape text so that Markdown shows it as typed, in a table cell too."""
    return re.sub(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(markdown_text, line))} |" for line in lines)


def user_path(path: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` raises on a file named `~tmp.png`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
