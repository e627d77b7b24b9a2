"""The setting of a run that is about to start. `runs/setting.py` declares which keys belong to it."""

from typing import Any

from gcu_zoo.compat.lightning_internals import syncs_batch_norm
from gcu_zoo.models.registry import model_name
from gcu_zoo.replace.norm_scale import parse_norm_scale
from gcu_zoo.runs.setting import (
    CODE,
    GLOBAL_BATCH,
    NORM_BATCH,
    callback_entries,
    norm_batch_size,
    setting_of,
)
from gcu_zoo.training.assembly import Assembly
from gcu_zoo.training.classifier import Classifier
from gcu_zoo.training.config.description import RunDescription
from gcu_zoo.training.network import UNTOUCHED, activation_choice, has_batch_norm
from gcu_zoo.training.starting_weights import starting_weights


def run_setting(run: RunDescription, built: Assembly) -> dict[str, Any]:
    data, trainer = built.data, built.trainer
    sections = {
        "model": _model_values(run, built.model),
        # ImageData keeps each of its arguments, in its one spelling, under the same name.
        "data": {key: getattr(data, key) for key in run.config["data"]}
        | {"val_fraction": data.val_fraction or None},
        "trainer": run.config["trainer"]
        | {"max_epochs": trainer.max_epochs, "sync_batchnorm": syncs_batch_norm(trainer)},
    }
    values = {f"{name}.{key}": sections[name][key] for name in sections for key in sections[name]}
    setting = setting_of(values | callback_entries(run.config["trainer"]))
    setting["data.fingerprint"] = data.fingerprint
    setting[GLOBAL_BATCH] = data.batch_size * trainer.world_size * trainer.accumulate_grad_batches
    setting[NORM_BATCH] = norm_batch_size(
        setting, data.batch_size, trainer.world_size, has_batch_norm(built.model.network)
    )
    return setting | _code_entries(run, built)


def _code_entries(run: RunDescription, built: Assembly) -> dict[str, Any]:
    entries = built.code.entries
    # A network that goes on from a checkpoint is built without reading its pretrained weights.
    if run.checkpoint and run.config["model"]["pretrained"]:
        stored = run.checkpoint.about.get("run", {}).get("setting", {}).get(CODE) or ""
        if stored.partition("-")[0] == str(entries[CODE]).partition("-")[0]:
            entries[CODE] = stored
    return entries


def _model_values(run: RunDescription, model: Classifier) -> dict[str, Any]:
    given = run.config["model"]
    choice = activation_choice(given)
    values = {key: model.hparams[key] for key in given} | choice
    values.update(
        arch=model_name(given["arch"]),
        norm_scale="auto" if choice == UNTOUCHED else parse_norm_scale(given["norm_scale"]) or "auto",
        pretrained=given["pretrained"] and not given["weights"],
        weights=_weights_digest(run),
    )
    values |= model.keys_in_effect()
    if isinstance(values["class_weights"], str):
        values["class_weights"] = values["class_weights"].lower()
    return values


def _weights_digest(run: RunDescription) -> str | None:
    if not (source := run.config["model"]["weights"]):
        return None
    if run.checkpoint and source == run.checkpoint.about["config"]["model"]["weights"]:
        return run.checkpoint.about["run"]["setting"]["model.weights"]  # The source may be gone by now.
    return starting_weights(source).sha256[:16]
