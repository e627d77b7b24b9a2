"""The public `create_model`, whose `pretrained` also finds the shipped weights."""

import warnings
from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec

import torch
from torch import nn

from gcu_zoo.errors import InputError
from gcu_zoo.models import registry, timm_models
from gcu_zoo.replace.replace import find_sites
from gcu_zoo.zoo.base_model import BaseModel
from gcu_zoo.zoo.catalogue import shipped_for, untrained
from gcu_zoo.zoo.loading import build_model, read_shipped, shipped_config

_Arguments = ParamSpec("_Arguments")
_CHOICES = "conv_activation", "dense_activation", "activation_args", "sites", "match"


def _with_shipped_weights(create: Callable[_Arguments, nn.Module]) -> Callable[_Arguments, nn.Module]:
    @wraps(create)
    def create_model(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> nn.Module:
        bound = signature(create).bind(*args, **kwargs)
        bound.apply_defaults()
        shipped = _shipped_model(**bound.arguments) if bound.arguments["pretrained"] else None
        return create(*args, **kwargs) if shipped is None else shipped

    create_model.__module__ = __name__  # where pickle looks for it
    return create_model


create_model = _with_shipped_weights(registry.create_model)


def _shipped_model(
    arch: str, num_classes: int, image_size: int | None, arch_args: dict[str, Any], **others: Any
) -> nn.Module | None:
    """None leaves it to timm's weights, or to a user's factory."""
    arch, choice = registry.model_name(arch), {key: others[key] for key in _CHOICES}
    is_timms = arch.startswith(timm_models.PREFIX)
    names = [name for name in shipped_for(arch) if _is_of(name, arch)]
    if not names or (is_timms and not choice["match"]):
        return None
    with torch.random.fork_rng(devices=[]):
        for name in names:
            config = shipped_config(name)
            wanted = registry.create_model(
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
