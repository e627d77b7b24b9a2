"""Every migration: what earlier releases stored, in today's terms. Nothing on disk is rewritten."""

import csv
import hashlib
import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gcu_zoo.runs.setting import (
    ACTIVATION_CODE,
    CALLBACKS,
    CODE,
    GLOBAL_BATCH,
    NORM_BATCH,
    USER_CODE,
    Setting,
    callback_entries,
    comparable,
    named_activations,
    norm_batch_size,
)
from gcu_zoo.yaml_files import read_yaml

Record = Mapping[str, Any]  # A record is the content of a run.json or a result.json.

# Entries that settings lacked


def upgraded_setting(
    setting: Setting, config: Mapping[str, Any], processes: int | None, has_batch_norm: bool | None
) -> dict[str, Any]:
    """A stored setting, with what its run's config tells of the entries that it may lack."""
    setting = dict(setting)
    if GLOBAL_BATCH not in setting:  # It is a trial of `compare`.
        return setting
    # Up to version 0.2, a callback of the user's was left out if its name ended like one of Lightning's.
    with suppress(KeyError, TypeError, AttributeError):
        entries = comparable(callback_entries(config["trainer"]))
        if len(entries.get(CALLBACKS, ())) > len(setting.get(CALLBACKS) or ()):
            setting |= entries
    if NORM_BATCH not in setting:  # Version 0.1 had none.
        # Where nothing tells, the network is taken to have batch norm, so that nothing pools wrongly.
        if has_batch_norm is None:
            has_batch_norm = setting.get("model.arch") not in ("compact_cnn", "vgg16")
        batch_size = setting[GLOBAL_BATCH] // (processes or 1)
        with suppress(KeyError, TypeError, ValueError):
            batch_size = int(config["data"]["batch_size"]) or batch_size
        processes = processes or setting[GLOBAL_BATCH] // batch_size
        setting[NORM_BATCH] = norm_batch_size(setting, batch_size, processes, has_batch_norm)
    return setting


def upgraded_record(
    record: Record, config_file: Path, checkpoint_file: Path, has_batch_norm: bool | None
) -> dict[str, Any]:
    """The same for a record in a run folder, which may have neither of those files."""
    setting, config = record["setting"], {}
    with suppress(Exception):  # A damaged YAML file can raise nearly anything.
        if NORM_BATCH not in setting or b"class_path" in config_file.read_bytes():  # Parsing it is slow.
            config = read_yaml(config_file)
    if has_batch_norm is None and NORM_BATCH not in setting:
        has_batch_norm = _has_batch_norm(checkpoint_file)
    return {**record, "setting": upgraded_setting(setting, config, record.get("processes"), has_batch_norm)}


def _has_batch_norm(checkpoint_file: Path) -> bool | None:
    """Told from the names in the file, which takes no torch."""
    with suppress(OSError, zipfile.BadZipFile, StopIteration), zipfile.ZipFile(checkpoint_file) as archive:
        names = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        return b"num_batches_tracked" in names
    return None


def upgraded_comparison(content: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a comparison.json, with the fields that those of version 0.2 lack."""
    lacking: dict[str, Any] = {"variables": {}, "ranges": {}, "tried_points": []}
    upgraded = {**lacking, "paired": False, "anytime": False, **content}
    if "paired" not in content and content.get("select") and not content.get("select_mode"):
        own, metrics = (_mode_by_any_word(str(content.get(key))) for key in ("select", "metric"))
        upgraded["select_mode"] = own if own and own != metrics else content.get("mode")
    return upgraded


def _mode_by_any_word(name: str) -> str | None:
    """How version 0.2 told which way a figure to select by is better."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    lower = "loss|error|err|mse|rmse|mae|mape|nll|perplexity|ppl|residual"
    higher = "accuracy|acc|auc|auroc|f1|precision|recall|iou|psnr|ssim|r2|reward"
    meanings = ("neg|negative|minus", None), (lower, "min"), (higher, "max")
    return next((mode for known, mode in meanings if words & set(known.split("|"))), None)


def former_code_of(activation: Any) -> str:
    """The ACTIVATION_CODE that version 0.2 gave a library's class or function, such as `nn.Tanh`."""

    def digest(text: str) -> str:
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    module, name = (str(getattr(activation, key, "")) for key in ("__module__", "__qualname__"))
    described = digest(digest(f"'{module.partition('.')[0]}.{name}',{digest('list')}list"))
    return digest(digest(f"{described}list"))


def classes_in_confusion_table(file: Path) -> int | None:
    """For the results of version 0.1, which have no `classes_scored`."""
    with suppress(OSError, ValueError, csv.Error), file.open(encoding="utf-8") as table:
        return sum(any(map(float, row[1:])) for row in list(csv.reader(table))[1:]) or None
    return None


# The user's code
#
# Versions 0.1 and 0.2 each had other digests for CODE and ACTIVATION_CODE, which can't be computed any more.
# But every version keeps one digest of the whole `--import` files, and equal files are equal code.


def with_code_of(older: Record, others: Iterable[Record]) -> dict[str, Any]:
    """A run's setting, with the code entries that the newest of `others` from the very same files have.

    It stays as it is where there is no such run, or where they disagree.
    """
    setting = dict(older["setting"])
    newer = [other for other in others if _has_the_same_code(older, other)]
    newer = [other for other in newer if _generation(other) == max(map(_generation, newer))]
    if len(codes := {other["setting"].get(CODE) for other in newer}) != 1:
        return setting
    own = named_activations(setting) & set(newer[0][USER_CODE].get("activations", ()))
    formulas = {
        other["setting"].get(ACTIVATION_CODE)
        for other in newer
        if named_activations(other["setting"]) == named_activations(setting)
    }
    as_stored = setting.get(ACTIVATION_CODE) or (_files(older) if own else None)
    return setting | {CODE: codes.pop(), ACTIVATION_CODE: formulas.pop() if len(formulas) == 1 else as_stored}


def as_started(started: Record, now: Record, trains_on: bool) -> dict[str, Any]:
    """The record `now`, with the older code entries of the run that it continues, where they stand for it."""
    before = started.get("setting", {})
    entries = {key: before[key] for key in (CODE, ACTIVATION_CODE) if key in before}
    # Nothing tells whether a script's own code has changed. Its run may go on, and pools with no newer one.
    is_from_a_script = (
        _generation(started) == 1
        and _files(started) is _files(now) is None
        and all(re.fullmatch("[0-9a-f]{16}|None", str(value)) for value in entries.values())
        and bool(entries[ACTIVATION_CODE]) == bool(now["setting"][ACTIVATION_CODE])
    )
    if not (before and (_has_the_same_code(started, now) or (is_from_a_script and trains_on))):
        return dict(now)
    setting = {key: value for key, value in now["setting"].items() if key != ACTIVATION_CODE} | entries
    record = {key: value for key, value in now.items() if key != USER_CODE} | {"setting": setting}
    return record | ({USER_CODE: started[USER_CODE]} if USER_CODE in started else {})


def _has_the_same_code(older: Record, newer: Record) -> bool:
    if _generation(older) >= _generation(newer) or not _files(older) or _files(older) != _files(newer):
        return False
    # Older runs don't say which files their code read, but their size may show that one has changed since.
    sizes = {older.get("parameters"), newer[USER_CODE].get("parameters")} - {None}
    return len(sizes) < 2 and _deciding_code(older["setting"]) == _deciding_code(newer["setting"])


def _generation(record: Record) -> int:
    if ACTIVATION_CODE not in record.get("setting", {}):
        return 0
    return 2 if record.get(USER_CODE, {}).get("by_value") else 1


def _files(record: Record) -> str | None:
    return (
        record.get(USER_CODE, {}).get("files") if _generation(record) else record.get("setting", {}).get(CODE)
    )


def _deciding_code(setting: Setting) -> dict[str, Any]:
    deciding = "model.arch", "data.dataset", CALLBACKS
    return {key: value for key, value in setting.items() if key.startswith(deciding) and value is not None}


# Stored configs and weights


def upgraded_model_keys(model: Mapping[str, Any]) -> dict[str, Any]:
    """A stored `model` section. Up to version 0.2 three defaults were others, and such a run keeps those."""
    if "weighted_smoothing" in model:
        return dict(model)
    return {
        **model,
        "match": bool(model.get("match")),
        "weighted_smoothing": model.get("class_weights") is not None and bool(model.get("label_smoothing")),
        "freeze_norm_statistics": model.get("freeze_norm_statistics")
        or (not model.get("freeze") and "frozen"),
    }


def unrecorded_base_model(about: Mapping[str, Any]) -> str | None:
    """The architecture whose weights in timm a checkpoint began with. Version 0.1 kept no `base_model`."""
    model = (about.get("config") or {}).get("model") or {}
    return model["arch"] if model.get("pretrained") and not model.get("weights") else None


def may_be_the_authors(activations: set[str], run: Mapping[str, Any], has_own_code: bool) -> list[str]:
    """Those of a model's activations that are built in since version 0.2, but that its author registered."""
    added = {"prelu", "elu", "selu", "softplus", "hardswish", "sin", "snake", "learnable_gcu"}
    return (
        sorted(activations & added)
        if has_own_code or run.get("versions", {}).get("gcu-zoo") == "0.1.0"
        else []
    )
