"""CSV, TSV, JSON Lines and Excel files as rows of text, however a spreadsheet or a script saved them."""

import csv
import json
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from gcu_zoo.errors import InputError

_JSON_SUFFIXES = (".jsonl", ".ndjson")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_UNREAD_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".feather", ".csv.gz", ".csv.zip")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES, *_WORKBOOK_SUFFIXES, *_UNREAD_SUFFIXES)
NOT_UTF8 = "\ufffd"  # A byte that isn't UTF-8 becomes this.
SEVERAL_VALUES = "\0"  # This cell stands for a JSON list or object.
_DELIMITERS = "\t;,|"  # A tie goes to the first, since text holds commas more often than tabs.


class Row(NamedTuple):
    number: int  # Rows are numbered as a spreadsheet or an editor shows them.
    cells: list[str]


def read_sheets(path: Path, limit: int | None = None) -> list[list[Row]]:
    """Each sheet's rows that aren't empty, with their cells stripped. A text file is one sheet."""
    if path.name.lower().endswith(_UNREAD_SUFFIXES):
        raise InputError(f"{path} is in a format that can't be read. Save it as CSV UTF-8 or as .xlsx.")
    try:
        if path.suffix.lower() in _WORKBOOK_SUFFIXES:
            return _workbook_sheets(path, limit)
        return [_text_rows(path, limit)]
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}.") from error


def _workbook_sheets(path: Path, limit: int | None) -> list[list[Row]]:
    import openpyxl

    # openpyxl warns of the styles and extensions that it drops.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # Some programs record too small a size, which would drop rows.
            return [_filled_rows(islice(sheet.values, limit)) for sheet in sheets]
        except Exception as error:  # A damaged workbook can raise nearly anything.
            raise InputError(f"{path} is damaged, locked by a password, or no Excel workbook.") from error


def _text_rows(path: Path, limit: int | None) -> list[Row]:
    """JSON Lines gets its keys as row 0."""
    # A stray byte in a column of notes does no harm, so only the cells that are used are checked for one.
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        head = list(islice(file, 50))
        if any("\0" in line for line in head):
            raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
        lines = chain(head, file)
        if path.suffix.lower() in (*_JSON_SUFFIXES, ".json") or "".join(head).lstrip().startswith('{"'):
            return _json_rows(path, islice(lines, limit))
        delimiter = _delimiter(head, _DELIMITERS + " " * (path.suffix.lower() == ".txt"))
        records = []
        try:
            for cells in islice(
                csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), limit
            ):
                records.append(cells)  # noqa: PERF402 (an error needs their count)
        except csv.Error as error:
            raise InputError(
                f"{path}, row {len(records) + 1}: {error}. Check its quotation marks."
            ) from error
        return _filled_rows(records)


def _delimiter(lines: list[str], choices: str) -> str:
    """The one that cuts the most lines into equally many cells. `csv.Sniffer` fails on a title line."""

    def lines_alike(delimiter: str) -> int:
        try:
            widths = Counter(len(cells) for cells in csv.reader(lines, delimiter=delimiter) if len(cells) > 1)
        except csv.Error:
            return 0
        return max(widths.values(), default=0)

    return max(choices, key=lines_alike)


def _filled_rows(records: Iterable[Iterable[object]], start: int = 1) -> list[Row]:
    rows = (Row(number, [_cell(value) for value in values]) for number, values in enumerate(records, start))
    return [row for row in rows if any(row.cells)]


def _json_rows(path: Path, lines: Iterable[str]) -> list[Row]:
    records = []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(
                line.strip() or "{}", parse_int=str, parse_float=str, parse_constant=lambda _: None
            )
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{path}, row {number}: JSON Lines needs one JSON object on each line.")
        records.append(record)
    keys = list(dict.fromkeys(key for record in records for key in record))
    return _filled_rows([keys, *(map(record.get, keys) for record in records)], start=0)


def _cell(value: object) -> str:
    if isinstance(value, list) and len(value) <= 1:
        return _cell(value[0] if value else None)
    if isinstance(value, list | dict):
        return SEVERAL_VALUES
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    return unicodedata.normalize("NFC", text.strip().strip("\ufeff\u200b"))
