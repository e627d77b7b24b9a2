"""Weights from any source, and the model they make."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from gcu_zoo.activations.registry import is_registered, registered_source
from gcu_zoo.data.preprocess import Preprocess
from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.files import user_path
from gcu_zoo.hardware import cpu_by_default
from gcu_zoo.models import build_network
from gcu_zoo.models.building import check_num_classes
from gcu_zoo.runs.folder import CHECKPOINT_FILE, RunFolder
from gcu_zoo.runs.upgrade import may_be_the_authors
from gcu_zoo.zoo import hf_hub, wandb_artifacts
from gcu_zoo.zoo.checkpoints import OWN_ACTIVATION_KEY, read_checkpoint
from gcu_zoo.zoo.loaded_model import PretrainedModel, labelled, replace_head
from gcu_zoo.zoo.weight_format import CONFIG_FILE, WEIGHTS_FILE, Weights, read_config, read_published

SHIPPED_FOLDER = Path(__file__).with_name("weights")


def list_pretrained() -> list[str]:
    """The names, `<arch>.<tag>`, of the weights inside the package."""
    return sorted(config.parent.name for config in SHIPPED_FOLDER.glob(f"*/{CONFIG_FILE}"))


def shipped_config(name: str) -> dict[str, Any]:
    """A shipped model's config.json, which takes no base model to read."""
    return read_config(SHIPPED_FOLDER / name, name)


def read_shipped(name: str, cache_dir: str | Path | None = None) -> Weights:
    return read_published(SHIPPED_FOLDER / name, name, cache_dir)


@cpu_by_default()
def load_pretrained(source: str | Path, *, num_classes: int | None = None) -> PretrainedModel:
    """Load a trained network.

    Args:
        source: A shipped name, a published folder, a run folder, a `.ckpt` file,
            `hf-hub:<org>/<repo>[@revision]` or `wandb:<entity>/<project>/<artifact>:<alias>`.
        num_classes: 0 takes the head off, for pooled features. Another number than the model's own gives it
            a new, untrained head.

    Returns:
        The network in eval mode on the CPU, with `.classes`, `.preprocess` and timm's `.pretrained_cfg`.
    """
    return build_model(read_weights(source), source, num_classes)


def class_names(trained: list[str], num_classes: int | None) -> list[str]:
    """A new head's classes are numbered."""
    if num_classes is None:
        return trained
    check_num_classes(num_classes)
    return trained if num_classes == len(trained) else [str(label) for label in range(num_classes)]


def build_model(
    weights: Weights, source: object, num_classes: int | None = None, arch_args: dict[str, Any] | None = None
) -> PretrainedModel:
    """`arch_args` are added to the model's own, and must leave its weights' shapes as they are."""
    classes = class_names(weights.classes, num_classes)
    _require_own_activations(weights, source)
    args = dict(weights.model_args)
    arch, arch_args = args.pop("arch"), args.pop("arch_args") | (arch_args or {})
    try:
        with torch.random.fork_rng(devices=[]):
            model = build_network(
                arch,
                num_classes=len(weights.classes),
                image_size=weights.image_size,
                pretrained=False,
                norm_scale=1.0,
                **args,
                **arch_args,
            )
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"can't build the model of {source}: {error}") from error
    try:
        model.load_state_dict(weights.state_dict)
    except RuntimeError as error:
        reason = str(error).splitlines()[-1].strip()[:300]
        raise InputError(f"the weights of {source} don't fit its network, {arch}: {reason}") from error
    if len(classes) != len(weights.classes):
        replace_head(model, len(weights.classes), len(classes), arch_args.get("global_pool"))
    return labelled(model.eval(), Preprocess(**weights.preprocessing), classes, arch)


def _require_own_activations(weights: Weights, source: object) -> None:
    """A built-in must not stand in for an author's own activation of the same name."""
    run = weights.recipe.get("run", {})
    names = {weights.model_args[key] for key in ("conv_activation", "dense_activation")}
    own = {name for name in names if name and is_registered(name) and registered_source(name)}
    for name in may_be_the_authors(names - own, run, bool(run.get(OWN_ACTIVATION_KEY)) and not own):
        raise InputError(f"{source} was trained with its author's own {name}. That needs --import.")


def read_weights(source: str | Path) -> Weights:
    """What `load_pretrained` builds its model from. Runs no code that the source names."""
    may_be_name, source = isinstance(source, str), str(source)
    if source.lower().startswith(hf_hub.PREFIX):
        return read_published(hf_hub.download(source), source)
    if source.lower().startswith(wandb_artifacts.PREFIX):
        with tempfile.TemporaryDirectory() as folder:
            wandb_artifacts.download(source, Path(folder), (CONFIG_FILE, WEIGHTS_FILE))
            return read_published(Path(folder), source)
    path = user_path(source)
    if may_be_name and source.lower() in list_pretrained():
        if path.exists():
            warnings.warn(
                f"{source} names the shipped weights. For the folder here, write ./{source}", stacklevel=2
            )
        return read_shipped(source.lower())
    if path.is_file():
        is_published = path.name in (WEIGHTS_FILE, CONFIG_FILE)
        return read_published(path.parent, path.parent) if is_published else read_checkpoint(path)
    if not path.is_dir():
        raise _not_found(source)
    run = RunFolder(path)
    if run.checkpoint_file.is_file():
        return read_checkpoint(run.checkpoint_file)
    if run.config_file.is_file() and not (path / CONFIG_FILE).is_file():
        raise InputError(f"the run {path} has no {CHECKPOINT_FILE}, which is written after each epoch.")
    return read_published(path, source)


def as_starting_point(weights: Weights, source: str) -> dict[str, str | None] | None:
    """The `name` and `license` that the card of a model that starts from these weights gives for its base.

    A folder's name is private, so weights in a folder pass on their own starting point, or only a licence.
    """
    if (
        source.lower().startswith((hf_hub.PREFIX, wandb_artifacts.PREFIX))
        or source.lower() in list_pretrained()
    ):
        return {"name": source, "license": weights.effective_license}
    return (
        {"name": None, "license": weights.license} if weights.license else weights.recipe.get("started_from")
    )


def _not_found(source: str) -> InputError:
    unknown = unknown_name("shipped name", source, list_pretrained())
    return InputError(
        f"no weights at {source}: there is no such file or folder, and {unknown}"
        " Remote ones are hf-hub:<org>/<repo> or wandb:<entity>/<project>/<artifact>:<alias>."
    )
