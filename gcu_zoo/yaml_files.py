"""YAML as people type it, for configs, sweep files and flag values."""

import re
from pathlib import Path
from typing import Any

import yaml

from gcu_zoo.errors import InputError

MAX_BYTES = 1_000_000
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Numbers are decimal. YAML 1.1 would read `1e-4` as text, `010` as 8 and the slice `1:3` as 63."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(("bool", "null", "merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
            if key.tag in (f"{_TAG}bool", f"{_TAG}null"):  # a class may be named `yes` or `None`
                key.tag = f"{_TAG}str"
        return node


_DIGITS = r"\d+(_\d+)*"
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile(r"None$"), ["N"])  # how a W&B agent passes null
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(rf"[-+]?{_DIGITS}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(rf"[-+]?({_DIGITS}\.?\d*|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789")
)
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value))


def parse_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML file."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config.")
    try:
        mapping = yaml.load(content, _Loader)
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise InputError(f"{path} is not valid YAML: {problem}") from error
    if not isinstance(mapping, dict):
        raise InputError(f"{path} holds no `key: value` lines.")
    return mapping
