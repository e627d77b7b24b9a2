"""The loss that trains a converted network towards its original."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.convert.conversion import matched_sites
from gcu_zoo.convert.padding import Masks, masks_of, without_padding
from gcu_zoo.convert.running import repeatable, run_on
from gcu_zoo.replace.matching import watched_copy, watching_inputs
from gcu_zoo.replace.trace import Call

# A site with more values than this for each input is compared on a part of the batch. On a photo's first
# maps, comparing them all would take as long as the network itself.
_MOST_VALUES = 2**16


def distillation_lr(state_dict: Mapping[str, Any]) -> float:
    """Adam moves every weight by about the rate, so a large network is thrown off by what suits a small one.

    This gives the best rates that were tried: 1e-3 for ResNet-20, and 1e-4 for EfficientNet-B0.
    """
    count = sum(value.numel() for value in state_dict.values() if isinstance(value, Tensor))
    return float(f"{min(1e-3, 550 / max(count, 1)):.1g}")


class Teacher:
    """An original network, on its student's device. Not a module, so that no optimiser or DDP takes it in."""

    def __init__(self, original: nn.Module, calls: list[Call], student: nn.Module) -> None:
        self._student, self._sites = student, matched_sites(student, calls)
        self._wanted: dict[Call, list[Tensor]] = defaultdict(list)  # A site in a loop has several turns.
        self._masks: Masks = {}
        self._watched = watched_copy(original, calls, self._sites, self._keep_input).eval()

    def loss(self, inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the student's first output and the original's.

        The loss is the outputs' mean relative error plus the mean of those at the sites' inputs, which say
        far more about each image than its logits do. The sites' outputs would ask GCU for ReLU's corner.
        """
        self._wanted.clear()
        masks = self._masks = masks_of(self._student, inputs)
        with torch.no_grad(), repeatable(self._student):
            answers = run_on(self._watched, inputs)
        at_sites: list[Tensor] = []

        def compare(call: Call, x: Tensor) -> None:
            if self._wanted[call]:
                at_sites.append(
                    _relative_error(_sample(without_padding(x, masks)), self._wanted[call].pop(0))
                )

        with watching_inputs(self._sites, compare):
            outputs = run_on(self._student, inputs)
        at_outputs = [
            _relative_error(without_padding(output, masks), without_padding(answer, masks))
            for output, answer in zip(outputs, answers, strict=True)
        ]
        loss = torch.stack(at_outputs).mean() + sum(at_sites) / max(len(at_sites), 1)
        return loss, outputs[0], answers[0]

    def _keep_input(self, call: Call, x: Tensor, y: Tensor) -> None:
        self._wanted[call].append(_sample(without_padding(x, self._masks)).clone())  # It may be overwritten.


def _sample(x: Tensor) -> Tensor:
    if (size := x.shape[1:].numel()) <= _MOST_VALUES:
        return x
    count = math.ceil(len(x) * _MOST_VALUES / size)
    # A slice's gradient is contiguous, and slow to add to a channels-last one, so slice in memory's order.
    return x.movedim(1, -1)[:count].movedim(-1, 1) if x.stride(1) == 1 else x[:count]


def _relative_error(ours: Tensor, theirs: Tensor) -> Tensor:
    theirs = theirs.float()
    return nn.functional.mse_loss(ours.float(), theirs) / (theirs.var(correction=0) + 1e-8)
