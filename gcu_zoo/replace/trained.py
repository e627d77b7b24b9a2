"""Tell trained weights from fresh ones, by signs that rescaling a layer doesn't change."""

import torch
from torch import Tensor, nn

from gcu_zoo.compat.torch_internals import Convolution
from gcu_zoo.errors import InputError
from gcu_zoo.replace.recognise import is_norm

_MAX_SIDE = 1024  # A corner of a larger matrix tells as much, and sooner.
_MARGIN = 1.5  # For random matrices, the largest singular value's SD is at most about 0.4.
_POWER_STEPS = 12


class TrainedWeightsError(InputError):
    """A default would have rescaled trained weights."""


@torch.no_grad()
def is_trained(model: nn.Module) -> bool:
    """Whether a network's weights show training.

    A normalisation layer starts with one shift for all its channels, and the first step ends that. Without
    such layers, a weight matrix must have more structure than random numbers have. That takes real training,
    so a small network that has hardly moved passes for fresh.
    """
    shifts = [_shift(norm) for norm in model.modules() if is_norm(norm)]
    known = [shift for shift in shifts if isinstance(shift, Tensor) and not shift.is_meta]
    if any(shift.min() != shift.max() for shift in known):
        return True
    if any(shift.requires_grad for shift in known):
        return False
    weights = (layer.weight for layer in model.modules() if isinstance(layer, Convolution | nn.Linear))
    return any(
        _has_structure(weight)
        for weight in weights
        if not weight.is_meta and not nn.parameter.is_lazy(weight)
    )


def _shift(norm: nn.Module) -> object:
    """The bias, because some recipes draw the scale at random. RMS norm has only the scale."""
    bias = getattr(norm, "bias", None)
    return norm.weight if bias is None else bias


def _has_structure(weight: Tensor) -> bool:
    """An m × n matrix of independent numbers with SD 1 has no singular value much above √m + √n."""
    matrix = weight.flatten(1)[:_MAX_SIDE, :_MAX_SIDE].to("cpu", torch.float32)
    if min(matrix.shape) < 2 or matrix.min() == matrix.max():
        return False
    matrix = (matrix - matrix.mean()) / matrix.std()
    direction = matrix[matrix.norm(dim=1).argmax()]
    for _ in range(_POWER_STEPS):
        direction = nn.functional.normalize(matrix @ direction @ matrix, dim=0)
    return bool((matrix @ direction).norm() > sum(side**0.5 for side in matrix.shape) + _MARGIN)
