"""A trained model as plain data, and the published folder that holds it."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from gcu_zoo.data.framing import Framing
from gcu_zoo.errors import InputError
from gcu_zoo.files import FORMAT, check_format, read_json, replacing, write_json
from gcu_zoo.zoo.base_model import BaseModel
from gcu_zoo.zoo.differences import Differences, tensors_sha256

WEIGHTS_FILE, CONFIG_FILE, CARD_FILE = "model.safetensors", "config.json", "README.md"
PUBLISHED_FILES = (WEIGHTS_FILE, CARD_FILE, CONFIG_FILE)
LIBRARY = "gcu-zoo"
# The first release would take differences for whole weights, so their folders have a format that it refuses.
DIFFERENCES_FORMAT, DIFFERENCES_DTYPE = 2, "int8"
# The `data.*` keys that a model keeps, each with the value that its absence means.
USUAL_FRAMING = {key.name: key.default for key in fields(Framing) if key.name != "size"}
MODEL_KEYS = ("arch", "arch_args", "conv_activation", "dense_activation", "activation_args", "sites")
# With these timm reads other files or downloads. They only choose starting weights, so no model needs them.
_LOADING_ARGS = ("checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir", "pretrained")


@dataclass
class Weights:
    """All that rebuilds a trained model. `model_args` has MODEL_KEYS, and `match` if that is on."""

    model_args: dict[str, Any]
    state_dict: dict[str, torch.Tensor] = field(repr=False)  # The tensors are in fp32.
    classes: list[str]
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    metrics: dict[str, Any]
    recipe: dict[str, Any]
    stored_dtype: str = "float32"
    widened: bool = False  # If true, it is stored in fp32, but came from a file with fewer bits.
    framing: dict[str, Any] = field(default_factory=dict)  # `framing_in` gives this.
    base_model: BaseModel | None = None
    license: str | None = None  # It is set where it isn't the base's.
    warnings: list[str] = field(default_factory=list)  # Its run gave these.
    differences: Differences | None = None  # `state_dict` was rebuilt from these.

    def __post_init__(self) -> None:
        """Raises ValueError or TypeError for fields that we can't have written."""
        args = {key: self.model_args.get(key) for key in MODEL_KEYS}
        if self.model_args.get("match"):
            args["match"] = True
        args["arch_args"] = {k: v for k, v in (args["arch_args"] or {}).items() if k not in _LOADING_ARGS}
        self.model_args = args
        self.mean, self.std = tuple(map(float, self.mean)), tuple(map(float, self.std))
        self.framing = framing_in(self.framing)
        is_valid = {
            "arch": isinstance(args["arch"], str) and ":" not in args["arch"],  # no timm/hf-hub:...
            "classes": isinstance(self.classes, list) and {type(name) for name in self.classes} == {str},
            "image_size": isinstance(self.image_size, int) and 1 <= self.image_size <= 4096,
            "mean": len(self.mean) == 3 and all(map(math.isfinite, self.mean)),
            "std": len(self.std) == 3 and all(0 < value < math.inf for value in self.std),
            "metrics": isinstance(self.metrics, dict),
            "recipe": isinstance(self.recipe, dict),
            "warnings": isinstance(self.warnings, list) and {*map(type, self.warnings)} <= {str},
            "license": isinstance(self.license, str | None),
        }
        for name, valid in is_valid.items():
            if not valid:
                raise ValueError(f"{name} is not valid")
        self.state_dict = {
            key: tensor.float() if tensor.is_floating_point() else tensor
            for key, tensor in self.state_dict.items()
        }

    @cached_property
    def sha256(self) -> str:
        """That of model.safetensors. For a checkpoint, that of the fp32 file it would be published as."""
        return hashlib.sha256(_serialise(self.state_dict, fp16=False)).hexdigest()

    @property
    def effective_license(self) -> str | None:
        """Its own, or else that of the nearest model that it started from."""
        inherited = self.recipe.get("started_from", {}).get("license")
        return self.license or inherited or (self.base_model.license if self.base_model else None)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The arguments of `Preprocess`."""
        return {"image_size": self.image_size, "mean": self.mean, "std": self.std, **self.framing}


def framing_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of USUAL_FRAMING that have other values here, checked and in their one spelling."""
    checked = vars(Framing(1, **{key: values[key] for key in USUAL_FRAMING if values.get(key) is not None}))
    return {key: checked[key] for key, usual in USUAL_FRAMING.items() if checked[key] != usual}


def write_published(folder: Path, weights: Weights, fp16: bool) -> dict[str, Any]:
    """Write the weights, or their differences if they have those, and config.json. Returns its content."""
    differences = weights.differences
    content = _serialise(differences.tensors if differences else weights.state_dict, fp16)
    config: dict[str, Any] = {
        "format": DIFFERENCES_FORMAT if differences else FORMAT,
        "library_name": LIBRARY,
        "model": weights.model_args,
        "classes": weights.classes,
        "preprocessing": weights.preprocessing,
        "metrics": weights.metrics,
        "recipe": weights.recipe,
        "dtype": DIFFERENCES_DTYPE if differences else "float16" if fp16 else "float32",
        "sha256": hashlib.sha256(content).hexdigest(),
    }
    if config["dtype"] == "float32" and (weights.widened or weights.stored_dtype != "float32"):
        config["widened"] = True
    if weights.warnings:
        config["warnings"] = weights.warnings
    if weights.license:
        config["license"] = weights.license
    if weights.base_model:
        config["base_model"] = asdict(weights.base_model)
    if differences:
        config["differences"] = {"base_sha256": differences.base_sha256, "left_out": differences.left_out}
    with replacing(folder / WEIGHTS_FILE) as partial:
        partial.write_bytes(content)
    write_json(folder / CONFIG_FILE, config)
    return config


def read_config(folder: Path, source: object) -> dict[str, Any]:
    """A published model's config.json. Messages call the model `source`."""
    if not (folder / CONFIG_FILE).is_file():
        raise InputError(f"{source} is neither a published model nor a run: it has no {CONFIG_FILE}.")
    config = read_json(folder / CONFIG_FILE, f"the {CONFIG_FILE} of {source}")
    if config.get("library_name") != LIBRARY:
        raise InputError(f"{source} was not published by gcu-zoo: its {CONFIG_FILE} is another program's.")
    check_format(config.get("format"), source, DIFFERENCES_FORMAT if "differences" in config else FORMAT)
    return config


def read_published(folder: Path, source: object, cache_dir: str | Path | None = None) -> Weights:
    """`cache_dir` is where timm keeps a base model, if not in the Hugging Face cache."""
    config = read_config(folder, source)
    if not (folder / WEIGHTS_FILE).is_file():
        raise InputError(f"{source} is incomplete: it has no {WEIGHTS_FILE}.")
    content = (folder / WEIGHTS_FILE).read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{folder / WEIGHTS_FILE} is a Git LFS pointer. Run `git lfs pull` there.")
    if (sha256 := hashlib.sha256(content).hexdigest()) != config.get("sha256"):
        raise InputError(
            f"{source} is damaged: the SHA-256 hash of {folder / WEIGHTS_FILE} is not {CONFIG_FILE}'s."
        )
    try:
        weights = Weights(
            model_args=config["model"],
            state_dict=safetensors.torch.load(content),
            stored_dtype=config["dtype"],
            widened=config.get("widened", False),
            base_model=BaseModel(**config["base_model"]) if "base_model" in config else None,
            license=config.get("license"),
            warnings=config.get("warnings", []),
            **{key: config[key] for key in ("classes", "metrics", "recipe")},
            **{key: config["preprocessing"][key] for key in ("image_size", "mean", "std")},
            framing=config["preprocessing"],
        )
        if "differences" in config:  # `weights` has widened its tensors.
            weights.differences = Differences(safetensors.torch.load(content), **config["differences"])
    except (KeyError, TypeError, ValueError, AttributeError, safetensors.SafetensorError) as error:
        raise damaged(source, error) from error
    if weights.differences:
        weights.state_dict = _rebuilt(weights.differences, weights.base_model, source, cache_dir)
    weights.sha256 = sha256
    return weights


def _rebuilt(
    differences: Differences, base_model: BaseModel | None, source: object, cache_dir: str | Path | None
) -> dict[str, torch.Tensor]:
    if not base_model:
        raise damaged(source, KeyError("base_model"))
    base = base_model.network(source, cache_dir).state_dict()
    if tensors_sha256(base) != differences.base_sha256:
        raise InputError(
            f"{source} holds differences from {base_model.name}, and the weights that timm gives for that"
            " name are not those that it was made from: their hash differs. Delete them from the Hugging Face"
            " cache, and try again. If that doesn't help, timm has changed them since."
        )
    try:
        return differences.applied_to(base)
    except (KeyError, TypeError, RuntimeError) as error:
        raise damaged(source, error) from error


def damaged(source: object, error: Exception) -> InputError:
    return InputError(
        f"{source} is damaged: {f'it lacks {error}' if isinstance(error, KeyError) else error}."
    )


def _serialise(state_dict: dict[str, torch.Tensor], fp16: bool) -> bytes:
    def stored(key: str, tensor: torch.Tensor) -> torch.Tensor:
        # A batch norm's variance can pass fp16's 65504. Such a tensor stays as it is.
        halve = fp16 and tensor.is_floating_point() and bool(tensor.half().isfinite().all())
        halve &= not key.endswith("matched_constants")  # Their terms nearly cancel, and they are few.
        dtype = torch.float16 if halve else tensor.dtype
        # A copy unties shared ones.
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

    return safetensors.torch.save({key: stored(key, tensor) for key, tensor in state_dict.items()})
