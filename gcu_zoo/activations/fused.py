"""One autograd op, factor·f(x), for any curve f. Its backward pass is the same op on f's derivative."""

from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.activations.curves import Curve
from gcu_zoo.activations.kernels import kernel_for, run_kernel
from gcu_zoo.compat.torch_internals import is_being_traced


def evaluate(curve: Curve, x: Tensor, factor: Tensor | None = None) -> Tensor:
    """curve(x), or factor·curve(x), in one pass over memory. The backward pass keeps only the arguments."""
    if not is_eager(x) or not (factor is None or is_eager(factor)):
        return _unfused(curve, x, factor)
    if torch.is_grad_enabled() and (x.requires_grad or (factor is not None and factor.requires_grad)):
        return _Fused.apply(curve, x, factor)
    return _value(curve, x, factor)


@torch.jit.unused
def has_kernel(x: Tensor) -> bool:
    return is_eager(x) and kernel_for(x, x) is not None


@torch.jit.unused
def is_eager(x: Tensor) -> bool:
    """Whether x is an ordinary real tensor that no compiler, tracer or transform is following."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in (Tensor, nn.Parameter)
        and x.is_floating_point()
        and not x.is_nested
        and not is_being_traced()
    )


class _Fused(torch.autograd.Function):
    # No setup_context: with one, every call pays for binding the signature. torch.func gets the formula.
    @staticmethod
    def forward(ctx: Any, curve: Curve, x: Tensor, factor: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, *([] if factor is None else [factor]))
        ctx.curve = curve
        return _value(curve, x, factor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        x, *factor = ctx.saved_tensors
        _, for_x, for_factor = ctx.needs_input_grad
        return (
            None,
            evaluate(ctx.curve.derivative, x, grad * factor[0] if factor else grad) if for_x else None,
            evaluate(ctx.curve, x, grad) if for_factor else None,
        )


def _value(curve: Curve, x: Tensor, factor: Tensor | None) -> Tensor:
    if kernel := kernel_for(x, x if factor is None else factor):
        return run_kernel(kernel, curve, x, factor)
    return _unfused(curve, x, factor)


def _unfused(curve: Curve, x: Tensor, factor: Tensor | None) -> Tensor:
    """Half precision is computed in fp32, and rounded once."""
    result = curve.formula(x if x.dtype is torch.float64 else x.float())
    return (result if factor is None else result * factor).to(x.dtype)
