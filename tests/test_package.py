"""The shape of the package: the direction of its imports, and what it exports."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gcu_zoo

PACKAGE = Path(gcu_zoo.__file__).parent
ROOT = PACKAGE.parent
FOLDERS = re.findall(
    r"^\| `(\w+)/`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.MULTILINE
)
SOURCES = [
    path
    for path in PACKAGE.rglob("*.py")
    if path.name not in ("__main__.py", "__init__.py") or path.parent != PACKAGE
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def level(name):
    """The files at the top of the package come straight after compat/."""
    return FOLDERS.index(name) if name in FOLDERS else 0.5


def test_the_architecture_page_lists_every_folder():
    assert sorted(FOLDERS) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


def test_a_folder_imports_only_from_those_above_it():
    upwards = [
        (str(path.relative_to(PACKAGE)), name)
        for path in SOURCES
        for name in imports_of(path)
        if name.startswith("gcu_zoo.")
        and level(name.split(".")[1]) > level(path.relative_to(PACKAGE).parts[0])
    ]
    assert upwards == []


def test_other_libraries_private_names_stay_in_compat():
    private = re.compile(
        r"\b(?<!\.)(torch|nn|lightning|timm|wandb|jsonargparse|trainer|parser|PIL|Image)(\.\w+)*\._[a-zA-Z]\w*"
    )
    outside = [path for path in SOURCES if path.parent.name != "compat"]
    assert [m[0] for path in outside for m in private.finditer(path.read_text(encoding="utf-8"))] == []


@pytest.mark.slow
def test_runs_and_report_import_no_torch():
    modules = [
        f"gcu_zoo.{path.parent.name}.{path.stem}"
        for path in SOURCES
        if path.parent.name in ("runs", "report")
    ]
    script = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


OURS = [name for name in gcu_zoo.__all__ if getattr(gcu_zoo, name).__module__.startswith("gcu_zoo")]


@pytest.mark.parametrize("name", OURS)
def test_an_export_documents_its_arguments_and_is_on_the_api_page(name):
    export = getattr(gcu_zoo, name)
    text = f"{export.__doc__ or ''}{inspect.isclass(export) and export.__init__.__doc__ or ''}"
    parameters = [] if name == "InputError" else inspect.signature(export).parameters
    assert (
        text
        and [p for p in parameters if p not in ("x", "inplace") and not re.search(rf"\b{p}: ", text)] == []
    )
    assert f"`{name}" in (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_type_checker_sees_every_exports_type(tmp_path):
    lines = ["import gcu_zoo", *(f"reveal_type(gcu_zoo.{name})" for name in gcu_zoo.__all__), "gcu_zoo.fitt"]
    (tmp_path / "user.py").write_text("\n".join(lines))
    printed = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "user.py"], cwd=ROOT, capture_output=True, text=True
    ).stdout
    assert printed.count("Revealed type") == len(gcu_zoo.__all__)
    assert 'Revealed type is "Any"' not in printed
    assert printed.count(": error:") == 1 and "fitt" in printed
