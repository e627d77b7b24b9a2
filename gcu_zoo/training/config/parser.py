"""The config keys, which Lightning's argument parser takes from the classes that they configure."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from typing import Any

import yaml
from jsonargparse import ActionConfigFile, ArgumentParser, set_loader
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from gcu_zoo.command_names import COMMANDS, IMPORT_HELP
from gcu_zoo.compat.argparse_internals import prefer_whole_numbers
from gcu_zoo.errors import InputError
from gcu_zoo.training.callbacks.feature_maps import FeatureMaps
from gcu_zoo.training.callbacks.gradient_rms import GradientRMS
from gcu_zoo.training.callbacks.site_signals import SiteSignals
from gcu_zoo.training.classifier import Classifier
from gcu_zoo.training.datamodule import ImageData
from gcu_zoo.yaml_files import parse_yaml

DIAGNOSTICS: dict[str, type] = {
    "gradient_rms": GradientRMS,
    "feature_maps": FeatureMaps,
    "site_signals": SiteSignals,
}
SECTIONS: dict[str, type] = {"model": Classifier, "data": ImageData, "trainer": Trainer, **DIAGNOSTICS}
FROM_DATA = {"num_classes", "image_size", "classes"}  # These arguments of Classifier are no config keys.
TOP_LEVEL: dict[str, tuple[Any, Any, str]] = {
    "seed_everything": (
        bool | int,
        0,
        "Decides the initial weights, the order, the augmentation and dropout.",
    ),
    "run_dir": (str | None, None, "The run's folder. By default a new one under runs/."),
    "resume": (bool, False, "Start the run in run_dir, or continue it."),
    "ckpt_path": (str | None, None, "A checkpoint or run folder, which brings its settings along."),
    "publish_to": (str | None, None, "Publish the model when it is trained, as `publish --to` does."),
}
_COUNT_OR_FRACTION_KEYS = {
    *(f"trainer.limit_{split}_batches" for split in ("train", "val", "test")),
    "trainer.overfit_batches",
    "trainer.val_check_interval",
}

set_loader("gcu_zoo", parse_yaml, exceptions=(yaml.YAMLError,))


@cache
def config_parser(command: str) -> LightningArgumentParser:
    parser = LightningArgumentParser(
        prog=f"gcu-zoo {command}",
        description=COMMANDS[command],
        epilog=f"--import: {IMPORT_HELP}.",
        parser_mode="gcu_zoo",
        exit_on_error=False,
        allow_abbrev=False,
    )
    parser.add_argument(
        "-c", "--config", action=ActionConfigFile, help="A file, or a name from `gcu-zoo list configs`."
    )
    for key, (kind, default, meaning) in TOP_LEVEL.items():
        parser.add_argument(f"--{key}", type=kind, default=default, help=meaning)
    for section in SECTIONS:
        add_section(parser, section)
    prefer_whole_numbers(parser, _COUNT_OR_FRACTION_KEYS)
    return parser


def add_section(parser: ArgumentParser, section: str) -> None:
    skip = FROM_DATA if section == "model" else set()
    parser.add_class_arguments(SECTIONS[section], section, skip=skip, instantiate=False, fail_untyped=False)


@cache
def config_keys() -> set[str]:
    """The dotted name of every key."""
    return set(config_parser("fit").get_defaults().keys()) - {"config"}


def with_objects(trainer_config: Mapping[str, Any]) -> dict[str, Any]:
    """The Trainer's arguments, with the callbacks, loggers and plugins that they name built."""
    parser = config_parser("fit")
    try:  # It works on a copy, because the parser rewrites the lists that it is given.
        return vars(parser.instantiate(parser.parse_object({"trainer": deepcopy(trainer_config)})).trainer)
    except Exception as error:
        raise InputError(f"an object under `trainer` can't be built: {error}") from error
