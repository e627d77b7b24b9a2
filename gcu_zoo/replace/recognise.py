"""Tell activations and normalisation layers from other modules."""

import torch
from torch import Tensor, nn

from gcu_zoo.activations.matched import Matched
from gcu_zoo.activations.registry import registered_name
from gcu_zoo.replace.adapters import Function, InPlaceSafe, PerCall, function_name, unwrapped
from gcu_zoo.replace.copies import light_copy

# A module that a replacement made has, under this attribute, the name that it was made from.
NAME_MARK = "_gcu_zoo_activation"
ARGUMENTS_MARK = "_gcu_zoo_activation_args"  # It has its arguments under this one.

PLAIN_FUNCTIONS = {
    *("relu", "relu6", "leaky_relu", "prelu", "rrelu", "elu", "selu", "celu"),
    *("gelu", "silu", "mish", "hardswish", "hardtanh"),
}
# The others also serve as gates, encodings and output functions, so only data flow tells if one is a site.
FUNCTIONS = (
    dict.fromkeys(PLAIN_FUNCTIONS, "activation")
    | dict.fromkeys(("sigmoid", "hardsigmoid", "tanh", "softsign", "softplus", "log_sigmoid"), "squashing")
    | dict.fromkeys(("sin", "cos"), "periodic")
)
_SQUASHING = (nn.Sigmoid, nn.Hardsigmoid, nn.Tanh, nn.Softsign, nn.Softplus, nn.LogSigmoid)
_TORCH_ACTIVATIONS = (
    *_SQUASHING,
    *(nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.RReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Hardswish, nn.Hardtanh, nn.Hardshrink, nn.Softshrink, nn.Tanhshrink, nn.Threshold),
)


def is_norm(module: nn.Module) -> bool:
    return any("Norm" in kind.__name__ for kind in type(module).__mro__) and hasattr(module, "weight")


def is_known_activation(module: nn.Module) -> bool:
    known = (*_TORCH_ACTIVATIONS, Function, InPlaceSafe, PerCall, Matched)
    return isinstance(module, known) or hasattr(module, NAME_MARK)


def may_be_activation(module: nn.Module) -> bool:
    """Whether a module is an activation, or a custom module with nothing in it that rules that out."""
    if is_known_activation(module):
        return True
    from_torch = any(kind.__module__.startswith("torch.") for kind in type(module).__mro__[:-2])
    return not from_torch and not is_norm(module) and all(map(may_be_activation, module.children()))


def activation_label(module: nn.Module) -> str:
    """The registry's name for an activation where it has one, else its class's or function's."""
    module = unwrapped(module)
    if isinstance(module, Matched):
        return activation_label(module.activation)
    if isinstance(module, Function):
        name = function_name(module.function)
        return "swish" if name == "silu" else name
    return getattr(module, NAME_MARK, None) or registered_name(module) or type(module).__name__


def behaviour(module: nn.Module, shape: torch.Size) -> str | None:
    """One of the values of FUNCTIONS, or None for a module that is no elementwise, non-linear function."""
    if isinstance(module, Function):
        return FUNCTIONS.get(function_name(module.function), "activation")
    if is_known_activation(module):
        return (
            "squashing" if isinstance(module, _SQUASHING) and not hasattr(module, NAME_MARK) else "activation"
        )
    try:
        return _probe(light_copy(module, lambda tensor: tensor.to("cpu", copy=True)).float().train(), shape)
    except Exception:  # It needs some other input.
        return None


def _probe(module: nn.Module, shape: torch.Size) -> str | None:
    """Try a module out. In training mode, randomness and batch statistics give themselves away."""

    def f(x: Tensor) -> Tensor:
        return module(x.clone())

    def same(a: Tensor, b: Tensor) -> bool:
        return torch.allclose(a, b, rtol=1e-3, atol=1e-3)

    x, other = 4 * torch.randn(2, *shape, device="cpu")
    generator_state = torch.get_rng_state()
    y, y_other = f(x), f(other)
    if not torch.equal(generator_state, torch.get_rng_state()):
        return None
    if y.shape != x.shape or not y.isfinite().all() or same(y + y_other, 2 * f((x + other) / 2)):
        return None
    kept = torch.rand(shape, device="cpu") < 0.5
    if not same(f(x.where(kept, other)), y.where(kept, y_other)):
        return None
    far = f(x.sign() * 30)
    return "squashing" if far.abs().max() < 1.5 and same(far, f(x.sign() * 60)) else "activation"


def is_replacement(module: nn.Module) -> bool:
    return isinstance(module, InPlaceSafe | PerCall | Matched) or hasattr(module, NAME_MARK)


def is_plain_activation(module: nn.Module) -> bool:
    """Whether its class alone says that it is an activation, and not perhaps a gate or an output function."""
    return is_named_activation(module) and not isinstance(module, _SQUASHING)


def is_named_activation(module: nn.Module) -> bool:
    return is_known_activation(module) or registered_name(module) is not None
