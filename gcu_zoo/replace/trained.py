"""Tell trained weights from fresh ones, by signs that rescaling a layer doesn't change."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from gcu_zoo.compat.torch_internals import Convolution
from gcu_zoo.replace.recognise import is_norm

_MAX_SIDE = 256  # A corner of a larger matrix tells as much, and sooner.
_MARGIN = 1.5  # For random matrices, the largest singular value's SD is at most about 0.4.
_STANDARD_ERRORS = 3.7  # One fresh network in 10,000 has a correlation beyond this.


@torch.no_grad()
def is_trained(model: nn.Module) -> bool:
    """Whether a network's weights show training.

    A normalisation layer starts with one shift for all its channels, and the first step ends that. Without
    such layers, the weights must have more structure than random numbers have. That takes real training,
    so a network that has hardly moved, or has only a dozen units, passes for fresh.
    """
    shifts = [_shift(norm) for norm in model.modules() if is_norm(norm)]
    known = [shift for shift in shifts if isinstance(shift, Tensor) and not shift.is_meta]
    if any(shift.min() != shift.max() for shift in known):
        return True
    if any(shift.requires_grad for shift in known):
        return False
    weights = (layer.weight for layer in model.modules() if isinstance(layer, Convolution | nn.Linear))
    matrices = [
        weight.flatten(1)[:_MAX_SIDE, :_MAX_SIDE].to("cpu", torch.float32)
        for weight in weights
        if not weight.is_meta and not nn.parameter.is_lazy(weight)
    ]
    return any(map(_has_structure, matrices)) or _are_balanced(matrices)


def _shift(norm: nn.Module) -> object:
    """The bias, because some recipes draw the scale at random. RMS norm has only the scale."""
    bias = getattr(norm, "bias", None)
    return norm.weight if bias is None else bias


def _has_structure(matrix: Tensor) -> bool:
    """An m × n matrix of independent numbers with SD 1 has no singular value much above √m + √n."""
    if min(matrix.shape) < 2 or matrix.min() == matrix.max():
        return False
    largest = torch.linalg.matrix_norm(((matrix - matrix.mean()) / matrix.std()).nan_to_num(), 2)
    return bool(largest > sum(side**0.5 for side in matrix.shape) + _MARGIN)


def _are_balanced(matrices: list[Tensor]) -> bool:
    """Training grows a unit's incoming and outgoing weights together. At the start they are unrelated."""
    scores = set()  # Copies of one block count once.
    for before, after in pairwise(matrices):
        # A decoder may start as its encoder's transpose.
        if len(before) == after.shape[1] > 2 and not torch.equal(before, after.T):
            sizes = torch.stack([before.norm(dim=1), after.norm(dim=0)])
            if (sizes.std(1) > 1e-3 * sizes.mean(1)).all():
                correlation = sizes.argsort().argsort().float().corrcoef()[0, 1]
                scores.add(float(correlation) * (len(before) - 1) ** 0.5)
    return sum(scores) > _STANDARD_ERRORS * len(scores) ** 0.5
