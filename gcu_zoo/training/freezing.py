"""Holding parts of a pretrained network still while it is fine-tuned."""

import math
from collections.abc import Collection

from torch import nn

from gcu_zoo.compat.torch_internals import BatchNorm
from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.replace.selection import matches_name


def freeze_parameters(network: nn.Module, patterns: list[str]) -> None:
    """For good. A pattern is a glob of parameters' names, and a module's name stands for all inside it."""
    parameters = dict(network.named_parameters())
    for pattern in patterns:
        if not (names := [name for name in parameters if matches_name(name, pattern)]):
            raise InputError(f"model.freeze: {unknown_name('parameter', pattern, parameters)}")
        for name in names:
            parameters[name].requires_grad_(False)
    if patterns and not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("model.freeze leaves nothing to train.")


def frozen_norms(network: nn.Module, patterns: list[str]) -> list[str]:
    """The names of the layers with running statistics that `freeze_parameters` has frozen."""

    def is_frozen(name: str, layer: nn.Module) -> bool:
        if parameters := list(layer.parameters(recurse=False)):
            return not any(parameter.requires_grad for parameter in parameters)
        return any(matches_name(name, pattern) for pattern in patterns)

    return [
        name
        for name, layer in network.named_modules()
        if patterns and getattr(layer, "running_var", None) is not None and is_frozen(name, layer)
    ]


def keep_statistics(network: nn.Module, names: Collection[str], every_batch_norm: bool) -> None:
    """Have those layers use their running statistics, and not update them, until the next `train()`."""
    for name, layer in network.named_modules():
        if name in names or (every_batch_norm and isinstance(layer, BatchNorm)):
            layer.training = False  # `eval()` would reach the dropout inside timm's layers too.


def require_backbone_epochs(freeze_epochs: int, epochs: float) -> None:
    if 0 < epochs <= freeze_epochs:
        raise InputError(
            f"the backbone would never train: model.freeze_epochs is {freeze_epochs}, and the run ends with"
            f" epoch {math.ceil(epochs)}. Lower it, or raise trainer.max_epochs or max_steps. To train"
            " only the head, name the other layers in model.freeze."
        )


class Backbone:
    """All of a network but its head."""

    def __init__(self, network: nn.Module, head_keys: Collection[str]) -> None:
        self._network = network
        self._names = [
            name for name, p in network.named_parameters() if p.requires_grad and name not in head_keys
        ]
        self.is_frozen = False

    def parameters(self) -> list[nn.Parameter]:
        return [self._network.get_parameter(name) for name in self._names]

    def set_frozen(self, frozen: bool, skip_gradients: bool) -> None:
        """Frozen, it runs in eval mode, so that batch norm's statistics stay too.

        DDP waits for every gradient, so under it they are computed anyway, and dropped before each step.
        """
        if frozen or self.is_frozen:
            self.is_frozen = frozen
            self._network.train(not frozen)
            for parameter in self.parameters():
                parameter.requires_grad_(not (frozen and skip_gradients))

    def drop_gradients_if_frozen(self) -> None:
        for parameter in self.parameters() if self.is_frozen else []:
            parameter.grad = None
