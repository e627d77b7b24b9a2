"""`sites`: name globs, indices and slices."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from gcu_zoo.errors import InputError, unknown_name

Sites = str | int | slice | Sequence[str | int | slice] | None

_INDEX = re.compile(r"[+-]?\d+")
_SLICE = re.compile(r"([+-]?\d+)?:([+-]?\d+)?(?::([+-]?0*[1-9]\d*)?)?")


def parse_sites(sites: Sites) -> list[str] | None:
    """One pattern per item, however Python, YAML or a command line spelled them. None stands for all."""
    if sites is None:
        return None
    if not (patterns := _patterns(sites)):
        raise InputError("sites is empty. Leave it out to replace every site.")
    return patterns


def _patterns(sites: object) -> list[str]:
    match sites:
        case str():
            return [pattern for part in sites.split(",") if (pattern := "".join(part.split()))]
        case int() | float() if not isinstance(sites, bool):
            return [str(sites).removesuffix(".0")]
        case slice():
            return [
                ":".join("" if end is None else str(end) for end in (sites.start, sites.stop, sites.step))
            ]
        case dict() if not any(sites.values()):  # YAML reads an unquoted -3: as a key without a value.
            return _patterns([f"{start}:" for start in sites])
        case Sequence():
            return [pattern for item in sites for pattern in _patterns(item)]
    raise InputError(
        f"sites takes name globs, indices or slices, such as 'layer4.*', 0 or '-3:', not {sites!r}."
    )


def select(names: Sequence[str], patterns: list[str] | None) -> set[int]:
    """The positions in `names` that any pattern picks. Each must pick something."""
    if patterns is None:
        return set(range(len(names)))
    return {position for pattern in patterns for position in _matches(names, pattern)}


def is_name(pattern: str) -> bool:
    return not (_INDEX.fullmatch(pattern) or _SLICE.fullmatch(pattern))


def matches_name(name: str, pattern: str) -> bool:
    """A name also stands for all that is inside it, and for every call of a shared module."""
    return any(fnmatchcase(name.lower(), pattern.lower() + rest) for rest in ("", ".*", "#*"))


def _matches(names: Sequence[str], pattern: str) -> Sequence[int]:
    positions = range(len(names))
    if _INDEX.fullmatch(pattern):
        found: Sequence[int] = [positions[int(pattern)]] if -len(names) <= int(pattern) < len(names) else []
    elif ends := _SLICE.fullmatch(pattern):
        found = positions[slice(*(int(end) if end else None for end in ends.groups()))]
    else:
        if found := [at for at in positions if matches_name(names[at], pattern)]:
            return found
        error = unknown_name("site", pattern, names)
        raise InputError(f"sites: {error} `gcu-zoo inspect` lists the sites and their kinds.")
    if not found:
        raise InputError(f"sites: {pattern} picks none of the {len(names)} sites, numbered from 0.")
    return found
