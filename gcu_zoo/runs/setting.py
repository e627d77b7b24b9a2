"""A run's setting: all that decides its outcome except the seed. It has no paths and no hardware.

Every config key is declared here, as part of the setting or as outside it. A test holds that.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

Setting = Mapping[str, Any]

CONV, DENSE = "model.conv_activation", "model.dense_activation"
EPOCHS, PRECISION = "trainer.max_epochs", "trainer.precision"
GLOBAL_BATCH = "global_batch_size"
NORM_BATCH = "norm_batch_size"  # Batch norm sees so many images at once, where that isn't the global batch.
HISTORY = "continued_from"  # This is set on a run whose setting changed on the way.
CALLBACKS = "trainer.callbacks"
# The fingerprints of the user's own activations, and of the rest of their code that a run uses.
ACTIVATION_CODE, CODE = "activation_code", "code"
# This lies beside the setting, and tells whether a run of another release had the same code.
USER_CODE = "user_code"

# Every setting has these.
BASIC_KEYS = (
    *("model.arch", CONV, DENSE, "model.sites", "model.norm_scale", "model.pretrained", "model.weights"),
    *("model.optimizer", "model.lr", "model.lr_decay", "model.schedule", "model.momentum"),
    *("model.weight_decay", "model.norm_weight_decay", "model.label_smoothing", "model.class_weights"),
    *("data.dataset", "data.image_size", "data.augment", "data.val_fraction", "data.split_seed"),
    *(EPOCHS, PRECISION),
)
# A setting that lacks one of these has the value given here, which leaves the feature off. A new config key
# that changes training goes here, with the value that trains as gcu-zoo did before the key existed.
OPTIONAL_KEYS: dict[str, Any] = {
    "model.match": False,
    "model.distil": False,
    "model.freeze": None,
    "model.freeze_epochs": 0,
    "model.freeze_norm_statistics": False,
    "model.backbone_lr_scale": 1.0,
    "model.ema": 0.0,
    "model.init_scale": None,
    "model.weighted_smoothing": True,
    "data.auto_augment": None,
    "data.mixup": 0.0,
    "data.cutmix": 0.0,
    "data.resize": "crop",
    "data.pixel_range": None,
    "data.crop_pct": None,
    "data.interpolation": "bicubic",
    "trainer.max_steps": -1,
    "trainer.min_epochs": None,
    "trainer.min_steps": None,
    "trainer.max_time": None,
    "trainer.limit_train_batches": None,
    "trainer.limit_val_batches": None,
    "trainer.limit_test_batches": None,
    "trainer.overfit_batches": 0.0,
    "trainer.gradient_clip_val": None,
    "trainer.gradient_clip_algorithm": None,
    "trainer.check_val_every_n_epoch": 1,
    "trainer.val_check_interval": None,
    "trainer.sync_batchnorm": False,
    "trainer.callbacks": None,
}
# Mappings of the user's choosing. Each of their items is an entry, such as `model.arch_args.width`.
MAPPING_KEYS = ("model.arch_args", "model.activation_args")
# These count through the entries that they decide.
INDIRECT_KEYS = {
    "data.root": ["data.fingerprint"],
    "data.labels": ["data.fingerprint"],
    "data.file_column": ["data.fingerprint"],
    "data.label_column": ["data.fingerprint"],
    "data.split_column": ["data.fingerprint"],
    "data.exact_labels": ["data.fingerprint"],
    "data.group_column": ["data.fingerprint"],
    "data.batch_size": [GLOBAL_BATCH, NORM_BATCH],
    "trainer.devices": [GLOBAL_BATCH, NORM_BATCH],
    "trainer.num_nodes": [GLOBAL_BATCH, NORM_BATCH],
    "trainer.accumulate_grad_batches": [GLOBAL_BATCH, NORM_BATCH],
}
# These say where or how fast a run goes, or what is watched. The seed is stored beside the setting.
OUTSIDE_KEYS = (
    *("seed_everything", "run_dir", "resume", "ckpt_path", "publish_to", "model.compile", "data.num_workers"),
    *("trainer.accelerator", "trainer.strategy", "trainer.plugins", "trainer.deterministic"),
    *("trainer.benchmark", "trainer.inference_mode", "trainer.use_distributed_sampler"),
    *("trainer.reload_dataloaders_every_n_epochs", "trainer.fast_dev_run", "trainer.barebones"),
    *("trainer.limit_predict_batches", "trainer.num_sanity_val_steps", "trainer.detect_anomaly"),
    *("trainer.logger", "trainer.log_every_n_steps", "trainer.profiler", "trainer.default_root_dir"),
    *("trainer.enable_checkpointing", "trainer.enable_progress_bar", "trainer.enable_model_summary"),
    *("trainer.enable_autolog_hparams", "trainer.model_registry"),
    *("gradient_rms.every_n_steps", "gradient_rms.layers", "feature_maps.layers", "feature_maps.images"),
    *("feature_maps.channels", "feature_maps.every_n_epochs"),
    *("site_signals.every_n_epochs", "site_signals.images"),
)
_MAPPING_PREFIXES = tuple(f"{key}." for key in MAPPING_KEYS)
# To Lightning, 1 is one batch and 1.0 is all of them. Each of these has what stands for 1.0 in a setting.
_ALL_BATCHES = {
    "trainer.overfit_batches": "all",
    "trainer.val_check_interval": None,
    **{f"trainer.limit_{split}_batches": None for split in ("train", "val", "test")},
}
# Those of Lightning's callbacks and ours that leave training as it is. Any callback of the user's may act.
_WATCHING = re.compile(
    r"(lightning|gcu_zoo)\.[\w.]*(ProgressBar|Summary|Monitor|Checkpoint|GradientRMS|FeatureMaps|SiteSignals)"
)


def setting_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that config keys give directly. `values` has each key's value, in its one spelling."""
    return {
        **{key: values[key] for key in BASIC_KEYS},
        **{f"{key}.{name}": item for key in MAPPING_KEYS for name, item in (values[key] or {}).items()},
        **comparable({key: values.get(key) for key in OPTIONAL_KEYS}),
    }


def keys_that_decide(entry: str) -> tuple[str, ...]:
    return tuple(key for key, entries in INDIRECT_KEYS.items() if entry in entries)


def comparable(setting: Setting) -> dict[str, Any]:
    """Without the entries that say nothing, so that it is the same whichever release wrote it."""
    wholes = {k: v for k, v in _ALL_BATCHES.items() if isinstance(setting.get(k), float) and setting[k] == 1}
    return {
        key: value
        for key, value in {**setting, **wholes}.items()
        if key.startswith(_MAPPING_PREFIXES) or value not in (None, OPTIONAL_KEYS.get(key))
    }


def value_of(setting: Setting, key: str) -> Any:
    """An entry's value, which for one that the setting lacks is the one that gives the old behaviour."""
    return OPTIONAL_KEYS.get(key) if setting.get(key) is None else setting[key]


def identity(setting: Setting) -> str:
    """Text that is the same for two settings exactly when their runs may be pooled."""
    return canonical(comparable(setting))


def canonical(value: object) -> str:
    """Text that is the same for equal values, whatever the order of keys or the spelling of numbers."""

    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


def differing_keys(settings: Iterable[Setting]) -> list[str]:
    settings = [comparable(setting) for setting in settings]
    keys = sorted({key for setting in settings for key in setting})
    return [key for key in keys if len({key in s and canonical(s[key]) for s in settings}) > 1]


def differences(old: Setting, new: Setting) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each entry that changed, the history aside."""
    changed = (key for key in differing_keys([old, new]) if key != HISTORY)
    return {key: (value_of(comparable(old), key), value_of(comparable(new), key)) for key in changed}


def norm_batch_size(setting: Setting, batch_size: int, processes: int, has_batch_norm: bool) -> int | None:
    """The entry NORM_BATCH, for a run whose processes each take `batch_size` images at a time."""
    seen = batch_size * (processes if setting.get("trainer.sync_batchnorm") else 1)
    return seen if has_batch_norm and seen != setting[GLOBAL_BATCH] else None


def named_activations(setting: Setting) -> set[str]:
    """The words of a setting that may name an activation."""
    naming = CONV, DENSE, "model.activation_args"
    return {str(value).lower() for key, value in setting.items() if key.startswith(naming)}


def acting_objects(trainer: Mapping[str, Any], *keys: str) -> list[dict[str, Any]]:
    """What these keys of a trainer's config name by a `class_path`, less the callbacks that only watch."""
    specs = (s for key in keys for s in (trainer[key] if isinstance(trainer[key], list) else [trainer[key]]))
    return [spec for spec in specs if isinstance(spec, dict) and not _WATCHING.fullmatch(spec["class_path"])]


def callback_entries(trainer: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that the callbacks in a trainer's config decide."""

    def described(spec: Mapping[str, Any]) -> str:
        arguments = (f"{k}={v}" for k, v in spec.get("init_args", {}).items() if not str(v).startswith("/"))
        return f"{spec['class_path'].rpartition('.')[2]}({', '.join(arguments)})"

    callbacks = list(map(described, acting_objects(trainer, "callbacks")))
    # When to validate matters only to a callback that acts on the scores.
    when = "check_val_every_n_epoch", "val_check_interval"
    return {CALLBACKS: callbacks or None} | {f"trainer.{k}": trainer[k] if callbacks else None for k in when}
