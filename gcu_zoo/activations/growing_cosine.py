"""The Growing Cosine Unit."""

import torch
from torch import Tensor, nn


def gcu(x: Tensor) -> Tensor:
    return x * torch.cos(x)


class GCU(nn.Module):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return gcu(x)
