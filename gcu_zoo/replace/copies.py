"""A cheap copy of a model to experiment on, so that the model itself is never run or changed."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import partial
from itertools import chain
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from gcu_zoo.compat.torch_internals import (
    child_table,
    own_attributes,
    set_child_table,
    tree_leaves,
    tree_map_only,
)


def light_copy(
    model: nn.Module,
    convert: Callable[[Tensor], Tensor],
    unshare: Callable[[nn.Module], bool] = lambda module: False,
) -> nn.Module:
    """Copy the modules, passing each tensor through `convert`.

    Unlike deepcopy, this shares what it doesn't know, such as locks and files. A child for which `unshare`
    holds is copied once per place that holds it, so that a call tells which place it came through.
    """
    copies: dict[int, Any] = {}

    def copy_module(module: nn.Module, remember: bool = True) -> nn.Module:
        replica = object.__new__(type(module))
        if remember:
            copies[id(module)] = replica
        children = {
            name: copy_module(child, remember=False) if child is not None and unshare(child) else copy(child)
            for name, child in child_table(module).items()
        }
        state = copy(own_attributes(module))
        vars(replica).update(state)
        set_child_table(replica, children)
        vars(replica).update({name: children[name] for name in state.keys() & children.keys()})
        return replica

    def copy(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, nn.Module):
            return copy_module(value)
        if isinstance(value, Tensor):
            replica = convert(value.detach())
            if isinstance(value, nn.Parameter):
                replica = nn.Parameter(replica, value.requires_grad)
            return copies.setdefault(id(value), replica)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, copy(value.__self__))
        if type(value) is partial:
            return partial(copy(value.func), *copy(value.args), **value.keywords)
        if type(value) in (dict, OrderedDict):
            return type(value)({key: copy(item) for key, item in value.items()})
        return type(value)(map(copy, value)) if type(value) in (list, tuple, set) else value

    return copy_module(model)


def tensors_in(values: Any) -> list[Tensor]:
    """Also those that torch doesn't look for: in a tokenizer's output, a dataclass or a distribution."""
    found = []
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, Mapping):
            found += tensors_in(dict(leaf))
        elif is_dataclass(type(leaf)) or isinstance(leaf, SimpleNamespace | Distribution):
            found += tensors_in(getattr(leaf, "__dict__", None))
    return found


def map_tensors(convert: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    def converted(leaf: Any) -> Any:
        return convert(leaf) if isinstance(leaf, Tensor) else type(leaf)(map_tensors(convert, dict(leaf)))

    return tree_map_only((Tensor, Mapping), converted, inputs)


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and floating-point type of a model's tensors."""
    tensors = (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())
    first = next(tensors, torch.empty(0))
    return first.device, first.dtype
