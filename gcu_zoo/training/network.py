"""The untrained network that a config's `model` section describes."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

import torch
from torch import nn

from gcu_zoo.activations.registry import NATIVE, activation_name
from gcu_zoo.compat.torch_internals import BatchNorm
from gcu_zoo.errors import InputError
from gcu_zoo.models import build_network
from gcu_zoo.replace.copies import light_copy
from gcu_zoo.replace.selection import parse_sites
from gcu_zoo.replace.trace import native_size

ModelConfig = Mapping[str, Any]
UNTOUCHED: ModelConfig = {
    "conv_activation": NATIVE,
    "dense_activation": NATIVE,
    "activation_args": {},
    "sites": None,
    "match": False,
}


def activation_choice(config: ModelConfig) -> dict[str, Any]:
    """The keys that say which activation goes where, each in its one spelling."""
    names = {key: activation_name(config.get(key)) for key in ("conv_activation", "dense_activation")}
    if set(names.values()) == {NATIVE}:
        return dict(UNTOUCHED)
    arguments = dict(config.get("activation_args") or {})
    sites, match = parse_sites(config.get("sites")), bool(config.get("match"))
    return {**names, "activation_args": arguments, "sites": sites, "match": match}


def create_network(config: ModelConfig, norm_scale: float | str = 1.0, pretrained: bool = False) -> nn.Module:
    arch_args = config.get("arch_args") or {}
    if reserved := arch_args.keys() & signature(build_network).parameters.keys():
        raise InputError(f"{', '.join(sorted(reserved))} can't be set in model.arch_args.")
    return build_network(
        config["arch"],
        num_classes=config["num_classes"],
        image_size=config["image_size"],
        norm_scale=norm_scale,
        pretrained=pretrained,
        **activation_choice(config),
        **arch_args,
    )


def head_keys(network: nn.Module, config: ModelConfig) -> set[str]:
    """The `state_dict` keys of the layers that give the logits: those that grow with another class."""
    with torch.random.fork_rng([]):
        wider = create_network({**config, **UNTOUCHED, "num_classes": config["num_classes"] + 1}).state_dict()
    return {key for key, value in network.state_dict().items() if value.shape != wider.get(key, value).shape}


def has_batch_norm(network: nn.Module) -> bool:
    return any(isinstance(module, BatchNorm) for module in network.modules())


def fastest_memory_format(
    network: nn.Module, num_classes: int, image_size: int | None
) -> torch.memory_format:
    """Channels-last, unless the network can't run in it, as when it flattens with `view`."""
    replica = light_copy(network, lambda tensor: tensor).eval()
    side = image_size or native_size(network)
    for memory_format in torch.channels_last, torch.contiguous_format:
        replica.to(memory_format=memory_format)
        try:
            # A single image has the strides of both formats, so it would pass in either.
            with torch.no_grad(), torch.random.fork_rng([]):
                logits = replica(torch.zeros(2, 3, side, side).contiguous(memory_format=memory_format))
        except RuntimeError:
            continue
        if (shape := getattr(logits, "shape", type(logits).__name__)) != (2, num_classes):
            raise InputError(
                f"the network must give a logit for each of {num_classes} classes; 2 images gave {shape}."
            )
        return memory_format
    return torch.contiguous_format
