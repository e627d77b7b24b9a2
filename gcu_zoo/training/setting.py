"""A run's `setting`: all that decides its outcome except the seed. No paths, no hardware."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from lightning.pytorch import Trainer

from gcu_zoo.models.norm_scale import parse_norm_scale
from gcu_zoo.models.registry import model_name
from gcu_zoo.training.cli import ZooCLI
from gcu_zoo.training.network import UNTOUCHED, activation_choice, starting_weights
from gcu_zoo.user_code import code_fingerprint

_TRAINER_KEYS = [
    "max_steps",
    "min_epochs",
    "min_steps",
    "max_time",
    "limit_train_batches",
    "limit_val_batches",
    "limit_test_batches",
    "overfit_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
]
_VALIDATION_KEYS = [
    "check_val_every_n_epoch",
    "val_check_interval",
]  # they matter to a callback that stops early
_WATCHING_CALLBACKS = ("ProgressBar", "Summary", "Monitor", "Checkpoint", "GradientRMS", "FeatureMaps")


def run_setting(cli: ZooCLI) -> dict[str, Any]:
    data, trainer, given = cli.datamodule, cli.trainer, cli.settings["trainer"]
    defaults = signature(Trainer).parameters
    acting = _acting_callbacks(given["callbacks"])
    keys = [*_TRAINER_KEYS, *(_VALIDATION_KEYS if acting else [])]
    changed = [key for key in keys if given[key] != defaults[key].default and not _is_all(key, given[key])]
    return {
        **_model_setting(cli),
        "data.dataset": data.dataset,
        "data.fingerprint": data.fingerprint,
        "data.image_size": data.image_size,
        "data.augment": data.augment,
        "data.val_fraction": data.val_fraction or None,
        "data.split_seed": data.split_seed,
        "trainer.max_epochs": trainer.max_epochs,
        "trainer.precision": given["precision"],
        **{f"trainer.{key}": given[key] for key in changed},
        **({"trainer.sync_batchnorm": True} if getattr(trainer.strategy, "_layer_sync", None) else {}),
        **({"trainer.callbacks": acting} if acting else {}),
        "global_batch_size": data.batch_size * trainer.world_size * trainer.accumulate_grad_batches,
        "code": code_fingerprint(),
    }


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    keys = sorted({*old, *new} - {"continued_from"})
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}


def _is_all(key: str, value: Any) -> bool:
    """Whether a limit is the fraction 1.0, and so none. The whole number 1 is one batch."""
    return key.startswith("limit_") and isinstance(value, float) and value == 1


def _model_setting(cli: ZooCLI) -> dict[str, Any]:
    given = cli.settings["model"]
    choice = activation_choice(given)
    model = {key: cli.model.hparams[key] for key in given if key != "compile"} | choice
    model.update(
        arch=model_name(given["arch"]),
        norm_scale="auto" if choice == UNTOUCHED else parse_norm_scale(given["norm_scale"]) or "auto",
        pretrained=given["pretrained"] and not given["weights"],
        weights=_weights_digest(cli),
    )
    if isinstance(model["class_weights"], str):
        model["class_weights"] = model["class_weights"].lower()
    for group in "arch_args", "activation_args":
        model |= {f"{group}.{key}": value for key, value in (model.pop(group) or {}).items()}
    return {f"model.{key}": value for key, value in model.items()}


def _weights_digest(cli: ZooCLI) -> str | None:
    if not (source := cli.settings["model"]["weights"]):
        return None
    if cli.saved and source == cli.saved.ours["config"]["model"]["weights"]:  # the source may be gone by now
        return cli.saved.ours["run"]["setting"]["model.weights"]
    return starting_weights(source).sha256[:16]


def _acting_callbacks(callbacks: Any) -> list[str]:
    specs = [callbacks] if isinstance(callbacks, dict) else callbacks or []
    described = []
    for spec in specs:
        name = spec["class_path"].rpartition(".")[2]
        if not name.endswith(_WATCHING_CALLBACKS):
            arguments = spec.get("init_args", {}).items()
            described.append(f"{name}({', '.join(f'{k}={v}' for k, v in arguments if str(v)[:1] != '/')})")
    return described
