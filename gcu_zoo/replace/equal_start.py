"""An equal start: the same signal size at every layer, whatever the activation (Mishkin and Matas, 2016)."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.compat.torch_internals import BatchNorm
from gcu_zoo.errors import InputError
from gcu_zoo.process_state import private_randomness
from gcu_zoo.replace.copies import light_copy, map_tensors, placement, tensors_in
from gcu_zoo.replace.recognise import is_named_activation, is_norm
from gcu_zoo.replace.replace import inside_wrappers
from gcu_zoo.replace.trace import as_arguments, refuse_lazy_layers
from gcu_zoo.replace.trained import is_trained

_TOLERANCE = 0.1  # How far, as a share, a calibrated layer's RMS may lie from its target.


def calibrate_init(
    model: nn.Module, example_inputs: Any, *, scale: float = 1.0, first_scale: float | None = None
) -> dict[str, float]:
    """Rescale a fresh network in place, so that each hidden layer's output has the same RMS.

    A layer is a linear, convolution, embedding or normalisation module, and it is hidden if it feeds another.
    Its weight and bias are multiplied by one factor. A layer that starts at zero, as the end of a residual
    branch may, stays so. Call this once the activations are in place.

    Args:
        model: A network that is yet to be trained.
        example_inputs: A batch of real inputs: a tensor, a tuple of arguments, or a mapping of keywords.
        scale: The RMS of each hidden layer's output, which is its activation's input.
        first_scale: The first layer's, if it is to differ. In a coordinate network it sets the frequencies.

    Returns:
        Each hidden layer's factor, by its name and in forward order.
    """
    first_scale = scale if first_scale is None else first_scale
    check_scale("scale", scale)
    check_scale("first_scale", first_scale)
    model = inside_wrappers(model)
    refuse_lazy_layers(model)
    if is_trained(model):
        raise InputError(
            "these weights are trained, and an equal start would wreck them. It is for a fresh network;"
            " convert_activations gives a trained one another activation."
        )
    factors, targets = _plan(model, example_inputs, scale, first_scale)
    _check(_rescaled(light_copy(model, torch.clone), factors), example_inputs, targets)
    _rescaled(model, factors)
    return factors


def check_scale(name: str, scale: Any) -> None:
    if isinstance(scale, bool | str) or not 0 < scale < math.inf:
        raise InputError(f"{name} must be a positive number, not {scale!r}.")


def _plan(
    model: nn.Module, inputs: Any, scale: float, first_scale: float
) -> tuple[dict[str, float], dict[str, float]]:
    """The factor and the target of each hidden layer, from one pass in which each output is rescaled."""
    replica = light_copy(model, torch.clone).requires_grad_()
    factors: dict[str, float] = {}
    targets: dict[str, float] = {}
    fed: list[Tensor] = []

    def rescale(name: str, output: Tensor) -> Tensor:
        if name not in factors and any(map(torch.any, _weights(replica.get_submodule(name)))):
            # A normalisation layer sets the size of what the layer before it gave, so the two count as one.
            is_first = sum(not is_norm(replica.get_submodule(other)) for other in (*factors, name)) <= 1
            targets[name], size = first_scale if is_first else scale, _rms(output)
            factors[name] = targets[name] / size if 0 < size < math.inf else 1.0  # `_check` refuses that.
        return output * factors.get(name, 1.0)

    for layer in _layers(replica).values():
        if not is_norm(layer):
            layer.register_forward_pre_hook(lambda _, given: fed.extend(tensors_in(given)))
    _run(replica, inputs, rescale)
    sources = set(_parameters_behind(fed))
    hidden = [name for name in factors if sources.intersection(_weights(replica.get_submodule(name)))]
    if not hidden:
        raise InputError(
            f"{type(model).__name__} can't be calibrated: no layer of it feeds another. Each must be a module"
            " that the network calls, such as nn.Linear, with gradients on."
        )
    return {name: factors[name] for name in hidden}, {name: targets[name] for name in hidden}


def _check(replica: nn.Module, inputs: Any, targets: dict[str, float]) -> None:
    def measure(name: str, output: Tensor) -> Tensor:
        if name in targets and not abs((size := _rms(output)) / targets[name] - 1) <= _TOLERANCE:
            raise InputError(
                f"layer {name} can't be calibrated: rescaled, its output has RMS {size:.3g}, not"
                f" {targets[name]:g}. It needs example_inputs that reach it with a finite signal, weights"
                " that it shares with no other call, and an output that grows in step with them."
            )
        return output

    _run(replica, inputs, measure)


def _run(replica: nn.Module, inputs: Any, on_output: Callable[[str, Tensor], Tensor]) -> None:
    """One pass without dropout, in which batch norm uses the batch's statistics, as it will in training."""

    def after(name: str, layer: nn.Module, given: Any, output: Any) -> Tensor:
        if not isinstance(output, Tensor):
            raise InputError(f"layer {name} can't be calibrated: a {type(layer).__name__} has no one output.")
        return on_output(name, output)

    def before(name: str, child: nn.Module, given: tuple[Tensor]) -> Tensor:
        return on_output(name, given[0])

    for name, layer in _layers(replica).items():
        if is_norm(layer) and (child := next(layer.children(), None)) is not None:
            child.register_forward_pre_hook(partial(before, name))  # timm's norms hold their activation.
        else:
            layer.register_forward_hook(partial(after, name))
    for module in replica.modules():
        module.training = isinstance(module, BatchNorm)
    device = placement(replica)[0]
    with torch.inference_mode(False), torch.enable_grad(), private_randomness(device):
        args, kwargs = map_tensors(lambda x: x.to(device, copy=True), as_arguments(replica, inputs))
        try:
            replica(*args, **kwargs)
        except InputError:
            raise
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{type(replica).__name__} can't run on these example_inputs: {error}"
            ) from error


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    def is_layer(module: nn.Module) -> bool:
        if is_norm(module):
            return bool(_weights(module))
        holds_others = any(name != "parametrizations" for name, _ in module.named_children())
        has_matrix = any(weight.ndim > 1 for weight in _weights(module))
        return has_matrix and not holds_others and not is_named_activation(module)

    return {name: module for name, module in model.named_modules() if is_layer(module)}


def _weights(layer: nn.Module) -> list[nn.Parameter]:
    return [*layer.parameters(recurse=not is_norm(layer))]


@torch.no_grad()
def _rescaled(model: nn.Module, factors: dict[str, float]) -> nn.Module:
    for name, factor in factors.items():
        for weight in _weights(model.get_submodule(name)):
            weight.mul_(factor)
    return model


def _parameters_behind(tensors: list[Tensor]) -> Iterator[Tensor]:
    """The parameters that these tensors were computed from, read off autograd's graph."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _rms(x: Tensor) -> float:
    return float(x.detach().float().square().mean().sqrt())
