"""Muon (Jordan et al., 2024), for any network. torch's own takes only matrices, so no convolution."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ORTHOGONAL = "orthogonal"  # marks the parameter groups that Muon steps; AdamW steps the others
ADAMW_RMS = 0.2  # the usual size of AdamW's update (Liu et al., 2025), so that one rate serves both


def orthogonalise(matrix: Tensor) -> Tensor:
    """The matrix with its singular values moved to about 1, by five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:  # the square products below are smaller this way round
        return orthogonalise(matrix.T).T
    x = matrix.float()
    x = x / x.norm().clamp_min(1e-12)
    for _ in range(5):
        square = x @ x.T
        x = torch.addmm(x, torch.addmm(square, square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.AdamW):
    """AdamW, but the groups marked `ORTHOGONAL` follow their orthogonalised Nesterov momentum."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get(ORTHOGONAL)]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            if group.get(ORTHOGONAL):
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._step_weight(weight, weight.grad, group)
        return loss

    def _step_weight(self, weight: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state, momentum = self.state[weight], group["betas"][0]
        if not state:
            # Under AdamW's names, which its `load_state_dict` expects.
            state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(weight))
        state["step"] += 1
        ahead = grad.lerp(state["exp_avg"].lerp_(grad, 1 - momentum), momentum).flatten(1)
        update = orthogonalise(ahead).reshape(weight.shape)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(update, alpha=-group["lr"] * ADAMW_RMS * math.sqrt(max(ahead.shape)))
