"""LightningCLI for `fit`, `validate` and `test`: from arguments to data, model and trainer."""

import json
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import set_loader
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from gcu_zoo.commands import COMMANDS, IMPORT_HELP
from gcu_zoo.errors import InputError
from gcu_zoo.files import user_path
from gcu_zoo.training.arguments import (
    COUNT_OR_FRACTION_KEYS,
    FROM_DATA,
    SECTIONS,
    Layer,
    merge_layers,
    split_arguments,
)
from gcu_zoo.training.classifier import Classifier
from gcu_zoo.training.datamodule import ImageData
from gcu_zoo.training.network import activation_choice, load_state, starting_weights, warn_of_swap
from gcu_zoo.training.run_folder import RunFolder
from gcu_zoo.training.saved_config import Saved, folder_layer, precision_layer, weights_layer
from gcu_zoo.training.trainer import ZooTrainer, build_trainer, resolve_trainer_settings
from gcu_zoo.yaml_files import parse_yaml
from gcu_zoo.zoo import list_pretrained

set_loader("gcu_zoo", parse_yaml, exceptions=(yaml.YAMLError,))


class ZooCLI(LightningCLI):
    """Builds everything that a command needs, and runs and writes nothing.

    Later layers win: defaults, then the checkpoint's settings, then each --config, then flags.
    """

    model: Classifier
    datamodule: ImageData
    trainer: ZooTrainer

    def __init__(
        self, command: str, argv: Sequence[str], make_data: Callable[..., ImageData] = ImageData
    ) -> None:
        self.command, self._argv, self._make_data = command, argv, make_data
        self.saved: Saved | None = None
        _quieten_lightning()
        super().__init__(
            Classifier,
            ImageData,
            save_config_callback=None,
            seed_everything_default=0,
            parser_kwargs={
                "prog": f"gcu-zoo {command}",
                "description": COMMANDS[command],
                "parser_mode": "gcu_zoo",
                "exit_on_error": False,
                "allow_abbrev": False,
                "epilog": f"--config also takes a name from `gcu-zoo list configs`. --import: {IMPORT_HELP}.",
            },
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    @property
    def seed(self) -> int:
        return self.settings["seed_everything"]

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--run_dir", type=str | None, help="The run's folder. By default a new one under runs/.")
        add("--resume", type=bool, default=False, help="Start the run in run_dir, or continue it.")
        add(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint or run folder, which brings its settings along.",
        )
        add(
            "--publish_to",
            type=str | None,
            help="Publish the model when it is trained, as `publish --to` does.",
        )
        for section, cls in SECTIONS.items():
            skip = FROM_DATA if cls is Classifier else set()
            parser.add_class_arguments(cls, section, skip=skip, instantiate=False, fail_untyped=False)
        for action in parser._actions:
            if action.dest in COUNT_OR_FRACTION_KEYS:  # jsonargparse would try float first, and read 1 as 1.0
                vars(action)["_typehint"] = int | action._typehint  # type: ignore[attr-defined]

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        files, flags = split_arguments(self._argv)
        layers = [*files, flags]
        given = merge_layers(parser, layers)
        folder = RunFolder(Path(given.run_dir).expanduser()) if given.run_dir else None
        resuming = self.command == "fit" and given.resume
        if resuming and not (folder or given.ckpt_path):
            raise InputError("--resume true needs --run_dir: the folder to start or continue.")
        if given.ckpt_path:
            self.saved = Saved.read(given.ckpt_path)
            layers.insert(0, self.saved.layer(self.command))
        if resuming and folder and folder.record() and folder.config_file.exists():
            if folder.checkpoint_file.exists():
                self.saved = Saved.read(folder.checkpoint_file)
            layers.insert(0, precision_layer(folder) if files else folder_layer(folder))
        if given.model.weights and not given.ckpt_path and not self.saved:
            layers.insert(_position_of_weights(parser, layers), weights_layer(given.model.weights))
        self.config = merge_layers(parser, layers)
        if not 0 <= (seed := self.config.seed_everything) < 2**32 or seed is False:
            raise InputError(f"seed_everything must be a whole number from 0 to {2**32 - 1}, not {seed}.")

    def instantiate_classes(self) -> None:
        self.settings: dict[str, Any] = json.loads(
            self.parser.dump(self.config, format="json", skip_unset=False)
        )
        data, model = self.settings["data"], self.settings["model"]
        for section, key in (data, "root"), (model, "weights"):  # so that they hold in any working folder
            if (
                section[key]
                and section[key].lower() not in list_pretrained()
                and (path := user_path(section[key])).exists()
            ):
                section[key] = str(path.absolute())
        self.datamodule = self._make_data(**data)
        self.model = self._build_model()
        resolved = resolve_trainer_settings(self.settings["trainer"])
        self.settings["trainer"]["precision"] = resolved["precision"]
        try:
            objects = self.parser.instantiate(self.config).trainer
        except Exception as error:
            raise InputError(f"an object under `trainer` can't be built: {error}") from error
        self.trainer = build_trainer(
            vars(objects) | resolved, self.settings if self.command == "fit" else None
        )

    def _build_model(self) -> Classifier:
        data, arguments = self.datamodule, self.settings["model"]
        trained_on = None
        if self.saved:
            started_from = self.saved.ours["config"]["model"].get("weights")
            if self.settings["ckpt_path"] and arguments["weights"] not in (None, started_from):
                raise InputError("--ckpt_path and model.weights both name weights. Give only one of them.")
            trained_on = self.saved.ours["classes"]
            arguments = arguments | {"pretrained": False, "weights": None}
        elif self.command != "fit":
            if not arguments["weights"]:
                raise InputError(f"`{self.command}` needs --ckpt_path or --model.weights.")
            trained_on = list(starting_weights(arguments["weights"]).classes)
        if trained_on not in (None, data.classes):
            raise InputError(
                f"the model's classes are {_some(trained_on)}, and the data's are {_some(data.classes)}."
                " Set data.dataset and data.root, or train a new head with `fit --model.weights`."
            )
        model = Classifier(**arguments, classes=data.classes, image_size=data.image_size)
        if self.saved:
            load_state(model.network, self.saved.network_state, str(self.saved.path))
            model.on_load_checkpoint(self.saved.content)
            swapped = activation_choice(arguments) != activation_choice(self.saved.ours["config"]["model"])
            if swapped and self.command != "fit":  # which refuses
                warn_of_swap()
        return model


def _position_of_weights(parser: LightningArgumentParser, layers: list[Layer]) -> int:
    """Weights bring their architecture: it beats earlier layers, but not the layer that names them."""
    return max(at for at, layer in enumerate(layers) if merge_layers(parser, [layer]).model.weights)


def _some(classes: list[str]) -> str:
    return f"{classes[:12]}" + (f" and {len(classes) - 12} more" if len(classes) > 12 else "")


def _quieten_lightning() -> None:
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)  # they print their report by it
    warnings.filterwarnings("ignore", message=".*sync_dist=True")  # Tally has summed over the ranks
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module=r"lightning\.", category=FutureWarning)
