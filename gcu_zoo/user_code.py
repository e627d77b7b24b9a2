"""`--import`, the one way in for users' own `register_*` calls, and which code is the user's."""

import ast
import hashlib
import importlib
import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from gcu_zoo.errors import InputError

# These are never the user's code, even where they run from a checkout.
_LIBRARIES = "gcu_zoo", "torch", "torchvision", "timm", "lightning", "numpy"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_HARMLESS = "sys", "logging", "warnings"  # A call into one of these modules is no patch.

# By source, its modules with their text as it was imported, since the files may be edited later.
_imported: dict[str, dict[ModuleType, bytes]] = {}


def import_user_code(source: str) -> ModuleType | None:
    """Run a Python file or import a module, once. Returns the module, unless it has no file."""
    from gcu_zoo.process_state import private_randomness  # It loads torch, which `gcu-zoo --help` doesn't.

    is_file = source.lower().endswith(".py") or Path(source).is_file()
    source = str(Path(source).expanduser().resolve()) if is_file else source
    if source in _imported:
        return next(iter(_imported[source]), None)
    loaded_before = set(sys.modules)
    try:
        # What a file draws at random, and so its fingerprint, is then the same in every process.
        with private_randomness():
            module = _run_file(Path(source)) if is_file else _import_module(source)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise InputError(f"--import {source}: {type(error).__name__}: {error}{where}") from error
    _imported[source] = {each: Path(file).read_bytes() for each, file in _own_modules(module, loaded_before)}
    return next(iter(_imported[source]), None)


def import_flags() -> list[str]:
    """The flags that repeat this process's imports in another one."""
    return [word for source in _imported for word in ("--import", source)]


def files_digest() -> str | None:
    """A digest of the whole imported files. Older runs are recognised by it, so it never changes."""
    files = {module.__file__: text for modules in _imported.values() for module, text in modules.items()}
    texts = sorted(text.replace(b"\r\n", b"\n") for text in files.values())
    return hashlib.sha256(b"\0".join(texts)).hexdigest()[:16] if texts else None


def is_own(namespace: Mapping[str, Any]) -> bool:
    """Whether a module's variables are the user's: given to `--import`, or neither installed nor Python's."""
    top, spec = str(namespace.get("__name__")).partition(".")[0], namespace.get("__spec__")
    if top in _LIBRARIES:
        return False
    imported = (module.__name__.partition(".")[0] for modules in _imported.values() for module in modules)
    if top in ("__main__", "__mp_main__") or top in imported:
        return True
    # A package may be a bare folder.
    file = namespace.get("__file__") or next(
        iter(getattr(spec, "submodule_search_locations", None) or ()), None
    )
    if file is None:
        # Code that was given to exec has no file.
        return top not in sys.modules and top not in sys.stdlib_module_names
    is_python = file.startswith(_STANDARD_LIBRARY) or file in ("built-in", "frozen")
    return not (is_python or "site-packages" in file or "dist-packages" in file)


def is_own_module(name: str) -> bool:
    return is_own(getattr(sys.modules.get(name), "__dict__", {"__name__": name}))


def patches() -> Iterator[tuple[str, FunctionType]]:
    """The imported statements that may change a library for every run, as `nn.ReLU.forward = f` does.

    Each comes with its place, and as a function that is never called but can be fingerprinted.
    """
    for module, text in (item for modules in _imported.values() for item in modules.items()):
        file = Path(str(module.__file__))
        for statement in _run_on_import(ast.parse(text) if file.suffix == ".py" else ast.Module([], [])):
            if _is_patch(statement, vars(module)):
                code = compile(ast.Module([statement], []), "", "exec")
                yield f"line {statement.lineno} of {file.name}", FunctionType(code, vars(module))


def _run_on_import(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        is_for_scripts = isinstance(child, ast.If) and ast.unparse(child.test) == "__name__ == '__main__'"
        if not (is_for_scripts or isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)):
            yield from [child] if isinstance(child, ast.stmt) else []
            yield from _run_on_import(child)


def _is_patch(statement: ast.stmt, namespace: Mapping[str, Any]) -> bool:
    """Whether it assigns into a module or a class, or calls one for its effect."""
    match statement:
        case ast.Expr(ast.Call(target)):
            if "register_" in (called := ast.unparse(target)) and "hook" not in called:
                return False
        case ast.Assign([ast.Attribute() | ast.Subscript() as target, *_]):
            pass
        case _:
            return False
    root = next((node.id for node in ast.walk(target) if isinstance(node, ast.Name)), "")
    value = namespace.get(root)
    is_its_own_class = isinstance(value, type) and value.__module__ == namespace["__name__"]
    is_code = isinstance(value, ModuleType | type | FunctionType) and not is_its_own_class
    return root in ("setattr", "exec") or (is_code and root not in _HARMLESS)


def _own_modules(module: ModuleType, loaded_before: set[str]) -> Iterator[tuple[ModuleType, str]]:
    """The module, and those that it loaded from its package and, unless installed, from beside it."""
    if not (file := vars(module).get("__file__")):
        return
    yield module, file
    package = module.__name__.partition(".")[0]
    folder = Path(file).parents[module.__name__.count(".") + hasattr(module, "__path__")]
    installed = folder.name in ("site-packages", "dist-packages")
    for name in sorted(sys.modules.keys() - loaded_before):
        top = name.partition(".")[0]
        if top == package or not (installed or top in loaded_before):
            path = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
            if path == folder / f"{top}.py" or path.is_relative_to(folder / top):
                yield sys.modules[name], str(path)


def _import_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _run_file(path: Path) -> ModuleType:
    name = f"gcu_zoo_user_{len(_imported)}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("not a Python file")
    sys.path.append(str(path.parent))  # The file may import its neighbours.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
