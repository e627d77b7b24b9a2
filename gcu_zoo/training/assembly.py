"""The data, the model and the trainer that a description asks for. Building them writes nothing."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from lightning.pytorch import seed_everything
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from gcu_zoo.data.unlabelled import UNLABELLED
from gcu_zoo.errors import InputError, out_of_memory
from gcu_zoo.training.classifier import Classifier
from gcu_zoo.training.config.description import RunDescription
from gcu_zoo.training.datamodule import ImageData
from gcu_zoo.training.network import activation_choice
from gcu_zoo.training.run_code import OwnCode
from gcu_zoo.training.starting_weights import load_state, trained_classes, warn_of_other_activations
from gcu_zoo.training.trainer import ZooTrainer, build_trainer

_LOG_LEVELS = {
    "lightning.pytorch": logging.WARNING,
    "lightning.fabric": logging.WARNING,
    "lightning.pytorch.profilers": logging.INFO,  # The profilers print their report through this logger.
}


@dataclass(frozen=True)
class Assembly:
    data: ImageData
    model: Classifier
    trainer: ZooTrainer
    code: OwnCode


def assemble(
    run: RunDescription, make_data: Callable[..., ImageData] = ImageData, code: OwnCode | None = None
) -> Assembly:
    code = code or OwnCode(run)
    seed_everything(run.seed, workers=True, verbose=False)
    data = make_data(**run.config["data"])
    with code.watched():
        return Assembly(data, _build_model(run, data), build_trainer(run), code)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Without Lightning's tips and notices, which don't apply to the way it is set up here."""
    with ExitStack() as stack:
        for name, level in _LOG_LEVELS.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", message=".*sync_dist=True")  # ScoreCounter sums over the ranks.
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", module=r"lightning\.", category=FutureWarning)
        yield


def _build_model(run: RunDescription, data: ImageData) -> Classifier:
    arguments, checkpoint = run.config["model"], run.checkpoint
    if data.dataset == UNLABELLED and not arguments["distil"]:
        raise InputError("data.dataset unlabelled serves only model.distil. For class folders, it is folder.")
    if not checkpoint:
        if run.command != "fit" and not arguments["weights"]:
            raise InputError(f"`{run.command}` needs --ckpt_path or --model.weights.")
        keeps_head = run.command != "fit" or arguments["distil"]
        classes = _kept_classes(trained_classes(arguments), data) if keeps_head else data.classes
        model = Classifier(**arguments, classes=classes, image_size=data.image_size)
        if model.original and run.command != "fit":
            warn_of_other_activations()
        return model

    trained = checkpoint.about["config"]["model"]
    if run.config["ckpt_path"] and arguments["weights"] not in (None, trained.get("weights")):
        raise InputError("--ckpt_path and model.weights both name weights. Give only one of them.")
    classes = _kept_classes(checkpoint.about["classes"], data)
    arguments = arguments | {"pretrained": False, "weights": None, "norm_scale": 1.0}  # It has the weights.
    model = Classifier(**arguments, classes=classes, image_size=data.image_size)
    if activation_choice(arguments)["match"] != activation_choice(trained)["match"]:
        raise InputError("model.match differs from this checkpoint's: use it as --model.weights.")
    load_state(model.network, checkpoint.network_state, str(checkpoint.path))
    model.on_load_checkpoint(checkpoint.content)
    # `fit` refuses this case elsewhere.
    if run.command != "fit" and activation_choice(arguments) != activation_choice(trained):
        warn_of_other_activations()
    return model


def _kept_classes(trained_on: list[str], data: ImageData) -> list[str]:
    """A trained head serves only its own classes, or images without labels."""
    if data.dataset != UNLABELLED and trained_on != data.classes:
        raise InputError(
            f"the model's classes are {_some(trained_on)}, and the data's are {_some(data.classes)}."
            " Set data.dataset and data.root, or train a new head with `fit --model.weights`."
            " To convert or distil on other images, set data.dataset to unlabelled."
        )
    return trained_on


def _some(classes: list[str]) -> str:
    return f"{classes[:12]}" + (f" and {len(classes) - 12} more" if len(classes) > 12 else "")


@contextmanager
def explained_failures() -> Iterator[None]:
    """Tell the errors of torch and Lightning that the user can correct in the config's terms."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if shortage := out_of_memory(error):
            raise InputError(
                f"{shortage} Lower data.batch_size (trainer.accumulate_grad_batches makes up for it) or"
                " data.image_size, or choose a smaller model."
            ) from error
        if isinstance(error, ValueError) and "more than 1 value per channel" in str(error):
            raise InputError(
                "batch norm can't train on one value per channel, which is all that a batch of one image"
                " gives it here. Raise data.batch_size to 2 or more."
            ) from error
        if isinstance(error, MisconfigurationException) or (
            isinstance(error, ValueError) and "val_check_interval" in str(error)
        ):
            raise InputError(f"trainer: {error}") from error
        raise
