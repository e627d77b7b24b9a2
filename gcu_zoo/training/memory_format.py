"""The memory format that a network runs fastest in."""

import torch
from torch import nn

from gcu_zoo.errors import InputError
from gcu_zoo.replace.copies import light_copy
from gcu_zoo.replace.trace import native_size


def fastest_memory_format(
    network: nn.Module, num_classes: int, image_size: int | None
) -> torch.memory_format:
    """Channels-last, unless the network can't run in it, as when it flattens with `view`."""
    twin = light_copy(network, lambda tensor: tensor).eval()
    side = image_size or native_size(network)
    for memory_format in torch.channels_last, torch.contiguous_format:
        twin.to(memory_format=memory_format)
        try:
            with torch.no_grad(), torch.random.fork_rng([]):
                logits = twin(torch.zeros(1, 3, side, side).contiguous(memory_format=memory_format))
        except RuntimeError:
            continue
        if (shape := getattr(logits, "shape", type(logits).__name__)) != (1, num_classes):
            raise InputError(
                f"the network must give a logit for each of {num_classes} classes; it gave {shape}."
            )
        return memory_format
    return torch.contiguous_format
