"""The parts of a report, which hold plain text, and their form in Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gcu_zoo.tables import markdown_table, markdown_text


@dataclass(frozen=True)
class Heading:
    level: int
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""
    # The cell at a row and a column is shaded by 0 to 1.
    shades: Mapping[tuple[int, int], float] = field(default_factory=dict)


@dataclass(frozen=True)
class Picture:
    stem: str  # Its PNG and PDF files have this name, before the suffix.
    kind: str
    caption: str


@dataclass(frozen=True)
class Command:
    text: str


@dataclass(frozen=True)
class Answer:
    text: str


@dataclass(frozen=True)
class Interval:
    label: str
    verdict: str
    text: str
    low: float
    value: float
    high: float


@dataclass(frozen=True)
class Intervals:
    """A plot of differences, which only HTML draws. The other forms have the table of the same figures."""

    rows: Sequence[Interval]
    is_ratio: bool  # The figures are logarithms to the base 10.
    margin: float  # Equivalence lies within this distance of zero.
    caption: str


Block = Heading | Answer | Intervals | Bullets | Table | Picture | Command | str


def as_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, (_markdown(block).strip() for block in blocks))) + "\n"


def _markdown(block: Block) -> str:
    match block:
        case Heading(level, text):
            return f"{'#' * level} {markdown_text(text)}"
        case Answer(text):
            return f"**{markdown_text(text)}**"
        case Intervals():
            return ""
        case Bullets(items):
            return "\n".join(f"- {markdown_text(item)}" for item in items)
        case Table(header, rows, caption):
            return f"{markdown_table(header, rows)}\n\n{markdown_text(caption)}"
        case Picture(stem, kind, caption):
            return f"![{kind}]({stem}.png)\n\n{markdown_text(caption)}"
        case Command(text):
            return f"`{text}`"
    return markdown_text(block)
