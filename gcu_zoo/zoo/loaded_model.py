"""What a loaded network says of its classes and its input, and giving it another head."""

from typing import Any, cast

from torch import nn

from gcu_zoo.data.preprocess import Preprocess
from gcu_zoo.errors import InputError
from gcu_zoo.models.building import new_head
from gcu_zoo.replace.trace import native_size

_CROP_MODES = {"crop": "center", "squash": "squash", "pad": "border"}
# These describe timm's own weights for the architecture.
_OF_THE_BASE = "url file hf_hub_id hf_hub_filename tag test_input_size test_crop_pct pool_size"


class PretrainedModel(nn.Module):
    """For type checkers: what a loaded network has beyond an `nn.Module`. It keeps its own class."""

    classes: list[str]
    preprocess: Preprocess
    pretrained_cfg: dict[str, Any]


def timm_config(preprocess: Preprocess, classes: list[str]) -> dict[str, Any]:
    """The keys of timm's `PretrainedCfg` from which it builds the same preprocessing."""
    return {
        "input_size": (3, preprocess.image_size, preprocess.image_size),
        "mean": tuple(preprocess.mean),
        "std": tuple(preprocess.std),
        "crop_mode": _CROP_MODES[preprocess.resize],
        "crop_pct": 1.0 if preprocess.resize == "pad" else preprocess.crop_pct or 1.0,
        "interpolation": preprocess.interpolation,
        "num_classes": len(classes),
        "label_names": list(classes),
    }


def labelled(model: nn.Module, preprocess: Preprocess, classes: list[str], arch: str) -> PretrainedModel:
    for name in "classes", "preprocess":
        if callable(getattr(model, name, None)):
            raise InputError(
                f"{arch} has a `{name}` of its own, which load_pretrained would hide. Rename it."
            )
    inherited = getattr(model, "pretrained_cfg", None) or {}
    config = {key: value for key, value in inherited.items() if key not in _OF_THE_BASE.split()}
    config |= timm_config(preprocess, classes)
    # Sites are found at the architecture's own size, since at a smaller one late maps look pooled.
    vars(model)["native_image_size"] = native_size(model)
    vars(model).update(classes=classes, preprocess=preprocess, pretrained_cfg=config, default_cfg=config)
    return cast(PretrainedModel, model)


def replace_head(model: Any, trained_classes: int, num_classes: int, global_pool: str | None = None) -> None:
    """For the number of classes that it was trained on, the head keeps its weights, as in timm."""
    if num_classes == trained_classes and not global_pool:
        return
    if not hasattr(model, "reset_classifier"):
        return _replace_last_layer(model, trained_classes, num_classes)
    if global_pool is None:
        return model.reset_classifier(num_classes)
    trained = model.get_classifier().state_dict()
    model.reset_classifier(num_classes, global_pool)
    new = model.get_classifier()
    if all(key in trained and trained[key].shape == value.shape for key, value in new.state_dict().items()):
        new.load_state_dict(trained, strict=False)


def _replace_last_layer(model: nn.Module, trained_classes: int, num_classes: int) -> None:
    """For a user's network. With several layers of the head's size, there is no telling which it is."""
    layers = [
        (name, layer)
        for name, layer in model.named_modules()
        if name and isinstance(layer, nn.Linear) and layer.out_features == trained_classes
    ]
    if len(layers) != 1:
        raise InputError(
            f"can't tell which layer is the head of {type(model).__name__}. For another num_classes, give it"
            " a method reset_classifier(num_classes)."
        )
    name, layer = layers[0]
    model.set_submodule(name, new_head(layer.in_features, num_classes))
