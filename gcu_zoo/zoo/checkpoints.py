"""Weights from a training run, with a recipe that names nothing on the machine it ran on."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from gcu_zoo.activations.registry import NATIVE
from gcu_zoo.data.unlabelled import UNLABELLED
from gcu_zoo.errors import InputError
from gcu_zoo.replace.selection import parse_sites
from gcu_zoo.runs.checkpoint import Checkpoint
from gcu_zoo.runs.folder import RunFolder
from gcu_zoo.runs.result import FIGURES, FINISHED
from gcu_zoo.runs.setting import OPTIONAL_KEYS
from gcu_zoo.runs.upgrade import unrecorded_base_model
from gcu_zoo.zoo.base_model import BaseModel
from gcu_zoo.zoo.weight_format import USUAL_FRAMING, Weights, damaged

# Lists of what goes out, not of what stays, so that a key added later can't leak.
_RECIPE_KEYS = {
    "model": "norm_scale pretrained optimizer lr lr_decay schedule momentum weight_decay norm_weight_decay"
    " label_smoothing class_weights distil freeze freeze_epochs backbone_lr_scale ema init_scale",
    "data": f"dataset batch_size image_size augment val_fraction split_seed {' '.join(USUAL_FRAMING)}"
    " labels file_column label_column split_column group_column"
    " auto_augment mixup cutmix",
    "trainer": "max_epochs max_steps precision accumulate_grad_batches gradient_clip_val"
    " gradient_clip_algorithm sync_batchnorm limit_train_batches limit_val_batches limit_test_batches",
}
_KEYS_IN_EFFECT = "freeze_norm_statistics", "weighted_smoothing"
# The recipe has this key where the user registered an activation.
OWN_ACTIVATION_KEY = "activation_code_fingerprint"
_METRIC_KEYS = " ".join([*FIGURES, "split dataset epochs parameters"])
_RESULT_KEYS = "seed processes hardware versions train_seconds train_samples"
_SETTING_NAMES = {
    "global_batch_size": "global_batch_size",
    "norm_batch_size": "norm_batch_size",
    "continued_from": "continued_from",
    "data.fingerprint": "data_fingerprint",
    "code": "code_fingerprint",
    "activation_code": OWN_ACTIVATION_KEY,
    "model.weights": "starting_weights_sha256",
}


def load_checkpoint(path: Path) -> Checkpoint:
    return Checkpoint(path, _load(path))


def read_checkpoint(path: Path) -> Weights:
    checkpoint = load_checkpoint(path)
    about: Any = checkpoint.about
    if about.get("image_size") is None:
        raise InputError(
            f"{path} records no image_size. Give Classifier one when you train without ImageData."
        )
    folder = RunFolder.of_checkpoint(path.absolute())
    result = (folder and folder.result()) or {}
    try:
        return Weights(
            model_args=_model_args(checkpoint.model_arguments),
            state_dict=checkpoint.network_state,
            metrics=_metrics(result),
            recipe=_recipe(about, result),
            warnings=result.get("warnings", []),
            base_model=_base_model(about),
            **{key: about[key] for key in ("classes", "image_size", "mean", "std")},
            framing=about,
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise damaged(path, error) from error


def _base_model(about: dict[str, Any]) -> BaseModel | None:
    if "base_model" in about:
        return BaseModel(**about["base_model"])
    return BaseModel.of(arch) if (arch := unrecorded_base_model(about)) else None


def _metrics(result: dict[str, Any]) -> dict[str, Any]:
    if result.get("status") != FINISHED:
        return {}
    if result.get("dataset") == UNLABELLED:  # It was scored against its original's answers.
        return _pick(result, "samples split epochs parameters") | {"agreement": result["accuracy"]}
    return _pick(result, _METRIC_KEYS)


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch.load doesn't check the checksums.
                raise zipfile.BadZipFile
        except Exception as error:
            raise InputError(f"{path} is damaged, or not a checkpoint.") from error
        file.seek(0)
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise InputError(
                f"{path} is not a checkpoint of gcu-zoo, which holds only plain data."
            ) from error


def _model_args(saved: dict[str, Any]) -> dict[str, Any]:
    """In their one spelling, as far as that needs no registry: users' names may not be imported."""
    names = {
        key: str(saved.get(key) or NATIVE).strip().lower() for key in ("conv_activation", "dense_activation")
    }
    names = {key: NATIVE if name == "none" else name for key, name in names.items()}
    return saved | names | {"arch": saved["arch"].strip().lower(), "sites": parse_sites(saved.get("sites"))}


def _recipe(about: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    config = about.get("config") or {}
    recipe: dict[str, Any] = {
        name: _pick(config.get(name) or {}, keys) for name, keys in _RECIPE_KEYS.items()
    }
    # An option that is off goes unlisted.
    for name in "model", "data":
        recipe[name] = {k: v for k, v in recipe[name].items() if v != OPTIONAL_KEYS.get(f"{name}.{k}")}
    if labels := recipe["data"].get("labels"):
        recipe["data"]["labels"] = (
            _table_name(labels) if isinstance(labels, str) else [*map(_table_name, labels)]
        )
    setting = (result or about.get("run", {})).get("setting") or {}
    recipe["data"] |= {key: setting[f"data.{key}"] for key in ("image_size", "augment") if setting}
    # The setting has these only where they had an effect.
    recipe["model"] |= {key: setting[f"model.{key}"] for key in _KEYS_IN_EFFECT if f"model.{key}" in setting}
    if (start := (config.get("model") or {}).get("weights")) and start.startswith(("hf-hub:", "wandb:")):
        recipe["model"]["weights"] = start
    from_setting = {name: setting[key] for key, name in _SETTING_NAMES.items() if setting.get(key)}
    return recipe | _pick(about, "started_from") | {"run": _pick(result, _RESULT_KEYS) | from_setting}


def _table_name(path: str) -> str:
    """A table under the data's root is named from there. Of any other, only the file's name goes out."""
    return Path(path).name if Path(path).is_absolute() or ".." in Path(path).parts else path


def _pick(values: dict[str, Any], keys: str) -> dict[str, Any]:
    return {key: values[key] for key in keys.split() if values.get(key) is not None}
