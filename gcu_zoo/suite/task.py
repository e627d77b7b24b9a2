"""A task of the suite, shipped or the user's: a file with `train` and `COMPARE`."""

import ast
import hashlib
import inspect
import re
import tokenize
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.report.question import metric_mode
from gcu_zoo.user_code import import_user_code

SHIPPED = "photo", "series", "helmholtz", "burgers", "parity", "table", "cnn", "resnet", "transformer"
PICTURE_FILE = "picture.pt"  # A trial saves this for the task's `draw`.
_DEFAULTS = {"tries": 16, "seeds": 8}
_NEEDED, _OPTIONAL = ("metric", "select", "tune"), ("mode", "select_mode", *_DEFAULTS)


@dataclass(frozen=True)
class Task:
    name: str
    module: ModuleType
    is_shipped: bool

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that it passes to `compare`."""
        return _DEFAULTS | self.module.COMPARE

    @property
    def mode(self) -> str:
        return metric_mode(self.arguments["metric"], self.arguments.get("mode"))

    @property
    def description(self) -> str:
        return " ".join((inspect.getdoc(self.module) or f"The task in {self.name}.py.").split())

    @cached_property
    def fingerprint(self) -> str:
        """Of its code, without comments, docstrings and `draw`. It is the same in every Python."""
        with tokenize.open(str(self.module.__file__)) as file:
            lines = file.readlines()
        tree = ast.parse("".join(lines))
        for token in list(tokenize.generate_tokens(iter(lines).__next__)):
            if token.type == tokenize.COMMENT:
                lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]]
        documented = (ast.Module, ast.FunctionDef, ast.ClassDef)
        ignored = [n.body[0] for n in ast.walk(tree) if isinstance(n, documented) and ast.get_docstring(n)]
        ignored += [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "draw"]
        skipped = {line for node in ignored for line in range(node.lineno, (node.end_lineno or 0) + 1)}
        code = [line.rstrip() for number, line in enumerate(lines, 1) if number not in skipped]
        return hashlib.sha256("\n".join([repr(_DEFAULTS), *filter(None, code)]).encode()).hexdigest()[:12]


def find_tasks(names: Sequence[str]) -> list[Task]:
    """From the names of shipped tasks, `all` for all of them, and the paths of Python files."""
    tasks: dict[str, Task] = {}
    for name in (each for given in names for each in (SHIPPED if given.lower() == "all" else [given])):
        task = _users_task(name) if name.lower().endswith(".py") else _shipped_task(name.lower())
        if tasks.setdefault(task.name, task) != task:
            raise InputError(f"two tasks are named {task.name}. Rename {name}.")
    return list(tasks.values())


def _shipped_task(name: str) -> Task:
    if name not in SHIPPED:
        raise InputError(f"{unknown_name('task', name, SHIPPED)} A task of your own is a .py file.")
    return Task(name, import_module(f"gcu_zoo.suite.tasks.{name}"), is_shipped=True)


def _users_task(path: str) -> Task:
    # The name becomes a folder, and a path in LaTeX.
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name := Path(path).stem.lower()):
        raise InputError(f"rename {path}: a task's name has only the letters a to z, digits, '_' and '-'.")
    module = import_user_code(path)
    arguments = getattr(module, "COMPARE", None)
    if not (module and callable(getattr(module, "train", None)) and isinstance(arguments, dict)):
        raise InputError(
            f"{path} is no task: it needs a function train and a dict COMPARE, as the shipped do."
        )
    if missing := [key for key in _NEEDED if not arguments.get(key)]:
        raise InputError(f"COMPARE in {path} lacks {missing[0]!r}.")
    if unknown := [key for key in arguments if key not in _NEEDED + _OPTIONAL]:
        raise InputError(f"COMPARE in {path}: {unknown_name('key', unknown[0], _NEEDED + _OPTIONAL)}")
    if not all(type(arguments.get(key, 3)) is int and arguments.get(key, 3) >= 3 for key in _DEFAULTS):
        raise InputError(f"COMPARE in {path}: tries and seeds are whole numbers, 3 or more.")
    task = Task(name, module, is_shipped=False)
    assert task.mode  # It refuses a metric whose direction is unknown.
    return task
