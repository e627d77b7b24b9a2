"""A call of a linear or convolution layer, seen as a matrix product, however the model's code spells it."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Positions = tuple[Tensor, ...]  # There is an index for each axis of the output, apart from the channels'.

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    F.linear: ("input", "weight", "bias"),
    torch.addmm: ("bias", "input", "weight"),  # GPT-2's layers call this.
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _CONVOLUTION),
}


@dataclass
class LayerCall:
    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    transposed: bool = False  # If true, the weight has a row for each input, not for each output.

    @classmethod
    def of(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "LayerCall | None":
        names = _ARGUMENTS.get(function, ())
        if not names or not kwargs.keys() <= {*names}:
            return None
        call = cls(**dict(zip(names, args, strict=False)), **kwargs, transposed=function is torch.addmm)
        is_batch = call.input.ndim == call.weight.ndim if call.weight.ndim > 2 else call.input.ndim > 1
        has_plain_bias = call.bias is None or call.bias.shape[:-1].numel() == 1
        return call if is_batch and has_plain_bias and call.weight.ndim > 1 else None

    @property
    def matrix(self) -> Tensor:
        """The weight as (groups, outputs, inputs)."""
        weight = self.weight.T if self.transposed else self.weight
        return weight.flatten(1).unflatten(0, (self.groups, -1))

    @property
    def is_pointwise(self) -> bool:
        return self.weight.shape[2:].numel() == 1

    @property
    def offset(self) -> Tensor | float:
        return 0.0 if self.bias is None else self.bias

    def outputs_for(self, rows: Tensor) -> Tensor:
        """What the layer gives for the rows of `inputs_at`."""
        grouped = rows.unflatten(1, (self.groups, -1))
        return torch.einsum("rgi,goi->rgo", grouped, self.matrix).flatten(1) + self.offset

    def add_to_matrix(self, change: Tensor) -> None:
        weight = self.weight.T if self.transposed else self.weight
        weight += change.reshape(weight.shape)

    def channels_last(self, output: Tensor) -> Tensor:
        return output.movedim(1, -1) if self.weight.ndim > 2 else output

    def inputs_at(self, positions: Positions) -> Tensor:
        """A row for each of those positions of the output, with the inputs that it is computed from."""
        if self.weight.ndim == 2:
            return self.input[positions]
        kernel = self.weight.shape[2:]
        strides, dilations = (_per_axis(value, len(kernel)) for value in (self.stride, self.dilation))
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
        if self.padding == "same":
            margins = [((span - 1) // 2, span // 2) for span in spans]
        else:
            margins = [(m, m) for m in _per_axis(0 if self.padding == "valid" else self.padding, len(kernel))]
        patches = self.input
        if any(map(any, margins)):
            patches = F.pad(patches, [side for pair in reversed(margins) for side in pair])
        for axis, (span, stride, dilation) in enumerate(zip(spans, strides, dilations, strict=True), 2):
            patches = patches.unfold(axis, span, stride)[..., ::dilation]
        return patches.movedim(1, len(kernel) + 1)[positions].flatten(1)


def _per_axis(value: Any, axes: int) -> list[int]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return values * (axes // len(values))
