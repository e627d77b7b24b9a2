"""Keeps the warnings that gcu-zoo gives during a run, for its result, its report and its model card."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from gcu_zoo.data.decoding import READABLE_SUFFIXES, UNREADABLE_SUFFIXES

_PACKAGE = Path(__file__).parents[1]
# A word that is an absolute path or the name of an image, without the punctuation around it.
_PATH = re.compile(
    r"(?<![^\s'\"(\[=])(?:(?:~|\.\.?|[A-Za-z]:)?[/\\]\S+?"
    rf"|[^\s'\"(\[]\S*(?:{'|'.join(map(re.escape, sorted(READABLE_SUFFIXES | UNREADABLE_SUFFIXES)))}))"
    r"(?=[.,:;'\")\]]*(?:\s|$))",
    re.IGNORECASE,
)


class RunWarnings(Callback):
    """As a callback it has its state in the checkpoint, so a resumed run keeps the earlier warnings.

    Args:
        folders: Those that the run uses. Knowing them finds a path that has spaces in it.
    """

    def __init__(self, folders: Iterable[str | Path | None] = ()) -> None:
        self.messages: list[str] = []
        known = (Path(folder).expanduser().absolute() for folder in (*folders, ".", "~") if folder)
        self._folders = sorted((str(folder) for folder in known if folder.name), key=len, reverse=True)

    def state_dict(self) -> dict[str, Any]:
        return {"messages": self.messages}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.messages = list(dict.fromkeys([*state_dict["messages"], *self.messages]))

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Keep each warning, even one that the user's filters hide. Those still decide what is shown."""
        filters, show = list(warnings.filters), warnings.showwarning
        heard = set()

        def hear(message: Warning | str, category: type[Warning], filename: str, *place: Any) -> None:
            if not (issubclass(category, UserWarning) and Path(filename).is_relative_to(_PACKAGE)):
                show(message, category, filename, *place)
            elif str(message) not in heard:
                heard.add(str(message))
                if (text := self._without_paths(str(message))) not in self.messages:
                    self.messages.append(text)
                module = ".".join(Path(filename).relative_to(_PACKAGE.parent).with_suffix("").parts)
                with warnings.catch_warnings():
                    vars(warnings).update(filters=filters, showwarning=show)
                    warnings.warn_explicit(message, category, filename, place[0], module)

        with warnings.catch_warnings():
            warnings.filterwarnings("always", category=UserWarning, module=r"gcu_zoo\.")
            vars(warnings)["showwarning"] = hear
            yield

    def _without_paths(self, text: str) -> str:
        """Results are shared and published, so they name nothing on this machine."""
        for folder in self._folders:
            text = re.sub(rf"(?<![\w/]){re.escape(folder)}", lambda _: f"{os.sep}folder", text)
        return _PATH.sub("<path>", " ".join(text.split()))
