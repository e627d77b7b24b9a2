"""Choosing among the shipped weights of an architecture. It reads only their config.json."""

from typing import Any

from torch import nn

from gcu_zoo.models import build_network
from gcu_zoo.zoo.loading import list_pretrained, shipped_config

# Where several weights share an architecture and an activation, these are the ones for a name without a tag.
# Programs and saved `state_dict`s rely on that, so an entry is never removed.
DEFAULT_WEIGHTS = {
    "compact_cnn.gcu_cifar10",
    "compact_cnn.relu_cifar10",
    "efficientnet_b0.gcu_in1k",
    "resnet20.gcu_cifar10",
    "resnet20.relu_cifar10",
    "vgg16_bn.gcu_imagenette",
    "vgg16_bn.relu_imagenette",
}


def shipped_for(arch: str) -> list[str]:
    """The shipped names of an architecture, in the order in which they are chosen: the default GCU first."""

    def rank(name: str) -> tuple[bool, bool]:
        return name not in DEFAULT_WEIGHTS, shipped_config(name)["model"]["conv_activation"] != "gcu"

    return sorted((name for name in list_pretrained() if family(name) == family(arch)), key=rank)


def family(name: str) -> str:
    """`efficientnet_b0`, of `timm/efficientnet_b0.ra_in1k` and of `efficientnet_b0.gcu_in1k`."""
    return name.rpartition("/")[2].partition(".")[0]


def untrained(name: str, num_classes: int | None = None, **arch_args: Any) -> nn.Module:
    """A shipped model's network, with its activations, as it is before training."""
    config = shipped_config(name)
    arguments = dict(config["model"])
    arch, own_args = arguments.pop("arch"), arguments.pop("arch_args")
    return build_network(
        arch,
        num_classes=len(config["classes"]) if num_classes is None else num_classes,
        image_size=config["preprocessing"]["image_size"],
        norm_scale=config["recipe"].get("model", {}).get("norm_scale", "auto"),
        **arguments,
        **own_args | arch_args,
    )
