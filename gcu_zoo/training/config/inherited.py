"""The config that a checkpoint, a run folder or starting weights bring along."""

from pathlib import Path
from typing import Any

from gcu_zoo.errors import InputError
from gcu_zoo.files import user_path
from gcu_zoo.flags import as_plain
from gcu_zoo.models import timm_models
from gcu_zoo.models.registry import model_name
from gcu_zoo.runs.checkpoint import Checkpoint
from gcu_zoo.runs.folder import RunFolder
from gcu_zoo.runs.setting import PRECISION, value_of
from gcu_zoo.runs.upgrade import upgraded_model_keys
from gcu_zoo.training.config.layers import Layer
from gcu_zoo.training.config.parser import DIAGNOSTICS, FROM_DATA
from gcu_zoo.training.starting_weights import starting_weights
from gcu_zoo.zoo.checkpoints import load_checkpoint
from gcu_zoo.zoo.weight_format import USUAL_FRAMING

# A checkpoint is a weights file, so the classes that it names here are never imported.
OBJECT_KEYS = {"accelerator", "strategy", "logger", "callbacks", "plugins", "profiler"}
NOT_INHERITED = {"run_dir", "resume", "ckpt_path"}


def open_checkpoint(file_or_run: str | Path) -> Checkpoint:
    path = user_path(file_or_run)
    path = RunFolder(path).checkpoint_file if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path}. One is written at the end of each epoch.")
    return load_checkpoint(path)


def home_of(checkpoint: Checkpoint) -> RunFolder | None:
    """The run folder that this is the last checkpoint of."""
    folder = RunFolder.of_checkpoint(checkpoint.path.resolve())
    return folder if folder and folder.record() else None


def checkpoint_layer(checkpoint: Checkpoint, command: str) -> Layer:
    if command == "fit" and (home := home_of(checkpoint)) and home.config_file.exists():
        return folder_layer(home)
    config = checkpoint.about["config"]
    trainer = {key: value for key, value in config.get("trainer", {}).items() if key not in OBJECT_KEYS}
    layer: dict[str, Any] = {
        "model": {
            key: value for key, value in upgraded_model_keys(config["model"]).items() if key not in FROM_DATA
        },
        "data": config.get("data"),
        "trainer": trainer if command == "fit" else {"precision": trainer.get("precision")},
    }
    if command == "fit":
        layer |= {key: config[key] for key in ("seed_everything", *DIAGNOSTICS) if key in config}
    if "'class_path'" in repr(layer):
        raise InputError(f"{checkpoint.path} names a class to import, which a checkpoint may not do.")
    return str(checkpoint.path), layer


def folder_layer(folder: RunFolder) -> Layer:
    spent = NOT_INHERITED | ({"publish_to"} if folder.result_file.exists() else set())
    config = _stored_config(folder)
    return str(folder.config_file), {key: value for key, value in config.items() if key not in spent}


def _stored_config(folder: RunFolder) -> dict[str, Any]:
    config = folder.config() or {}
    model = config.get("model")
    return config | ({"model": upgraded_model_keys(model)} if isinstance(model, dict) else {})


def settled_layer(folder: RunFolder) -> Layer:
    """What a run's first machine or release chose for it, which it keeps unless its configs say otherwise."""
    setting = (folder.record() or {}).get("setting", {})
    model = _stored_config(folder).get("model") or {}
    kept = {
        f"model.{key}": model[key]
        for key in ("match", "freeze_norm_statistics", "weighted_smoothing")
        if key in model
    }
    return str(folder.record_file), {PRECISION: setting.get(PRECISION), **kept}


def framing_layer(folder: RunFolder) -> Layer:
    """A run keeps the framing that its starting weights brought, which may be gone by now."""
    setting = (folder.record() or {}).get("setting", {})
    return str(folder.record_file), {f"data.{key}": value_of(setting, f"data.{key}") for key in USUAL_FRAMING}


def pretrained_layer(arch: str) -> Layer:
    """A distilled timm model answers as its original does, so it is evaluated as that is."""
    is_timms = (arch := model_name(arch)).startswith(timm_models.PREFIX)
    return arch, {"data": timm_models.pretrained_framing(arch) if is_timms else {}}


def weights_layer(source: str, command: str) -> Layer:
    """Weights that were trained with the default framing leave a new run its own."""
    weights = starting_weights(source)
    # The range of pixels is that of the files, which may be others now.
    usual = {key: value for key, value in USUAL_FRAMING.items() if command != "fit" and key != "pixel_range"}
    data = as_plain({"image_size": weights.image_size, **usual, **weights.framing})
    return source, {"model": weights.model_args | {"match": None}, "data": data}
