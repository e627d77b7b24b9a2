"""Carry a replacement through transformers' `save_pretrained` and `from_pretrained`.

`from_pretrained` builds the original architecture and drops the tensors that this has no place for. So the
saved config gets a record of the new activations, which the next replacement finds and restores. It also gets
an entry that makes a plain `from_pretrained` fail with what to call, even where gcu-zoo isn't installed.
"""

import base64
import json
import sys
import warnings
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import nn

from gcu_zoo.activations.matched import Matched
from gcu_zoo.errors import InputError
from gcu_zoo.replace.recognise import ARGUMENTS_MARK, NAME_MARK, activation_label

CONFIG_KEY = "gcu_zoo"
# This names the file of weights. transformers refuses, and prints, a value that is no such file's name.
_WEIGHTS_KEY = "transformers_weights"


def transformers_models(model: nn.Module) -> list[Any]:
    """The transformers models in a network, outermost first. There are none if it was never imported."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, base)]


def record_when_saved(model: nn.Module) -> None:
    for part in transformers_models(model):
        vars(part)["save_pretrained"] = partial(save_with_record, part)


def save_with_record(
    model: Any, /, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any
) -> Any:
    save = partial(type(model).save_pretrained, model, save_directory, is_main_process, *args, **kwargs)
    if not (replacements := dict(_replacements(model))):
        return save()
    if kwargs.get("push_to_hub"):
        raise InputError("this would upload a model that loads with its old activations. Call push_to_hub().")
    way_back = _way_back(next(iter(replacements.values())))
    warnings.warn(way_back, stacklevel=2)
    unrestored = vars(model.config).get(CONFIG_KEY)
    entries = {path: _entry(module) for path, module in replacements.items()}
    vars(model.config)[CONFIG_KEY] = {"activations": entries}
    try:
        result = save()
    finally:
        del vars(model.config)[CONFIG_KEY]
        if unrestored:
            vars(model.config)[CONFIG_KEY] = unrestored
    # transformers leaves this key out when it saves. An adapter is saved without a config.
    if is_main_process and (file := Path(save_directory, "config.json")).exists():
        config = json.loads(file.read_text(encoding="utf-8")) | {_WEIGHTS_KEY: way_back}
        file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    return result


def _way_back(activation: nn.Module) -> str:
    match = ", match=True" if isinstance(activation, Matched) else ""
    return (
        "this model has activations from gcu-zoo, which from_pretrained doesn't build. To load it, call"
        f" model = from_pretrained(..., {_WEIGHTS_KEY}=None), and then gcu_zoo.replace_activations(model,"
        f' "{activation_label(activation)}", example_inputs=...{match}) with the same sites as before.'
    )


class SavedActivations:
    """The records that a model was loaded with. Made before a replacement, so that a bad one stops it."""

    def __init__(self, model: nn.Module) -> None:
        self._records: dict[int, tuple[Any, dict[str, Any]]] = {}
        for part in transformers_models(model):  # An inner model may share the outer one's config.
            if (record := vars(part.config).get(CONFIG_KEY)) and id(part.config) not in self._records:
                self._records[id(part.config)] = part, _read(record)

    def __bool__(self) -> bool:
        return bool(self._records)

    def restore(self) -> None:
        """Give the activations that are as they were saved their constants and parameters."""
        for part, entries in self._records.values():
            record, modules = vars(part.config)[CONFIG_KEY], _modules_by_path(part)
            for path, module in _replacements(part):
                description, state = entries.get(path, (None, {}))
                if description == _describe(module) and _shapes(state) == _shapes(module.state_dict()):
                    module.load_state_dict(state)
                    del entries[path], record["activations"][path]
            # A model that was loaded without its head lacks the head's sites.
            if missing := [
                path
                for path in entries
                if any(name and path.startswith(f"{name}.") for name in modules) or path in modules
            ]:
                warnings.warn(
                    f"this model was saved with other activations at {len(missing)} sites, such as"
                    f" {entries[missing[0]][0]} at {missing[0]}, so it doesn't compute what it did then.",
                    stacklevel=4,
                )
            else:
                del vars(part.config)[CONFIG_KEY]


def _modules_by_path(model: Any) -> dict[str, nn.Module]:
    """Paths leave out the base model's prefix, so that they hold under another head, or under none."""
    modules = model.named_modules(remove_duplicate=False)
    return {path.removeprefix(f"{model.base_model_prefix}."): module for path, module in modules}


def _replacements(model: Any) -> Iterator[tuple[str, nn.Module]]:
    inside: tuple[str, ...] = ()
    for path, module in _modules_by_path(model).items():
        if (isinstance(module, Matched) or hasattr(module, NAME_MARK)) and not path.startswith(inside):
            inside = (f"{path}.",)
            yield path, module


def _describe(module: nn.Module) -> str:
    if isinstance(module, Matched):
        return f"matched {_describe(module.activation)}"
    arguments = getattr(module, ARGUMENTS_MARK, None)
    return activation_label(module) + (f" {dict(sorted(arguments.items()))}" if arguments else "")


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {key: tensor.shape for key, tensor in state.items()}


def _entry(module: nn.Module) -> dict[str, str]:
    entry = {"activation": _describe(module)}
    if state := {key: tensor.cpu().contiguous().clone() for key, tensor in module.state_dict().items()}:
        entry["state"] = base64.b64encode(zlib.compress(safetensors.torch.save(state))).decode()
    return entry


def _read(record: Any) -> dict[str, Any]:
    def state(text: str | None) -> dict[str, Any]:
        return safetensors.torch.load(zlib.decompress(base64.b64decode(text))) if text else {}

    try:
        entries = record["activations"].items()
        return {path: (entry["activation"], state(entry.get("state"))) for path, entry in entries}
    except (KeyError, TypeError, ValueError, AttributeError, zlib.error, SafetensorError) as error:
        raise InputError(f"the entry {CONFIG_KEY!r} of the model's config is damaged: {error!r}") from error
