"""Read a W&B sweep file, and turn its grid into arguments for `fit`."""

import json
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

import yaml

from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.flags import as_flags, leaves
from gcu_zoo.yaml_files import parse_yaml, read_yaml

MAX_TRIALS = 2000
SEED = "seed_everything"
_KEYS = ("program", "command", "method", "parameters", "metric", "name", "description", "project", "entity")
_KEYS_FOR_THE_SERVER = ("early_terminate", "controller", "scheduler", "job", "apiVersion")
_SET_BY_THE_SWEEP = ("run_dir", "resume", "ckpt_path", "print_config", "publish_to")
_ARGS = ("${args}", "${args_no_equals}")
_EXAMPLE = "command: ['${env}', gcu-zoo, fit, --config, quickstart, '${args}']"


@dataclass(frozen=True)
class Sweep:
    words: list[str]  # fit's arguments that every trial shares
    imports: list[str]
    points: list[dict[str, Any]]  # each trial's swept values
    environment: dict[str, str]


def read_sweep(path: Path, flags: Sequence[str] = (), seeds: int | None = None) -> Sweep:
    """`flags` are further arguments for `fit`. They beat fixed values, and may not name swept ones.

    With `seeds`, that many seeds from 0 take the place of the file's.
    """
    if seeds is not None and not 0 < seeds <= MAX_TRIALS:
        raise InputError(f"--seeds must be from 1 to {MAX_TRIALS:,}, not {seeds}.")
    if seeds and SEED in _flag_keys(flags):
        raise InputError(f"give --seeds or --{SEED}, not both.")
    content = read_yaml(path)
    try:
        _check_top_level(content)
        axes = dict(_axes(content.get("parameters")))
        command = _command_words(content)
        if seeds:
            axes[SEED] = range(seeds)
        size = math.prod(map(len, axes.values()))
        size = min(size, content.get("run_cap") or size)
        if size > MAX_TRIALS:
            raise InputError(f"its grid has {size:,} trials, and the limit is {MAX_TRIALS:,}. Split it up.")
        _check_overlaps(axes, command, flags)
    except InputError as error:
        raise InputError(f"sweep {path}: {error}") from None
    fixed = {name: values[0] for name, values in sorted(axes.items()) if len(values) == 1}
    imports, words = _take_imports([*command, *as_flags(fixed), *flags])
    # Seeds change slowest, so that a sweep stopped early has covered its settings evenly.
    names = sorted((name for name in axes if name not in fixed), key=lambda name: name != SEED)
    grid = islice(product(*(axes[name] for name in names)), size)
    points = [dict(zip(names, values, strict=True)) for values in grid]
    variables = {"WANDB_PROJECT": "project", "WANDB_ENTITY": "entity", "WANDB_RUN_GROUP": "name"}
    environment = {variable: str(content[key]) for variable, key in variables.items() if content.get(key)}
    return Sweep(words, imports, points, environment)


def _check_top_level(content: Mapping[str, Any]) -> None:
    if "parameters" not in content and "method" not in content:
        raise InputError(
            "it has no `method` or `parameters`. `gcu-zoo config sweeps/activations` shows a sweep."
        )
    for key in content:
        if key in _KEYS_FOR_THE_SERVER:
            warnings.warn(f"the sweep's `{key}` needs W&B's server, and is ignored.", stacklevel=1)
        elif key not in (*_KEYS, "run_cap"):
            raise unknown_name("key", key, (*_KEYS, "run_cap"))
    if str(method := content.get("method")).lower() != "grid":
        raise InputError(
            f"only `method: grid` runs here, and this has {method or 'no method'}. "
            "Random and Bayesian searches run with `wandb sweep` and `wandb agent`."
        )
    if (cap := content.get("run_cap")) is not None and not (type(cap) is int and cap > 0):
        raise InputError(f"run_cap must be a whole number above 0, not {cap!r}.")


def _axes(parameters: object, prefix: str = "") -> Iterator[tuple[str, Sequence[Any]]]:
    if not isinstance(parameters, dict) or not parameters:
        raise InputError("`parameters` must name at least one, as in `model.lr: {values: [0.001, 0.01]}`.")
    seen = set()
    for key, spec in parameters.items():
        name = f"{prefix}{key}"
        nested = isinstance(spec, dict) and set(spec) == {"parameters"}
        for axis in _axes(spec["parameters"], f"{name}.") if nested else [(name, _values(name, spec))]:
            if axis[0] in seen:
                raise InputError(f"the parameter {axis[0]} is given twice.")
            seen.add(axis[0])
            yield axis


def _values(name: str, spec: object) -> Sequence[Any]:
    match spec:
        case {"value": value, **rest} if rest in ({}, {"distribution": "constant"}):
            return [value]
        case {"values": [_, *_] as values, **rest} if rest in ({}, {"distribution": "categorical"}):
            return values
        case {"min": int(low), "max": int(high), **rest} if rest in ({}, {"distribution": "int_uniform"}):
            if 0 <= high - low < MAX_TRIALS:
                return range(low, high + 1)
            raise InputError(f"{name} must have from 1 to {MAX_TRIALS:,} values, not {low} to {high}.")
    raise InputError(
        f"{name} needs `value: X`, `values: [X, Y]`, or a whole-number `min` and `max`, not {spec!r}."
    )


def _command_words(content: Mapping[str, Any]) -> list[str]:
    """The command's arguments to `fit`, apart from the parameters."""
    program, command = content.get("program"), content.get("command")
    if command is None and program in (None, "gcu-zoo"):
        return []
    if not isinstance(command, list):
        raise InputError(f"it must run `gcu-zoo fit`, with a list such as: {_EXAMPLE}")
    words = [word if isinstance(word, str) else json.dumps(word) for word in command]
    words = [
        re.sub(r"\$\{envvar:(\w*)\}", _variable, str(program) if w == "${program}" else w) for w in words
    ]
    start = words.index("fit") if "fit" in words else 0
    launcher = [Path(word).name for word in words[:start] if word not in ("${env}", "env", "/usr/bin/env")]
    if not re.fullmatch(r"gcu-zoo|(\$\{interpreter\}|python[\d.]*) -m gcu_zoo", " ".join(launcher)):
        raise InputError(f"its command must be `gcu-zoo fit`, as in: {_EXAMPLE}")
    words = words[start + 1 :]
    if [word for word in words if re.fullmatch(r"\$\{.*\}", word)] not in ([_ARGS[0]], [_ARGS[1]]):
        raise InputError("its command must pass the parameters once, by ${args} or ${args_no_equals}.")
    return [word for word in words if word not in _ARGS]


def _variable(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise InputError(f"its command uses the environment variable {match[1]}, which is not set.")
    return os.environ[match[1]]


def _take_imports(words: Sequence[str]) -> tuple[list[str], list[str]]:
    imports, rest, remaining = [], [], iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name == "--import":
            imports.append(value if equals else next(remaining, ""))
        else:
            rest.append(word)
    return imports, rest


def _flag_keys(words: Sequence[str]) -> Iterator[str]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            value = value if equals else following
            try:
                yield from dict(leaves({name.rstrip("+"): parse_yaml(value) if value[:1] == "{" else None}))
            except yaml.YAMLError:  # fit explains what is wrong with the value
                yield name


def _check_overlaps(axes: Mapping[str, Sequence[Any]], command: Sequence[str], flags: Sequence[str]) -> None:
    """No key may get a swept value and also another one."""
    keys = {
        name: {key for value in values for key, _ in leaves({name: value})} for name, values in axes.items()
    }
    sources = {f"the parameter {name}": found for name, found in keys.items()}
    sources |= {"the file's command": set(_flag_keys(command)), "your flags": set(_flag_keys(flags))}
    for source, found in sources.items():
        if taken := found.intersection(_SET_BY_THE_SWEEP):
            raise InputError(f"{source} can't set {min(taken)}: each trial gets its own folder under --out.")
    for name in (name for name, values in axes.items() if len(values) > 1):
        if name == "import":
            raise InputError("`import` can't be swept. Import every file, and sweep the names they register.")
        for source, found in sources.items():
            for swept, other in product(sorted(keys[name] - {"config"}), sorted(found)):
                nested = f"{swept}.".startswith(f"{other}.") or other.startswith(f"{swept}.")
                if nested and source != f"the parameter {name}":
                    raise InputError(
                        f"{swept} is swept, so {source} can't set {other} too. "
                        "To change the grid, edit the file; `gcu-zoo config NAME` prints a shipped one."
                    )
