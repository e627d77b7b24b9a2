"""`gcu-zoo convert`: from any source of weights to a published model with another activation."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from gcu_zoo.convert.calibration import MIN_INPUTS, require_enough
from gcu_zoo.convert.closeness import MAX_ERROR, check_max_error, closeness, require_close, worst
from gcu_zoo.convert.conversion import Conversion
from gcu_zoo.convert.distillation import distillation_lr
from gcu_zoo.data.registry import dataset_name
from gcu_zoo.data.unlabelled import UNLABELLED
from gcu_zoo.errors import InputError
from gcu_zoo.files import user_path
from gcu_zoo.models import timm_models
from gcu_zoo.models.registry import build_network, model_name
from gcu_zoo.runs.result import FINISHED
from gcu_zoo.runs.setting import ACTIVATION_CODE
from gcu_zoo.training.assembly import assemble, quiet_lightning
from gcu_zoo.training.config.description import RunDescription
from gcu_zoo.training.fit import describe_fit, fit_described
from gcu_zoo.training.network import activation_choice
from gcu_zoo.training.setting import run_setting
from gcu_zoo.training.starting_weights import starting_weights
from gcu_zoo.training.trainer import RUNS_FOLDER
from gcu_zoo.zoo import Weights, check_destination, read_weights
from gcu_zoo.zoo.base_model import BaseModel
from gcu_zoo.zoo.checkpoints import OWN_ACTIVATION_KEY
from gcu_zoo.zoo.publishing import check_storage, publish_weights, to_store

_CHECKED_IMAGES = 256  # After a distillation, the error is measured on so many.


def convert_weights(
    source: str,
    out: str,
    choice: Mapping[str, Any],
    epochs: int,
    flags: Sequence[str],
    *,
    max_error: float | None,
    fp16: bool,
    differences: bool,
    public: bool,
    overwrite: bool,
) -> str | None:
    """Returns what `load_pretrained` finds the result by, or None on a rank that doesn't publish.

    `choice` has the `model` keys that say which activation goes where, and `flags` are for `fit`.
    """
    max_error = MAX_ERROR if max_error is None else max_error
    check_max_error(max_error, "--max_error")
    check_storage(fp16=fp16, differences=differences)
    check_destination(out, overwrite=overwrite, public=public)
    config = _config(source, choice, epochs, out)
    run = describe_fit(flags, [config])
    if differences and not model_name(run.config["model"]["arch"]).startswith(timm_models.PREFIX):
        raise InputError(f"--differences is for timm's models, and {source} is not one.")
    if not (weights := _distilled(run, max_error) if epochs else _converted(run, source, max_error)):
        return None
    return publish_weights(to_store(weights, source, differences=differences), out, fp16=fp16, public=public)


def _config(source: str, choice: Mapping[str, Any], epochs: int, out: str) -> dict[str, Any]:
    data: dict[str, Any] = {"dataset": UNLABELLED, "batch_size": 32}
    if source.lower().startswith(timm_models.PREFIX):
        model = {"arch": model_name(source), "pretrained": True}
        data |= {"image_size": timm_models.pretrained_size(model_name(source)), "augment": "resized_crop"}
    else:
        model = {"weights": source}
        data["augment"] = starting_weights(source).recipe.get("data", {}).get("augment", "shift")
    model |= {**choice, "match": True, "distil": True, "schedule": "one_cycle"}
    if not epochs:
        return {"model": model, "data": data | {"augment": "none"}}
    state = starting_weights(source).state_dict if "weights" in model else build_network(source).state_dict()
    model["lr"] = distillation_lr(state)
    # The same command again continues the run.
    run_dir = Path(RUNS_FOLDER, "distil-" + re.sub(r"[^\w.-]+", "_", out).strip("._"))
    return {
        "model": model,
        "data": data,
        "trainer": {"max_epochs": epochs},
        "run_dir": str(run_dir),
        "resume": True,
    }


@quiet_lightning()
def _distilled(run: RunDescription, max_error: float) -> Weights | None:
    built = assemble(run)
    model, data = built.model, built.data
    held_out = len(data.val_dataloader().indices)
    require_enough(sum(data.class_counts) + held_out)
    if (status := fit_described(run).get("status")) != FINISHED:
        raise InputError(
            f"the distillation {status or 'did not finish'}, so nothing is published. Lower --model.lr."
        )
    if rank_zero_only.rank:  # type: ignore[attr-defined]
        return None
    assert run.folder and model.original  # `fit` has checked both.
    weights = read_weights(run.folder.path)
    model.network.load_state_dict(weights.state_dict)
    # A small folder has too few held-out images to go by, so its figure is that of the images it trained on.
    split = "val" if held_out >= MIN_INPUTS // 2 else "train"
    images = data.sample_batch(split, _CHECKED_IMAGES)[0]
    batches = map(model.normalise, images.split(data.batch_size))
    reached = worst(closeness(model.network.eval(), model.original.network.eval(), batches))
    require_close(reached, max_error, "--max_error")
    if split == "train":
        return replace(
            weights, metrics={"split": split, "samples": len(images), "agreement": reached.agreement}
        )
    return weights


@quiet_lightning()
def _converted(run: RunDescription, source: str, max_error: float) -> Weights:
    built = assemble(run)
    model, data = built.model, built.data
    model.prepare_fit(data, [])
    assert model.original  # `prepare_fit` has checked this.
    model.to(built.trainer.strategy.root_device)
    batches = (model.normalise(images.to(model.device)) for images, _ in data.train_dataloader())
    conversion = model.original.convert(model.network, batches)
    print(conversion)
    require_close(worst(conversion.outputs), max_error, "--max_error")
    mean, std = model.normalisation
    return Weights(
        model_args={
            **model.hparams,
            **activation_choice(model.hparams),
            "arch": model_name(model.hparams["arch"]),
        },
        state_dict=model.network.cpu().state_dict(),
        classes=model.hparams["classes"],
        image_size=data.image_size,
        mean=tuple(mean),
        std=tuple(std),
        metrics={
            "split": "held-out",
            "samples": conversion.held_out_inputs,
            "agreement": conversion.agreement,
        },
        recipe=_recipe(run, source, conversion, run_setting(run, built)[ACTIVATION_CODE])
        | {key: entry for key, entry in model.origin.items() if key == "started_from"},
        framing=vars(data.framing),
        base_model=BaseModel.of(source)
        if model.hparams["pretrained"]
        else starting_weights(source).base_model,
    )


def _recipe(run: RunDescription, source: str, conversion: Conversion, own_code: str | None) -> dict[str, Any]:
    """It names the source only where that is no path on this machine."""
    is_local = user_path(source).exists()
    return {
        "conversion": {
            "source": None if is_local else source,
            "images": conversion.calibration_inputs,
            "input_ranges": conversion.input_ranges,
        },
        "data": {"dataset": dataset_name(run.config["data"]["dataset"])},
        "run": {"seed": run.seed} | ({OWN_ACTIVATION_KEY: own_code} if own_code else {}),
    }
