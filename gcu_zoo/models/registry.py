"""Architectures by name."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from gcu_zoo.activations.registry import Choice
from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.models import timm_models
from gcu_zoo.models.building import check_num_classes
from gcu_zoo.models.compact_cnn import CompactCNN
from gcu_zoo.models.resnet import CifarResNet
from gcu_zoo.models.vgg import VGG16
from gcu_zoo.replace.replace import carry_out
from gcu_zoo.replace.request import Request
from gcu_zoo.replace.selection import Sites
from gcu_zoo.replace.trace import Call, TraceError, blank_images, trace

MAX_IMAGE_SIZE = 4096
Triple = tuple[float, float, float]

_BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    "compact_cnn": CompactCNN,
    "vgg16": partial(VGG16, False),
    "vgg16_bn": partial(VGG16, True),
    "resnet20": partial(CifarResNet, 3),
    "resnet56": partial(CifarResNet, 9),
}
_MODELS = dict(_BUILT_IN)


def register_model(name: str, factory: Callable[..., nn.Module]) -> None:
    """Add an architecture, for `create_model` and `model.arch`.

    Args:
        name: What to call it. Letter case doesn't count.
        factory: Builds it, as `factory(num_classes=..., **arch_args)`. One that has a parameter named
            `image_size` or `pretrained` is given that too.
    """
    key = name.lower()
    if not re.fullmatch(r"\w[\w.-]*", key):
        raise InputError(f"architecture name {name!r} may have only letters, digits, '_', '.' and '-'.")
    if key in _MODELS:
        raise InputError(f"the architecture name {name!r} is taken.")
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(f"architecture {name!r} needs a class or a function that returns a new nn.Module.")
    _MODELS[key] = factory


def registered_factory(arch: str) -> Callable[..., nn.Module] | None:
    """What a user registered under a name. None for a built-in architecture, and for timm's."""
    return None if arch in _BUILT_IN else _MODELS.get(arch)


def list_models() -> list[str]:
    """The built-in and registered architectures, then timm's."""
    return [*sorted(_MODELS), *timm_models.timm_names()]


def model_name(arch: str) -> str:
    """The one spelling of an architecture's name."""
    key = str(arch).strip().lower()
    if key in _MODELS:
        return key
    if key.startswith(timm_models.PREFIX):
        return timm_models.checked_name(key)
    if (in_timm := timm_models.PREFIX + key).partition(".")[0] in timm_models.timm_names():
        raise InputError(f"unknown architecture {arch!r}. Did you mean {in_timm}?")
    error = unknown_name("architecture", arch, _MODELS)
    raise InputError(f"{error} timm's are named timm/<name>. One of your own needs --import.")


def input_normalisation(model: nn.Module) -> tuple[Triple, Triple]:
    """The mean and standard deviation that the model expects to be applied to pixels in [0, 1]."""
    config = getattr(model, "pretrained_cfg", None) or {}
    mean, std = (torch.tensor(config.get(key, [unit]), dtype=torch.float64) for key, unit in _PLAIN_PIXELS)
    return tuple(mean.expand(3).tolist()), tuple(std.expand(3).tolist())


_PLAIN_PIXELS = (("mean", 0.0), ("std", 1.0))


def build_network(
    arch: str,
    *,
    num_classes: int = 10,
    image_size: int | None = None,
    conv_activation: Choice = None,
    dense_activation: Choice = None,
    activation_args: dict[str, Any] | None = None,
    sites: Sites = None,
    norm_scale: float | str = "auto",
    pretrained: bool = False,
    match: bool = False,
    **arch_args: Any,
) -> nn.Module:
    """As `gcu_zoo.create_model`, except that `pretrained` never means the shipped weights."""
    arch = model_name(arch)
    activations = {"conv": conv_activation, "dense": dense_activation}
    request = Request.parse(activations, activation_args, sites, norm_scale, match)
    model = _build(arch, num_classes, image_size, pretrained, arch_args)
    if image_size and arch not in _BUILT_IN:
        _check_image_size(model, arch, image_size)
    # The built-in networks are known to need no measured scale.
    replace_at_native_size(
        model, request, image_size, pretrained=pretrained, measure_scale=arch not in _BUILT_IN
    )
    return model


def replace_at_native_size(
    model: nn.Module, request: Request, image_size: int | None, **options: bool
) -> None:
    if request.wanted:
        calls = native_calls(model, image_size)
        # ReLU in the dense layers is every recipe's default, so it is fine where there are none.
        if request.wanted != {"dense": "relu"} or request.candidates(calls):
            carry_out(model, calls, request, **options)


def native_calls(model: nn.Module, image_size: int | None) -> list[Call]:
    """The sites at the model's own resolution, because small images make late maps look pooled."""
    model = timm_models.at_native_size(model)
    try:
        return trace(model)
    except TraceError as error:
        if image_size is None:
            raise InputError(f"{error.summary} Give the image_size that it takes.") from error
        return trace(model, blank_images(model, image_size))


def _check_image_size(model: nn.Module, arch: str, image_size: int) -> None:
    images = blank_images(model, image_size)
    try:
        if any(map(nn.parameter.is_lazy, model.parameters())):  # These take their shape from the first batch.
            with torch.no_grad():
                model.eval()(images)
            model.train()
        trace(model, images)
    except (TraceError, RuntimeError) as error:
        cause = error.__cause__ or error
        raise InputError(f"{arch} can't take RGB images of image_size {image_size}: {cause}") from error


def _build(
    arch: str, num_classes: int, image_size: int | None, pretrained: bool, arch_args: dict[str, Any]
) -> nn.Module:
    check_num_classes(num_classes)
    if image_size is not None and not (isinstance(image_size, int) and 0 < image_size <= MAX_IMAGE_SIZE):
        raise InputError(f"image_size must be a whole number from 1 to {MAX_IMAGE_SIZE}, not {image_size!r}.")
    try:
        if arch in _MODELS:
            model = _call_factory(_MODELS[arch], num_classes, image_size, pretrained, arch_args)
        else:
            model = timm_models.build(arch, num_classes, image_size, pretrained, arch_args)
    except InputError as error:
        raise InputError(f"{arch}: {error}") from error
    except Exception as error:
        raise InputError(
            f"{arch} can't be built with image_size {image_size} and arch_args {arch_args}:"
            f" {type(error).__name__}: {error}"
        ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"the factory of {arch} gave {type(model).__name__}, not an nn.Module.")
    return model


def _call_factory(
    factory: Callable[..., nn.Module],
    num_classes: int,
    image_size: int | None,
    pretrained: bool,
    arch_args: dict[str, Any],
) -> nn.Module:
    parameters = inspect.signature(factory).parameters
    if pretrained and "pretrained" not in parameters:
        raise InputError(
            "it has no pretrained weights in timm. Use a timm/<name>, or give model.weights your own, or a"
            " name from `gcu-zoo list weights`."
        )
    offered = {"image_size": image_size, "pretrained": pretrained}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in sorted(arch_args.keys() - parameters.keys()):
            raise unknown_name("key of arch_args", key, parameters.keys() - {"num_classes", *offered})
    given = {key: value for key, value in offered.items() if key in parameters and value is not None}
    return factory(num_classes=num_classes, **given, **arch_args)
