"""An activation that is shifted and scaled to follow another one."""

from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.activations.curves import GROWING_COSINE
from gcu_zoo.activations.fused import evaluate, is_eager
from gcu_zoo.activations.growing_cosine import GCU
from gcu_zoo.activations.kernels import is_in_memory, kernel_for, run_kernel
from gcu_zoo.compat.module_casts import Float32Tables
from gcu_zoo.errors import InputError


class Matched(Float32Tables):
    """c·f(a·x + b) + d, with the four constants fixed, and chosen for each channel.

    The constants and their arithmetic stay in fp32, whatever the module is cast to, and the output has the
    input's type. Where f is `GCU`, one fused kernel does it all: only x is kept for the backward pass, and
    the inner module isn't called.

    Args:
        activation: f.
        constants: The rows a, b, c and d, with a column for each channel, or one column for all.
            `load_state_dict` may bring another number of columns.
        axis: The input's channel axis, counted from the end: -3 for maps, -1 for tokens and vectors.
    """

    matched_constants: Tensor

    def __init__(self, activation: nn.Module, constants: Tensor, axis: int = -1) -> None:
        super().__init__()
        if constants.dim() != 2 or len(constants) != 4 or not constants.numel():
            raise InputError(f"constants must have the shape (4, channels), not {tuple(constants.shape)}.")
        if axis >= 0:
            raise InputError(f"axis counts from the end, so it must be negative, not {axis}.")
        self.activation, self.axis = activation, axis
        self.register_buffer(
            "matched_constants", constants.detach().to(torch.float32, copy=True).contiguous()
        )

    def forward(self, x: Tensor) -> Tensor:
        constants = self.matched_constants
        if not torch.jit.is_scripting() and is_eager(x):
            _check_channels(x, constants, self.axis)
            if type(self.activation) is GCU and _is_readable(constants, x):
                return _matched_gcu(x, constants, self.axis)
        a, b, c, d = _rows(constants, self.axis)
        return _like((self.activation((x * a).add_(b)) * c).add_(d), x)

    def extra_repr(self) -> str:
        return f"channels={self.matched_constants.shape[1]}, axis={self.axis}"


def _check_channels(x: Tensor, constants: Tensor, axis: int) -> None:
    channels = constants.shape[1]
    if channels != 1 and not (-x.dim() <= axis < 0 and x.shape[axis] == channels):
        # torch's own layers raise this type for a wrong shape.
        raise RuntimeError(
            f"this activation is matched to {channels} channels on axis {axis},"
            f" but its input has the shape {tuple(x.shape)}."
        )


def _rows(constants: Tensor, axis: int) -> list[Tensor]:
    """a, b, c and d, shaped to broadcast. They have a dimension, so they widen a half-precision input."""
    return list(constants.detach().view([4, -1] + [1] * (-1 - axis)).unbind(0))


def _like(result: Tensor, x: Tensor) -> Tensor:
    """The result in the type and shape of x. This fails if broadcasting has multiplied a single channel."""
    # Times 1.0, an integer type becomes a float. torch.compile rejects torch.result_type.
    return result.to((x.new_zeros([]) * 1.0).dtype).reshape_as(x)


def _is_readable(constants: Tensor, x: Tensor) -> bool:
    """The kernels read the constants by address, and a caller may have put any tensor in their place."""
    return (
        x.dtype is not torch.float64
        and constants.dtype is torch.float32
        and constants.shape[:-1] == (4,)
        and constants.device == x.device
        and is_in_memory(constants)
        and constants.is_contiguous()
    )


def _matched_gcu(x: Tensor, constants: Tensor, axis: int) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return _FusedMatchedGCU.apply(x, constants, axis)
    return _value(x, constants, axis)


class _FusedMatchedGCU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, constants: Tensor, axis: int) -> Tensor:
        ctx.save_for_backward(x)
        # A copy, because the buffer may be written to before the backward pass, as DDP does.
        ctx.constants, ctx.axis = constants.clone(), axis
        return _value(x, constants, axis)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        slope = GROWING_COSINE.derivative
        # With gradients enabled this pass is itself being differentiated.
        if not torch.is_grad_enabled() and is_eager(grad) and (kernel := kernel_for(x, grad)):
            return run_kernel(kernel, slope, x, grad, ctx.constants, ctx.axis), None, None
        a, b, c, _ = _rows(ctx.constants, ctx.axis)
        return _like(evaluate(slope, x * a + b, grad * (a * c)), x), None, None


def _value(x: Tensor, constants: Tensor, axis: int) -> Tensor:
    if kernel := kernel_for(x, x):
        return run_kernel(kernel, GROWING_COSINE, x, None, constants, axis)
    a, b, c, d = _rows(constants, axis)
    z = (x * a).add_(b)
    # Not a view, as autograd forbids changing in place a view that a function of ours has returned.
    return _like(torch.cos(z).mul_(z).mul_(c).add_(d), x).detach()
