"""Writing a finished run's model to a folder, the Hugging Face Hub or W&B."""

import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from gcu_zoo.errors import InputError
from gcu_zoo.files import write_text
from gcu_zoo.hardware import cpu_by_default
from gcu_zoo.zoo import hf_hub, wandb_artifacts
from gcu_zoo.zoo.base_model import BaseModel, resembles
from gcu_zoo.zoo.differences import Differences
from gcu_zoo.zoo.loading import SHIPPED_FOLDER, list_pretrained, read_weights
from gcu_zoo.zoo.model_card import model_card
from gcu_zoo.zoo.weight_format import CARD_FILE, PUBLISHED_FILES, Weights, write_published

_PATH_OR_TOKEN = re.compile(r"[/\\]\w|~[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|hf_[A-Za-z0-9]{30}")


def check_destination(destination: str, *, overwrite: bool = False, public: bool = False) -> None:
    """Raise InputError if publishing there can't work, or would replace something unasked."""
    is_hub = destination.lower().startswith(hf_hub.PREFIX)
    if public and not is_hub:
        raise InputError("--public is for hf-hub: repositories. A W&B artifact has its project's visibility.")
    if is_hub:
        taken = hf_hub.is_taken(destination)
    elif destination.lower().startswith(wandb_artifacts.PREFIX):
        taken = wandb_artifacts.is_taken(destination)
    else:
        taken = _is_folder_taken(destination)
    if taken and not overwrite:
        raise InputError(
            f"{destination} already has a model or a {CARD_FILE}."
            " Choose another place, or replace it with `gcu-zoo publish --overwrite`."
        )


@cpu_by_default()
def publish(
    source: str | Path,
    to: str | Path,
    *,
    fp16: bool = False,
    public: bool = False,
    overwrite: bool = False,
    rescore: bool = False,
    root: str | Path | None = None,
    crop_pct: float | None = None,
    differences: bool = False,
    license: str | None = None,
) -> str:
    """Publish a trained model, as `gcu-zoo publish` does.

    Args:
        source: A finished run's folder, or a model published before.
        to: A folder, `hf-hub:<org>/<repo>` or `wandb:<entity>/<project>/<artifact>[:<alias>]`.
        fp16: Store the weights in half the space.
        public: Make a new Hugging Face repository public.
        overwrite: Replace the model that is there.
        rescore: List the published file's figures, in place of the run's.
        root: The folder with the data set, for `rescore`.
        crop_pct: For `rescore`: the model takes this `data.crop_pct` in place of its own.
        differences: Store only the differences from the timm checkpoint that the model started from.
        license: The weights' licence, as the Hugging Face Hub names it. By default the base model's.

    Returns:
        What `load_pretrained` finds the model by.
    """
    check_storage(fp16=fp16, differences=differences)
    if license is not None and not re.fullmatch(r"[\w.+-]+", license, re.ASCII):
        raise InputError(f"--license takes a name such as mit or apache-2.0, not {license!r}.")
    if crop_pct is not None and not rescore:
        raise InputError("another crop changes the figures, so --data.crop_pct needs --rescore.")
    weights, destination = read_weights(source), str(to)
    _check_publishable(weights, source)
    check_destination(destination, overwrite=overwrite, public=public)
    weights = to_store(weights, source, differences=differences)
    if license:
        weights = replace(weights, license=license.lower())
    if crop_pct is not None:
        weights = replace(weights, framing=weights.framing | {"crop_pct": crop_pct})
    if rescore:
        weights = _rescored(weights, source, fp16, str(root) if root else None)
    return publish_weights(weights, destination, fp16=fp16, public=public)


def check_storage(*, fp16: bool, differences: bool) -> None:
    if fp16 and differences:
        raise InputError("--differences and --fp16 are two ways to store the weights. Give one of them.")


def to_store(weights: Weights, source: object, *, differences: bool) -> Weights:
    """The weights with their differences from the base if those are to be stored, and else without."""
    if not differences:
        return replace(weights, differences=None)
    if weights.differences:  # These weights have been rounded once already.
        return weights
    # A run that went on from another run's weights may not know how that one began.
    base_model = weights.base_model or BaseModel.of(weights.model_args["arch"])
    base = base_model.network(source).state_dict() if base_model else {}
    if not base_model or not (weights.base_model or resembles(base, weights.state_dict)):
        raise InputError(
            f"--differences is for a model that started from timm's pretrained weights, and {source} did not."
        )
    metrics = {key: value for key, value in weights.metrics.items() if key != "scored_as"}
    stored = Differences.between(base, weights.state_dict)
    return replace(weights, base_model=base_model, metrics=metrics, differences=stored)


def publish_weights(weights: Weights, destination: str, *, fp16: bool, public: bool) -> str:
    """To a destination that `check_destination` has passed."""
    _refuse_local_values("model", weights.model_args)
    is_hub = destination.lower().startswith(hf_hub.PREFIX)
    if not is_hub and not destination.lower().startswith(wandb_artifacts.PREFIX):
        folder = Path(destination).expanduser()
        ships = folder.resolve().parent == SHIPPED_FOLDER.resolve()
        if ships and not weights.license and not weights.base_model:
            weights = replace(weights, license="mit")  # That is the package's own licence.
        _write(folder, weights, fp16, address=folder.name if ships else None)
        return f"./{folder}" if str(folder).lower() in list_pretrained() else str(folder)
    address = destination if is_hub else wandb_artifacts.full_address(destination)
    with tempfile.TemporaryDirectory() as staging:
        _write(Path(staging), weights, fp16, address)
        if is_hub:
            hf_hub.upload(address, Path(staging), public)
        else:
            wandb_artifacts.upload(address, Path(staging))
    return address


def _rescored(weights: Weights, run: str | Path, fp16: bool, root: str | None) -> Weights:
    from gcu_zoo.zoo.scoring import score  # torchmetrics takes seconds to import.

    with tempfile.TemporaryDirectory() as staging:
        write_published(Path(staging), weights, fp16)
        stored = read_weights(staging)
    figures = score(stored, run, root)
    if "original_accuracy" in figures and not stored.base_model:  # Scoring has found that it has one.
        stored.base_model = BaseModel.of(stored.model_args["arch"])
    stored.metrics |= figures | {"scored_as": stored.stored_dtype}
    return stored


def _write(folder: Path, weights: Weights, fp16: bool, address: str | None) -> None:
    write_text(folder / CARD_FILE, model_card(write_published(folder, weights, fp16), address))


def _is_folder_taken(destination: str) -> bool:
    if not destination or re.match(r"[\w-]{2,}:", destination):
        raise InputError(
            f"can't publish to {destination!r}. A destination is a folder, hf-hub:<org>/<repo>"
            " or wandb:<entity>/<project>/<artifact>[:<alias>]."
        )
    folder = Path(destination).expanduser().absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"can't publish to {destination}: {nearest} is not a folder that you can write to.")
    return any((folder / name).exists() for name in PUBLISHED_FILES)


def _check_publishable(weights: Weights, run: str | Path) -> None:
    if not weights.metrics:
        raise InputError(
            f"{run} is not a finished run, so it has no figures: it diverged, or has no result.json."
        )
    if any(tensor.isnan().any() for tensor in weights.state_dict.values()):
        raise InputError(f"the weights of {run} hold NaN.")


def _refuse_local_values(key: str, value: Any) -> None:
    """The model can't be rebuilt without its arguments, so they can't just be left out."""
    if isinstance(value, str) and _PATH_OR_TOKEN.match(value):
        raise InputError(f"{key} looks like a local path or a token, and would be published with the model.")
    if isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_local_values(f"{key}.{name}", item)
