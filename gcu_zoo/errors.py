"""The error for input that the user can correct."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The command line prints the message alone, without a traceback."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    """An error that offers the nearest right names, or all of them where they are few."""
    names = sorted(known)
    message = f"unknown {kind} {name!r}."
    if nearest := get_close_matches(str(name).lower(), names, n=3, cutoff=0.5):
        message += f" Did you mean {' or '.join(nearest)}?"
    if len(names) <= 30:
        message += f" Known: {', '.join(names)}."
    return InputError(message)
