"""torch's private names."""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

Convolution = nn.modules.conv._ConvNd
BatchNorm = nn.modules.batchnorm._BatchNorm
_CHILDREN = "_modules"
# Code loops over a module's children by these names.
CHILD_ACCESSORS = {"children", "named_children", _CHILDREN}
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# These hooks run for every module.
GLOBAL_HOOK_TABLES = [getattr(nn.modules.module, f"_global{name}") for name in _HOOK_TABLES]
_HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
# What a lookup raises once torch has dropped or changed a private name.
_GONE = (AttributeError, TypeError)


def is_being_traced() -> bool:
    """Whether a tracer, a `torch.func` transform or forward-mode AD is at work. True if torch won't say."""
    try:
        return (
            torch._C._is_tracing()
            or torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
        )
    except _GONE:
        return True


def is_recording_operations() -> bool:
    """Whether a dispatch mode, such as make_fx or fake tensors, is active. True if torch won't say."""
    try:
        return torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    except _GONE:
        return True


def has_storage(tensor: Tensor) -> bool:
    """False for sparse and batched tensors, and if torch won't say."""
    try:
        return torch._C._has_storage(tensor)
    except _GONE:
        return False


def extension_file() -> str:
    """torch's compiled extension, through which the libraries that it links to can be reached."""
    return torch._C.__file__


def cpu_has_bf16() -> bool:
    """Whether the processor has AVX-512's bf16 instructions. False if torch won't say."""
    try:
        return torch.cpu._is_avx512_bf16_supported()
    except _GONE:
        return False


def uncompiled(model: nn.Module) -> nn.Module:
    """The model inside torch.compile's wrapper, or the model itself."""
    return getattr(model, "_orig_mod", model)


def unscales_in_its_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether an optimiser gets fp16's scaled gradients and unscales them itself, as the fused ones do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def version(tensor: Tensor) -> int:
    """A count that rises whenever the tensor, or a view of it, is changed in place."""
    return _outside_transforms(tensor)._version


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    tensor = _outside_transforms(tensor)
    return tensor if tensor._base is None else tensor._base


def is_transformed(tensor: Tensor) -> bool:
    """Each `torch.func` transform wraps the tensors that it is given."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _outside_transforms(tensor: Tensor) -> Tensor:
    while is_transformed(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """A module's children by name. Unlike `named_children`, it has a shared child under each of its names."""
    return module._modules


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, without its children and what `compile()` bound to this very object."""
    return {
        key: value for key, value in vars(module).items() if key not in (_CHILDREN, "_compiled_call_impl")
    }


def set_child_table(module: nn.Module, children: dict[str, nn.Module | None]) -> None:
    vars(module)[_CHILDREN] = children


def forward_pre_hooks(module: nn.Module) -> dict[Any, Any]:
    return module._forward_pre_hooks


def forward_hooks(module: nn.Module) -> dict[Any, Any]:
    return module._forward_hooks


# This gives a module's forward and backward hooks, by the ids of their handles.
hook_tables: Callable[[nn.Module], tuple[dict[int, Any], ...]] = attrgetter(*_HOOK_TABLES)


def is_watched(module: nn.Module) -> bool:
    """Whether a hook, or a `forward` that was set on this very object, would see a call of the module."""
    return "forward" in vars(module) or any(hook_tables(module)) or any(GLOBAL_HOOK_TABLES)


def share_hooks(old: nn.Module, new: nn.Module) -> None:
    """Give `new` the hooks of `old`. If it had none, it gets the same tables, so their handles still work."""
    if any(hook_tables(old)):
        has_own = any(hook_tables(new))
        for name in (*_HOOK_TABLES, *_HOOK_OPTIONS):
            vars(new)[name] = getattr(new, name) | getattr(old, name) if has_own else getattr(old, name)
        if old._is_full_backward_hook is not None:
            new._is_full_backward_hook = old._is_full_backward_hook


def before_loading(module: nn.Module, hook: Callable[..., None]) -> None:
    """Call `hook(module, state_dict, prefix, ...)` before the module loads its part of a state dict."""
    module._register_load_state_dict_pre_hook(hook, with_module=True)


def is_in_backward() -> bool:
    """Whether a backward pass runs the current code, as it does a checkpoint's second run."""
    return torch._C._current_graph_task_id() != -1


def is_compiler_loaded() -> bool:
    """False if torch.compile can't be at work. Loading it takes seconds."""
    return "torch._dynamo" in sys.modules
