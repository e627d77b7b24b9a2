"""YAML as people type it, for configs, sweep files and flag values."""

import math
import re
import reprlib
from pathlib import Path
from typing import Any

import yaml

from gcu_zoo.errors import InputError

# The bound holds with every alias written out, since a few nested ones can stand for billions.
MAX_SIZE = 1_000_000
_SIZE_OF_A_VALUE = 10  # This is added to each value's text, because many tiny values take long to read.
MAX_DEPTH = 32  # The libraries that get a config recurse through it.
_TAG = "tag:yaml.org,2002:"


class InvalidYAML(InputError, yaml.YAMLError):
    """jsonargparse knows it as a YAMLError, and then takes a flag's value for plain text."""


class _Loader(yaml.SafeLoader):
    """Numbers are decimal. YAML 1.1 would read `1e-4` as text, `010` as 8 and the slice `1:3` as 63."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(("bool", "null", "merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._size = 0.0
        self._sizes: dict[yaml.Node, float] = {}

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        event, before = self.peek_event(), self._size
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            self._size += self._sizes.get(node, math.inf)  # Inside its own anchor, an alias has no end.
        else:
            self._size += _SIZE_OF_A_VALUE + len(getattr(event, "value", ""))
            self._sizes[node] = self._size - before
        _refuse_if(self._size > MAX_SIZE, "it is too large, with its aliases written out", event.start_mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            _refuse_if(not isinstance(key, yaml.ScalarNode), "a key is a list or a mapping", key.start_mark)
            _refuse_if(key.value in seen, f"{key.value!r} is set twice", key.start_mark)
            seen.add(key.value)
            if key.tag in (f"{_TAG}bool", f"{_TAG}null"):  # A class may be named `yes` or `None`.
                key.tag = f"{_TAG}str"
        return node


def _refuse_if(condition: bool, problem: str, mark: Any) -> None:
    if condition:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


_DIGITS = r"\d+(_\d+)*"
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile(r"None$"), ["N"])  # A W&B agent passes null so.
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(rf"[-+]?{_DIGITS}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(rf"[-+]?({_DIGITS}\.?\d*|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789")
)
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value))


def parse_yaml(text: str) -> Any:
    return _load(text, reprlib.repr(text))


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML file."""
    with path.open("rb") as file:
        content = file.read(MAX_SIZE + 1)
    if len(content) > MAX_SIZE:
        raise InputError(f"{path} is over {MAX_SIZE:,} bytes, too large for a config.")
    mapping = _load(content, path)
    if not isinstance(mapping, dict):
        raise InputError(f"{path} holds no `key: value` lines.")
    return mapping


def _load(content: str | bytes, name: object) -> Any:
    try:
        return _shallow(yaml.load(content, _Loader), MAX_DEPTH)
    except RecursionError as error:
        raise InvalidYAML(f"{name} is nested over {MAX_DEPTH} levels deep.") from error
    # PyYAML lets the others through for a value that doesn't fit its tag, such as `!!int x`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        problem = " ".join(re.sub(r'in "<\w+ string>", ', "at ", str(error)).split())
        raise InvalidYAML(f"{name} is not valid YAML: {problem}") from error


def _shallow(value: Any, levels: int) -> Any:
    if levels < 0:
        raise RecursionError
    for part in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    ):
        _shallow(part, levels - 1)
    return value
