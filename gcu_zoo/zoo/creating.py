"""The public `create_model`, whose `pretrained` also finds the shipped weights."""

import warnings
from typing import Any

import torch
from torch import nn

from gcu_zoo.activations.registry import Choice
from gcu_zoo.errors import InputError
from gcu_zoo.models import registry, timm_models
from gcu_zoo.replace.replace import find_sites
from gcu_zoo.replace.selection import Sites
from gcu_zoo.zoo.base_model import BaseModel
from gcu_zoo.zoo.catalogue import shipped_for, untrained
from gcu_zoo.zoo.loading import build_model, read_shipped, shipped_config

_CHOICES = "conv_activation", "dense_activation", "activation_args", "sites", "match"


def create_model(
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
    """Build an architecture, then replace its activations as `replace_activations` does.

    Args:
        arch: A name from `list_models()`.
        num_classes: How many logits it gives. With 0 it has no head, and gives pooled features.
        image_size: The side of the images that it will see. By default the architecture's own.
        conv_activation: The activation after convolutions: a name, a class or a function. None keeps the
            architecture's own.
        dense_activation: The activation in the dense head. None keeps the architecture's own.
        activation_args: Arguments of the activation.
        sites: The sites to replace: name globs, indices or slices. None is all of them.
        norm_scale: A factor on the scale of the norm layers that feed replaced sites, or "auto".
        pretrained: Start from the shipped weights that fit these arguments, or else from timm's.
        match: Shift and scale each new activation, so that it follows the one that it replaces.
        **arch_args: Arguments of the architecture, such as `width=0.5`.

    Returns:
        The network, in training mode.
    """
    values = conv_activation, dense_activation, activation_args, sites, match
    choice: dict[str, Any] = dict(zip(_CHOICES, values, strict=True))
    if (
        pretrained
        and (shipped := _shipped_model(arch, num_classes, image_size, arch_args, choice)) is not None
    ):
        return shipped
    return registry.build_network(
        arch,
        num_classes=num_classes,
        image_size=image_size,
        norm_scale=norm_scale,
        pretrained=pretrained,
        **choice,
        **arch_args,
    )


def _shipped_model(
    arch: str, num_classes: int, image_size: int | None, arch_args: dict[str, Any], choice: dict[str, Any]
) -> nn.Module | None:
    """None leaves it to timm's weights, or to a user's factory."""
    arch = registry.model_name(arch)
    is_timms = arch.startswith(timm_models.PREFIX)
    names = [name for name in shipped_for(arch) if _is_of(name, arch)]
    if not names or (is_timms and not choice["match"]):
        return None
    with torch.random.fork_rng(devices=[]):
        for name in names:
            config = shipped_config(name)
            wanted = registry.build_network(
                arch, num_classes=len(config["classes"]), image_size=image_size, **choice, **arch_args
            )
            has_same_args = (choice["activation_args"] or {}) == (config["model"]["activation_args"] or {})
            if has_same_args and _structure(wanted) == _structure(untrained(name)):
                break
        else:
            listed = "; ".join(f"{name} has {_arguments_of(name)}" for name in names)
            message = f"no shipped weights fit this {arch}. load_pretrained takes their names: {listed}."
            if not is_timms:
                raise InputError(message)
            warnings.warn(f"{message} It starts from timm's weights.", stacklevel=3)
            return None
    return build_model(read_shipped(name), name, num_classes, arch_args).train()


def _is_of(name: str, arch: str) -> bool:
    """A timm model must have started from the very checkpoint that was asked for."""
    config = shipped_config(name)
    if not arch.startswith(timm_models.PREFIX):
        return config["model"]["arch"] == arch
    base = BaseModel.of(arch)
    return base is not None and config.get("base_model", {}).get("name") == base.name


def _structure(model: nn.Module) -> object:
    """Equal for networks that the same weights serve, however their arguments were spelt."""
    return find_sites(model), {key: value.shape for key, value in model.named_parameters()}


def _arguments_of(name: str) -> str:
    config = shipped_config(name)
    model = config["model"]
    arguments = {key: model.get(key) for key in _CHOICES} | model["arch_args"]
    arguments["image_size"] = config["preprocessing"]["image_size"]
    return ", ".join(f"{key}={value!r}" for key, value in arguments.items() if value and value != "native")
