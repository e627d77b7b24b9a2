"""The Growing Cosine Unit: a fused kernel where one can run, and the formula wherever torch traces."""

import torch
from torch import Tensor

from gcu_zoo.activations.curves import GROWING_COSINE
from gcu_zoo.activations.formulas import Activation
from gcu_zoo.activations.fused import evaluate, is_eager


def gcu(x: Tensor) -> Tensor:
    """x·cos x. Only x is kept for the backward pass."""
    if not torch.jit.is_scripting() and is_eager(x):
        return evaluate(GROWING_COSINE, x)
    return x * torch.cos(x)


class GCU(Activation):
    """x·cos x. `inplace` is accepted and ignored."""

    def forward(self, x: Tensor) -> Tensor:
        return gcu(x)
