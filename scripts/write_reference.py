"""Write the pages of docs/reference that come from the code: the config keys, the commands and the API."""

import argparse
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import docstring_parser

import gcu_zoo
from gcu_zoo.command_names import COMMANDS, IMPORT_HELP
from gcu_zoo.training.config.parser import FROM_DATA, SECTIONS, TOP_LEVEL

NOTICE = "<!-- scripts/write_reference.py writes this page from the code. -->"
CONFIGURED = "fit", "validate", "test"


def table(header: list[str], rows: list[list[str]]) -> str:
    def cell(text: str) -> str:
        parts = " ".join(text.split()).replace("|", r"\|").split("`")
        return "`".join(part if i % 2 else part.replace("<", "&lt;") for i, part in enumerate(parts))

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in [header, ["---"] * len(header), *rows])


def in_yaml(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def argument_rows(function: Any, show: Callable[[object], str]) -> list[list[str]]:
    parameters, rows = inspect.signature(function).parameters, []
    for argument in docstring_parser.parse(function.__doc__, docstring_parser.DocstringStyle.GOOGLE).params:
        default = getattr(parameters.get(argument.arg_name), "default", inspect.Parameter.empty)
        is_plain = default is None or isinstance(default, bool | int | float | str)
        rows.append([f"`{argument.arg_name}`", show(default) if is_plain else "", argument.description or ""])
    return rows


def keys_page() -> Iterator[str]:
    yield "# Config keys"
    yield (
        "`fit`, `validate` and `test` take these, in a config file or as flags such as `--model.lr 0.01`.\n"
        "`trainer.*` takes those of Lightning's `Trainer`, with [a few differences](runs.md#training)."
    )
    rows = [[f"`{key}`", in_yaml(default), meaning] for key, (_, default, meaning) in TOP_LEVEL.items()]
    yield table(["key", "default", "meaning"], rows)
    for section, kind in SECTIONS.items():
        if section != "trainer":
            from_data = FROM_DATA if section == "model" else ()
            rows = [row for row in argument_rows(kind, in_yaml) if row[0].strip("`") not in from_data]
            yield from (f"## {section}", table([f"`{section}.`", "default", "meaning"], rows))


def parser_of(command: str) -> argparse.ArgumentParser:
    """A command builds its parser as it runs, so it is stopped where it would parse."""
    found = []

    def stop(parser: argparse.ArgumentParser, *_: object) -> None:
        found.append(parser)
        raise StopIteration

    names = "parse_args", "parse_known_args", "parse_intermixed_args"
    with patch.multiple(argparse.ArgumentParser, **dict.fromkeys(names, stop)), suppress(StopIteration):
        import_module(f"gcu_zoo.commands.{command}").run([])
    return found[0]


def command_section(name: str, parser: argparse.ArgumentParser, summary: str) -> Iterator[str]:
    rows, subcommands = [], {}
    for action in parser._actions:
        if isinstance(action.choices, dict):
            subcommands = action.choices
        elif action.dest not in ("help", "_import") and action.help != argparse.SUPPRESS:
            value = action.metavar or ("|".join(action.choices) if action.choices else action.dest.upper())
            words = [*action.option_strings[:1], *([] if action.nargs == 0 else [str(value)])]
            rows.append([f"`{' '.join(words)}`", (action.help or "") % vars(action)])
    yield from (f"## {name}", *([f"{summary[0].upper()}{summary[1:].rstrip('.')}."] if summary else []))
    if parser.usage:  # Its first argument is read before the parser runs.
        yield f"`{' '.join((parser.usage % vars(parser)).split())}`"
    yield from [table(["argument", "meaning"], rows)] if rows else []
    for word, subparser in subcommands.items():
        yield from command_section(f"{name} {word}", subparser, subparser.description or "")


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield f"Every command takes `--help`, and `--import FILE_OR_MODULE`: {IMPORT_HELP}."
    yield "`fit`, `validate` and `test` take `--config` and the [config keys](keys.md)."
    for command, summary in COMMANDS.items():
        if command not in CONFIGURED:
            yield from command_section(command, parser_of(command), summary)


def api_page() -> Iterator[str]:
    yield "# Python API"
    yield "Everything here is imported from `gcu_zoo`. Bad input raises `InputError`, a `ValueError`."
    formulas = []
    for name in gcu_zoo.__all__:
        export = getattr(gcu_zoo, name)
        if not export.__module__.startswith("gcu_zoo") or export.__module__.endswith(
            ("formulas", "rivals", "growing_cosine")
        ):
            formulas.append(f"`{name}`")
            continue
        text = docstring_parser.parse(export.__doc__, docstring_parser.DocstringStyle.GOOGLE)
        yield from (f"## `{name}`", text.short_description or "")
        if section := next((key for key, kind in SECTIONS.items() if kind is export), None):
            yield f"Its arguments are the [config keys](keys.md#{section}) under `{section}`."
        elif text.params:
            yield table(["name", "default", "meaning"], argument_rows(export, lambda value: f"`{value!r}`"))
        if text.returns:
            yield f"Returns: {' '.join((text.returns.description or '').split())}"
    yield from ("## Activations", f"[As functions and classes](activations.md): {', '.join(formulas)}.")


def pages() -> dict[str, str]:
    parts = {"keys.md": keys_page(), "commands.md": commands_page(), "api.md": api_page()}
    return {name: "\n\n".join([NOTICE, *page]) + "\n" for name, page in parts.items()}


if __name__ == "__main__":
    for name, page in pages().items():
        (Path(__file__).parents[1] / "docs/reference" / name).write_text(page, encoding="utf-8")
