"""Holding parts of a pretrained network still while it is fine-tuned."""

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


def freeze_norm_statistics(network: nn.Module) -> None:
    """Until the next `train()`. The layers' scales and shifts still learn."""
    for module in network.modules():
        if isinstance(module, BatchNorm):
            module.training = False  # not `eval()`, which would reach the dropout inside timm's layers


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
