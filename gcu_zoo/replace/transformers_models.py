"""Carry a replacement through transformers' `save_pretrained` and `from_pretrained`.

`from_pretrained` builds the original architecture and drops the tensors that this has no place for. So the
saved config gets a record of the new activations, which the next replacement finds and restores.
"""

import base64
import sys
import warnings
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import safetensors.torch
from torch import nn

from gcu_zoo.activations.matched import Matched
from gcu_zoo.errors import InputError
from gcu_zoo.replace.norm_scale import APPLIED_MARK
from gcu_zoo.replace.recognise import ARGUMENTS_MARK, NAME_MARK, activation_label

CONFIG_KEY = "gcu_zoo"
WAY_BACK = (
    "transformers' from_pretrained builds this model with its old activations. After it, call"
    " replace_activations with the same arguments (match=True after convert_activations): that restores the"
    " saved activations, and scales no layer again."
)


def transformers_models(model: nn.Module) -> list[Any]:
    """The transformers models in a network, outermost first. There are none if it was never imported."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, base)]


def record_when_saved(model: nn.Module) -> None:
    for part in transformers_models(model):
        vars(part)["save_pretrained"] = partial(save_with_record, part)


def save_with_record(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    save = partial(type(model).save_pretrained, model, *args, **kwargs)
    if not (replacements := dict(_replacements(model))):
        return save()
    warnings.warn(WAY_BACK, stacklevel=2)
    unrestored = vars(model.config).get(CONFIG_KEY)
    scales = {path: vars(module).get(APPLIED_MARK) for path, module in _modules_by_path(model).items()}
    vars(model.config)[CONFIG_KEY] = {
        "activations": {path: _entry(module) for path, module in replacements.items()},
        "norm_scales": {path: factor for path, factor in scales.items() if factor},
    }
    try:
        return save()
    finally:
        del vars(model.config)[CONFIG_KEY]
        if unrestored:
            vars(model.config)[CONFIG_KEY] = unrestored


class SavedActivations:
    """The records that a model was loaded with. Made before a replacement, so that a bad one stops it."""

    def __init__(self, model: nn.Module) -> None:
        self._records: dict[int, tuple[Any, dict[str, Any], dict[str, float]]] = {}
        for part in transformers_models(model):  # An inner model may share the outer one's config.
            if (record := vars(part.config).get(CONFIG_KEY)) and id(part.config) not in self._records:
                self._records[id(part.config)] = part, *_read(record)

    def __bool__(self) -> bool:
        return bool(self._records)

    def restore(self) -> set[nn.Module]:
        """Give the activations that are as they were saved their constants and parameters. Returns those."""
        restored = set()
        for part, entries, scales in self._records.values():
            record, modules = vars(part.config)[CONFIG_KEY], _modules_by_path(part)
            for path in scales.keys() & modules.keys():
                vars(modules[path]).setdefault(APPLIED_MARK, scales[path])
            for path, module in _replacements(part):
                description, state = entries.get(path, (None, {}))
                if description == _describe(module) and _shapes(state) == _shapes(module.state_dict()):
                    module.load_state_dict(state)
                    restored.add(module)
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
        return restored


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


def _read(record: Any) -> tuple[dict[str, Any], dict[str, float]]:
    def state(text: str | None) -> dict[str, Any]:
        return safetensors.torch.load(zlib.decompress(base64.b64decode(text))) if text else {}

    try:
        entries = record["activations"].items()
        return (
            {path: (entry["activation"], state(entry.get("state"))) for path, entry in entries},
            {path: float(factor) for path, factor in record["norm_scales"].items()},
        )
    except (
        KeyError,
        TypeError,
        ValueError,
        AttributeError,
        zlib.error,
        safetensors.SafetensorError,
    ) as error:
        raise InputError(f"the entry {CONFIG_KEY!r} of the model's config is damaged: {error!r}") from error
