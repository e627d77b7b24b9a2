"""Refit the layers behind replaced sites, so that each gives what it gave in the original network.

Each batch goes through the original, and then through the converted network. There every layer, as it is
reached, takes a step of recursive least squares on the error that the layers before it have left. So memory
holds one batch, and no error is corrected twice. The result is an average over the batches.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gcu_zoo.convert.layer_calls import LayerCall, Positions
from gcu_zoo.convert.running import count_of, repeatable, run_on

_ROWS_PER_INPUT, _LEAST_ROWS = 48, 2048
# The cost grows with the square of the features. A layer with more inputs is refitted by mixing its outputs.
_MOST_FEATURES, _MOST_PATCH_FEATURES = 4096, 1200
_LEAST_RIDGE = 1e-4
_GRAM_BAND = 256  # So many rows of the Gram matrix are computed at once.


@torch.no_grad()
def refit(converted: nn.Module, original: nn.Module, batches: Iterable[Any]) -> None:
    """Change `converted` in place. Both networks are in eval mode, and name their layers alike."""
    regressions: dict[str, _Regression] = {}
    generator = torch.Generator().manual_seed(0)
    for inputs in batches:
        rows = max(_LEAST_ROWS, _ROWS_PER_INPUT * count_of(inputs))
        observer = _Observer(original, rows, generator, set(regressions))
        with repeatable(original), suppress(_NothingLeft), observer:
            run_on(original, inputs)
        with suppress(_NothingLeft), _Corrector(converted, observer.targets(), regressions):
            run_on(converted, inputs)
        for regression in regressions.values():
            regression.update_average()
    for regression in regressions.values():
        regression.take_average()


class _NothingLeft(BaseException):
    """Ends a pass behind the last layer to refit, as a language model's tied head takes half its time."""


@dataclass
class _Target:
    """A sample of what a layer gave in the original."""

    input_shape: torch.Size
    positions: Positions
    values: Tensor
    # A layer without a bias may have a batch norm behind it, whose mean then does a bias's work.
    norm_mean: tuple[str, Tensor] | None = None


class _Observer(TorchFunctionMode):
    def __init__(self, original: nn.Module, rows: int, generator: torch.Generator, needed: set[str]) -> None:
        """`needed` names the layers that earlier batches have refitted."""
        super().__init__()
        self._needed = needed
        self._rows, self._generator, self._names = rows, generator, _unshared_names(original)
        self._targets: dict[str, _Target] = {}
        self._uses = Counter[str]()
        self._last: tuple[_Target, Tensor] | None = None

    def targets(self) -> dict[str, _Target]:
        """By the name of the layer's weight. One weight can't serve two calls' targets."""
        return {name: target for name, target in self._targets.items() if self._uses[name] == 1}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        layer = LayerCall.of(func, args, kwargs or {})
        name = self._names.get(id(layer.weight)) if layer else None
        if layer and not name and self._needed and self._needed <= self._targets.keys():
            raise _NothingLeft
        output = func(*args, **(kwargs or {}))
        if func is F.batch_norm and self._last and self._last[1] is args[0] and id(args[1]) in self._names:
            self._last[0].norm_mean = self._names[id(args[1])], args[1]
        elif layer and name:
            table = layer.channels_last(output)
            rows = table.shape[:-1].numel()
            if rows > 1.1 * self._rows:
                picked = torch.randint(rows, (self._rows,), generator=self._generator, device="cpu")
            else:
                picked = torch.arange(rows, device="cpu")
            positions = tuple(at.to(output.device) for at in torch.unravel_index(picked, table.shape[:-1]))
            self._targets[name] = _Target(layer.input.shape, positions, table[positions])
            self._uses[name] += 1
            self._last = self._targets[name], output
        return output


class _Corrector(TorchFunctionMode):
    def __init__(
        self, converted: nn.Module, targets: dict[str, _Target], regressions: dict[str, "_Regression"]
    ) -> None:
        super().__init__()
        self._names, self._buffers = _unshared_names(converted), dict(converted.named_buffers())
        self._targets, self._regressions = targets, regressions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._targets:
            raise _NothingLeft
        kwargs = kwargs or {}
        layer = LayerCall.of(func, args, kwargs)
        name = self._names.get(id(layer.weight), "") if layer else ""
        if (
            not layer
            or not (target := self._targets.pop(name, None))
            or target.input_shape != layer.input.shape
        ):
            return func(*args, **kwargs)
        regression = self._regressions.get(name)
        rows = layer.inputs_at(target.positions) if _is_refitted_on_inputs(layer) else None
        # Only the sampled positions need computing. But rounding would hide that a layer has no error yet.
        if regression and rows is not None:
            values = layer.outputs_for(rows)
        else:
            values = layer.channels_last(func(*args, **kwargs))[target.positions]
        error = target.values - values
        shift, sign = (layer.bias, 1) if id(layer.bias) in self._names else (None, 0)
        if shift is None and target.norm_mean:
            shift, sign = self._buffers[target.norm_mean[0]], -1
            error += shift - target.norm_mean[1]
        # Up to the first replaced site there is nothing to correct.
        if not regression and error.any() and min(layer.matrix.shape[1:]) <= _MOST_FEATURES:
            regression = self._regressions[name] = _Regression(layer, shift, sign)
        if regression:
            regression.step(layer, values - layer.offset if rows is None else rows, error)
        return func(*args, **kwargs)


def _is_refitted_on_inputs(layer: LayerCall) -> bool:
    most = _MOST_FEATURES if layer.is_pointwise else _MOST_PATCH_FEATURES if layer.groups == 1 else 0
    return layer.matrix.shape[2] <= most


class _Regression:
    """One layer's ridge regression. `shift`, times `sign`, is added to the layer's output."""

    def __init__(self, layer: LayerCall, shift: Tensor | None, sign: int) -> None:
        groups, outputs, inputs = layer.matrix.shape
        self._on_inputs, self._shift, self._sign = _is_refitted_on_inputs(layer), shift, sign
        features = inputs if self._on_inputs else outputs
        self._gram = layer.weight.new_zeros(groups, features, features)
        self._mean = layer.weight.new_zeros(groups, 1, features)
        self._rows = self._batches = 0
        self._averages = [(tensor, tensor.clone()) for tensor in (layer.weight, shift) if tensor is not None]

    def step(self, layer: LayerCall, x: Tensor, error: Tensor) -> None:
        """`x` has a row of features for each row of `error`: the layer's inputs, or its outputs."""
        x, error = (t.unflatten(1, (layer.groups, -1)).transpose(0, 1).contiguous() for t in (x, error))
        rows, features = x.shape[1:]
        self._rows += rows
        if self._shift is not None:
            self._mean += (x.mean(1, keepdim=True) - self._mean) * (rows / self._rows)
            x = x - self._mean
        # Cholesky's method reads only the lower triangle, which takes half the work.
        for start in range(0, features, _GRAM_BAND):
            end = start + _GRAM_BAND
            self._gram[:, start:end, :end] += x[..., start:end].mT @ x[..., :end]
        gram = self._gram.clone()
        # The ridge weighs as much as one row for each feature, so a layer with few rows moves little.
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += diagonal.mean(1, keepdim=True) * (features / self._rows + _LEAST_RIDGE) + 1e-9
        solver = gram.device if gram.is_cuda else "cpu"  # Apple's MPS has no Cholesky solver.
        factor, failed = torch.linalg.cholesky_ex(gram.to(solver))
        change = torch.cholesky_solve((x.mT @ error).to(solver), factor).to(gram.device)
        if failed.any() or not change.sum().isfinite():
            return
        layer.add_to_matrix(change.mT if self._on_inputs else change.mT @ layer.matrix)
        if self._shift is not None:
            offset = error.sum(1, keepdim=True) / self._rows - self._mean @ change
            self._shift += self._sign * offset.view_as(self._shift)

    def update_average(self) -> None:
        """Together the layers fit each batch's quirks, which averaging removes. Later batches count more."""
        self._batches += 1
        for tensor, average in self._averages:
            average.lerp_(tensor, 2 / (self._batches + 1))

    def take_average(self) -> None:
        for tensor, average in self._averages:
            tensor.copy_(average)


def _unshared_names(model: nn.Module) -> dict[int, str]:
    """Tensors' names by their id, without tied ones, such as an output layer that is the embedding too."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    owners = {(id(tensor), id(model.get_submodule(name.rpartition(".")[0]))) for name, tensor in tensors}
    uses = Counter(tensor for tensor, _ in owners)
    return {id(tensor): name for name, tensor in reversed(tensors) if uses[id(tensor)] == 1}
