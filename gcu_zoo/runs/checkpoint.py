"""What gcu-zoo keeps in a Lightning checkpoint, under the key `gcu_zoo`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from gcu_zoo.errors import InputError
from gcu_zoo.files import check_format
from gcu_zoo.runs.upgrade import upgraded_setting

_KEY = "gcu_zoo"
NETWORK_PREFIX = "network."


class Progress(TypedDict):
    """How far a run of `fit` has come, with the content of its `run.json`."""

    id: str | None
    seed: int
    setting: dict[str, Any]
    # The rows of metrics.csv are here, so that the two can't disagree after a kill.
    rows: list[dict[str, float]]
    train_seconds: float
    stopped: bool  # If true, a callback such as EarlyStopping ended the run.


class About(TypedDict):
    """It also has each `data.*` key of the framing that isn't the usual one."""

    format: int
    config: dict[str, Any]  # `fit` stores all of it. A user's own Trainer gives only `model` and `data`.
    classes: list[str]
    image_size: int | None
    # It has the `name` and `license` of the timm weights that the run began with.
    base_model: NotRequired[dict[str, Any]]
    started_from: NotRequired[dict[str, Any]]  # It has the `name` and `license` of model.weights.
    mean: list[float]
    std: list[float]
    epoch: int  # This is the last epoch that was trained, counted from 0.
    schedule_epochs: NotRequired[float]  # The learning rate's schedule stands here.
    run: NotRequired[Progress]
    # A distillation keeps its original's `activations` and `state_dict`.
    original: NotRequired[dict[str, Any]]
    ema: NotRequired[dict[str, Any]]  # With `model.ema`, it has the `average` and the `trained` weights.


def about(content: dict[str, Any]) -> About:
    """Our part of a checkpoint's content, to read or to fill."""
    return content.setdefault(_KEY, {})


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been loaded, and is known to be ours and of a format that we read."""

    path: Path
    content: dict[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.content, dict) or not isinstance(self.content.get(_KEY), dict):
            raise InputError(f"{self.path} is not a checkpoint of gcu-zoo.")
        check_format(self.about.get("format"), self.path)

    @property
    def about(self) -> About:
        return about(self.content)

    @property
    def model_arguments(self) -> dict[str, Any]:
        return self.content["hyper_parameters"]

    @property
    def network_state(self) -> dict[str, Any]:
        return {
            key.removeprefix(NETWORK_PREFIX): value
            for key, value in self.content["state_dict"].items()
            if key.startswith(NETWORK_PREFIX)
        }

    def record(self, has_batch_norm: bool) -> dict[str, Any]:
        """The id, seed and setting of its run. Empty if it doesn't come from `fit`."""
        if not (run := self.about.get("run")):
            return {}
        setting = upgraded_setting(run["setting"], self.about["config"], None, has_batch_norm)
        return {"id": run["id"], "seed": run["seed"], "setting": setting}

    def as_start_of(self, record: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
        """The content, made the first checkpoint of a run that branches off it."""
        run = {"rows": [], "train_seconds": 0.0, **self.about.get("run", {}), **record, "stopped": False}
        return self.content | {_KEY: {**self.about, "config": config, "run": run}}
