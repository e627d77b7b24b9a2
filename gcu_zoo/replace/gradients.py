"""Gradients at initialisation: whether a network can train at all."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gcu_zoo.compat.torch_internals import tree_leaves
from gcu_zoo.errors import InputError
from gcu_zoo.process_state import private_randomness
from gcu_zoo.replace.copies import light_copy, placement

MAX_RATIO = 10.0
MIN_RATIO = 1e-4


@dataclass(frozen=True)
class InitialGradients:
    norm: float  # It is taken over all parameters.
    rms: dict[str, float]  # There is one for the weights of each convolution and dense layer.


def initial_gradients(model: nn.Module, images: Tensor, labels: Tensor | None = None) -> InitialGradients:
    """The gradients of one batch's cross-entropy in training mode. The model and the RNG are left untouched.

    Without labels the loss is a random projection of the output, which suits any model.
    """
    device, dtype = placement(model)
    with torch.inference_mode(False), torch.enable_grad(), private_randomness(device):
        replica = light_copy(model, torch.clone).train()
        try:
            logits = tree_leaves(replica(images.to(device, dtype, copy=True)))[0]
        except ValueError as error:  # Batch norm raises this where a channel has only one value.
            raise InputError(
                f"the model can't train on a batch of shape {tuple(images.shape)}: {error}"
            ) from error
        if labels is None:
            loss = (logits * torch.randn_like(logits)).mean()
        else:
            loss = F.cross_entropy(logits.float(), labels.to(device, copy=True))
        if loss.requires_grad:
            loss.backward()
    norms, rms = [], {}
    for name, parameter in replica.named_parameters():
        if parameter.grad is not None:
            # In double precision, because the squares of exploding gradients overflow.
            norms.append(torch.linalg.vector_norm(parameter.grad.cpu(), dtype=torch.float64).item())
            if name.endswith("weight") and parameter.ndim > 1:
                rms[name.removesuffix(".weight")] = norms[-1] / math.sqrt(parameter.numel())
    return InitialGradients(math.hypot(*norms), rms)


def explosion_warning(replaced: InitialGradients, untouched: InitialGradients) -> str | None:
    """What is wrong with the replaced network's gradients and what to do about it, or None if nothing is."""
    comparison = f"{replaced.norm:.3g}, against {untouched.norm:.3g} with the network's own activations"
    elsewhere = "or replace fewer sites. `gcu-zoo inspect` shows the gradient of each layer."
    if not math.isfinite(replaced.norm) or replaced.norm > MAX_RATIO * untouched.norm:
        return (
            f"the gradients explode: their norm at initialisation is {comparison}. Training is likely to"
            f" reach NaN or stay at chance. Turn on match, lower norm_scale (try auto, then 0.1), {elsewhere}"
        )
    if replaced.norm < MIN_RATIO * untouched.norm:
        return (
            f"the gradients vanish: their norm at initialisation is {comparison}. Training is likely to"
            f" stay at chance. Turn on match, raise norm_scale towards 1, {elsewhere}"
        )
    return None
