"""The configs and sweep files inside the package, found by name."""

from importlib.resources import files
from pathlib import Path

from gcu_zoo.errors import InputError, unknown_name


def shipped_configs() -> dict[str, Path]:
    root = Path(str(files("gcu_zoo.configs")))
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in sorted(root.rglob("*.yaml"))}


def find_config(name_or_path: str) -> Path:
    """The file at that path, or else the shipped config of that name."""
    path = Path(name_or_path).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = shipped_configs()
    name = name_or_path.lower().removesuffix(".yaml")
    if name not in shipped:
        raise InputError(f"no file {name_or_path}, and {unknown_name('shipped config', name, shipped)}")
    return shipped[name]
