"""Which of the user's code a run uses: its architecture, its data set, its activations and its callbacks."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from gcu_zoo.activations.monotone import PREFIX
from gcu_zoo.activations.registry import list_activations, registered_source
from gcu_zoo.data.registry import dataset_factory
from gcu_zoo.reuse.fingerprint import Fingerprint, digest_of, registered
from gcu_zoo.reuse.reading import Reading
from gcu_zoo.reuse.same_start import on_copies
from gcu_zoo.runs.setting import ACTIVATION_CODE, CODE, Setting, acting_objects
from gcu_zoo.training.config.description import RunDescription
from gcu_zoo.user_code import files_digest, is_own_module, patches

# Their readers open these without Python, so such a file counts wherever the code names it. Any other
# that it only names may be its output, which must not change the setting of a run that resumes.
_OPENED_UNSEEN = ".safetensors", ".h5", ".hdf5", ".parquet", ".onnx"
# By the digest that some code had after a run of this process, its digest before, and what it read.
_before_it_ran: dict[str, tuple[str, dict[str, str | None]]] = {}


class _Part:
    """The code behind one entry of a setting."""

    def __init__(self, built: list[object], others: Iterable[object] = ()) -> None:
        self.roots = [*built, *others]
        self.found, self.built = Fingerprint(*self.roots, portable=True), Fingerprint(*built, portable=True)
        # Where the fingerprint can't see everything, any edit to the imported files counts.
        digest = digest_of([self.found.digest, files_digest()]) if self.found.unknown else self.found.digest
        self.digest, self.read = _before_it_ran.get(self.found.digest, (digest, {}))

    @contextmanager
    def watched(self) -> Iterator[None]:
        for function in self.built.caches:
            function.cache_clear()
        with Reading(self.built.strings, codes=self.built.codes) as reading:
            yield
        self.read = self.read | {
            key: digest
            for key, digest in reading.read.items()
            if digest and (key not in reading.guessed or key.endswith(_OPENED_UNSEEN))
        }

    @property
    def entry(self) -> str | None:
        """A setting has no paths, so what was read counts by its content alone."""
        read = f"-{digest_of(sorted(map(str, self.read.values())))}" if self.read else ""
        return self.digest + read if self.roots else None

    def remember(self) -> None:
        after = Fingerprint(*self.roots, portable=True)
        if after.digest != self.found.digest and set(self.found.arrays) <= set(after.arrays):
            _before_it_ran[after.digest] = self.digest, self.read


class OwnCode:
    """The user's code that a run uses, fingerprinted before any of it runs."""

    def __init__(self, run: RunDescription) -> None:
        model, trainer = run.config["model"], run.config["trainer"]
        acting = acting_objects(trainer, "callbacks", "plugins", "strategy", "accelerator")
        built = [
            *_named([model["arch"]]),
            *(_own_class(spec["class_path"]) for spec in acting),
            *_named((model["arch_args"] or {}).values()),
        ]
        # What a data set reads is in the data's own fingerprint.
        others = [dataset_factory(run.config["data"]["dataset"]), *(patch for _, patch in patches())]
        activations = (
            model["conv_activation"],
            model["dense_activation"],
            *(model["activation_args"] or {}).values(),
        )
        self._parts = {
            CODE: _Part([*filter(None, built)], filter(None, others)),
            ACTIVATION_CODE: _Part(_named(activations)),
        }

    @property
    def entries(self) -> dict[str, str | None]:
        return {key: part.entry for key, part in self._parts.items()}

    @contextmanager
    def watched(self) -> Iterator[None]:
        """For the block that builds the run: the files and the variables that it reads count too."""
        with ExitStack() as stack:
            for part in self._parts.values():
                if part.built.codes:
                    stack.enter_context(part.watched())
            yield

    def on_copies(self) -> AbstractContextManager[Any]:
        """For a block that only checks the run, and must leave the code as the next run would find it."""
        return on_copies(Fingerprint(*(part.roots for part in self._parts.values()), quick=True))

    @contextmanager
    def running(self) -> Iterator[None]:
        """For the block that trains: a counter or a cache that it fills is no edit to a script's next run."""
        try:
            yield
        finally:
            for part in self._parts.values():
                part.remember()


def user_code_record(setting: Setting, parameters: int) -> dict[str, Any] | None:
    """What a run's record keeps under USER_CODE, where it has imported any code."""
    if not (files := files_digest()):
        return None
    own = [name for name in list_activations() if registered_source(name)]
    record = {"files": files, "activations": [*own, *(PREFIX + name for name in own)], "by_value": True}
    return record | ({"parameters": parameters} if "-" in (setting[CODE] or "") else {})


def _named(values: Iterable[object]) -> list[object]:
    return list(registered(sorted({value.strip().lower() for value in values if isinstance(value, str)})))


def _own_class(class_path: str) -> object:
    module, _, name = class_path.rpartition(".")
    return getattr(sys.modules.get(module), name, None) if is_own_module(module) else None
