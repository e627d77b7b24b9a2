"""RMSprop that is quick on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.adam import adam


class RMSprop(torch.optim.RMSprop):
    """torch's RMSprop, with the same state. On a CPU it updates in one pass over memory, not five."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not all(map(_can_fuse, self.param_groups)):
            return super().step(closure)
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                self._fused_update(group)
        return loss

    def _fused_update(self, group: dict[str, Any]) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        for parameter in parameters:
            state = self.state[parameter]
            if not state:
                state.update(step=torch.zeros(()), square_avg=torch.zeros_like(parameter))
            state["step"] += 1
            # A dead unit's average decays into subnormal numbers, which are slow. The floor is lost in eps.
            if int(state["step"]) % 50 == 0:
                state["square_avg"].clamp_(min=1e-30)
        grads = [parameter.grad for parameter in parameters]
        squares = [self.state[parameter]["square_avg"] for parameter in parameters]
        # RMSprop is Adam without momentum, so late in training that the bias correction is 1.
        late = list(torch.full((len(parameters),), 1e7).unbind())
        adam(
            parameters, grads, grads, squares, [], late, fused=True, amsgrad=False, maximize=False,
            beta1=0.0, beta2=group["alpha"], lr=group["lr"], eps=group["eps"], weight_decay=0.0,
        )  # fmt: skip


def _can_fuse(group: dict[str, Any]) -> bool:
    extras = ("momentum", "weight_decay", "centered", "maximize")
    return not any(group[extra] for extra in extras) and all(
        parameter.is_cpu and parameter.dtype is torch.float32 for parameter in group["params"]
    )
