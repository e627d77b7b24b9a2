"""From config files and flags to the description of a run. It writes nothing."""

import json
import os
from collections.abc import Sequence
from typing import Any

from jsonargparse import ArgumentParser

from gcu_zoo.data.table_search import parse_labels
from gcu_zoo.errors import InputError
from gcu_zoo.files import user_path
from gcu_zoo.runs.checkpoint import Checkpoint
from gcu_zoo.runs.folder import RunFolder
from gcu_zoo.training.config import inherited
from gcu_zoo.training.config.description import RunDescription
from gcu_zoo.training.config.layers import Layer, merge_layers, split_arguments
from gcu_zoo.training.config.parser import config_parser
from gcu_zoo.training.devices import choose_precision
from gcu_zoo.training.starting_weights import default_match, starting_weights
from gcu_zoo.zoo import list_pretrained


def describe_run(command: str, argv: Sequence[str], configs: Sequence[Layer] = ()) -> RunDescription:
    """Later layers win: defaults, the checkpoint's config, `configs`, each --config, and then flags."""
    starting_weights.cache_clear()  # In a notebook, the file may have changed since the last call.
    parser = config_parser(command)
    files, flags = split_arguments(argv)
    layers, checkpoint = _with_inherited(parser, command, [*configs, *files], flags)
    config = json.loads(parser.dump(merge_layers(parser, layers), format="json", skip_unset=False))
    config["seed_everything"] = _checked_seed(config["seed_everything"])
    _make_absolute(config["data"], "root")
    config["data"]["labels"] = parse_labels(config["data"]["labels"], config["data"]["root"])
    # A sweep remembers its data by these arguments, so they must be hashable.
    config["data"] = {key: tuple(v) if isinstance(v, list) else v for key, v in config["data"].items()}
    _make_absolute(config["model"], "weights")
    if config["model"]["match"] is None:
        config["model"]["match"] = _settled_match(command, config, checkpoint)
    automatic_precision = config["trainer"]["precision"] is None
    config["trainer"]["precision"] = choose_precision(config["trainer"])
    return RunDescription(command, config, checkpoint, automatic_precision)


def _with_inherited(
    parser: ArgumentParser, command: str, files: list[Layer], flags: Layer
) -> tuple[list[Layer], Checkpoint | None]:
    """All the layers, with those that a checkpoint, a run folder or starting weights bring along."""
    layers, checkpoint = [*files, flags], None
    given = merge_layers(parser, layers)
    folder = RunFolder(user_path(given.run_dir)) if given.run_dir else None
    resuming = command == "fit" and given.resume
    if resuming and not (folder or given.ckpt_path):
        raise InputError("--resume true needs --run_dir: the folder to start or continue.")
    if given.ckpt_path:
        checkpoint = inherited.open_checkpoint(given.ckpt_path)
        layers.insert(0, inherited.checkpoint_layer(checkpoint, command))
    if resuming and folder and folder.record() and folder.config_file.exists():
        if folder.checkpoint_file.exists():
            checkpoint = inherited.open_checkpoint(folder.checkpoint_file)
        layers.insert(0, inherited.settled_layer(folder) if files else inherited.folder_layer(folder))
        if given.model.weights or given.model.distil:
            layers.insert(0, inherited.framing_layer(folder))
    if given.model.distil and given.model.pretrained and not (given.model.weights or checkpoint):
        layers.insert(0, inherited.pretrained_layer(given.model.arch))
    if given.model.weights and not checkpoint:
        # Weights bring their architecture: it beats earlier layers, but not the layer that names them.
        naming = max(at for at, layer in enumerate(layers) if merge_layers(parser, [layer]).model.weights)
        layers.insert(naming, inherited.weights_layer(given.model.weights, command))
    return layers, checkpoint


def _settled_match(command: str, config: dict[str, Any], checkpoint: Checkpoint | None) -> bool:
    """It is settled here, so that the saved config says what the run did. Only a new run converts weights."""
    model = config["model"]
    if checkpoint:
        return bool(checkpoint.model_arguments.get("match"))
    if command != "fit":
        return bool(model["weights"] and starting_weights(model["weights"]).model_args.get("match"))
    return default_match({**model, "num_classes": 2, "image_size": config["data"]["image_size"]})


def _checked_seed(seed: int) -> int:
    if seed is True:  # This is Lightning's way to ask for the seed in the environment.
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
    if seed is False or not 0 <= seed < 2**32:
        raise InputError(f"seed_everything must be a whole number from 0 to {2**32 - 1}, not {seed}.")
    return seed


def _make_absolute(section: dict[str, Any], key: str) -> None:
    """So that the saved config holds in any working folder."""
    name = section[key]
    if name and name.lower() not in list_pretrained() and (path := user_path(name)).exists():
        section[key] = str(path.absolute())
