"""The learnt parameters of a network's activations, as figures to log."""

from torch import nn

from gcu_zoo.replace.replace import activation_parameters


def activation_scalars(network: nn.Module) -> dict[str, float]:
    """A single number under its own name, and one for each channel as its mean, minimum and maximum."""
    learnt = {parameter for parameter in activation_parameters(network) if parameter.requires_grad}
    scalars = {}
    for name, parameter in network.named_parameters():
        if parameter in learnt:
            values = parameter.detach().float()
            summary = {"/mean": values.mean(), "/min": values.min(), "/max": values.max()}
            for ending, value in ({"": values} if values.numel() == 1 else summary).items():
                scalars[f"activation/{name}{ending}"] = value.item()
    return scalars
