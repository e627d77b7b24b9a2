"""`convert_activations`: a trained network, with another activation and nearly the same function."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.convert.batch_inputs import BatchReader
from gcu_zoo.convert.calibration import sampled
from gcu_zoo.convert.closeness import MAX_ERROR, check_max_error, closeness, require_close, worst
from gcu_zoo.convert.conversion import Conversion, fit_to_original, undisturbed, working_copy
from gcu_zoo.convert.distillation import distillation_lr
from gcu_zoo.errors import InputError
from gcu_zoo.models.registry import native_calls
from gcu_zoo.replace.copies import placement
from gcu_zoo.replace.installing import install
from gcu_zoo.replace.replace import inside_wrappers, prepare
from gcu_zoo.replace.request import Choice, Request
from gcu_zoo.replace.selection import Sites
from gcu_zoo.replace.trace import Call, trace


def convert_activations(
    model: nn.Module,
    activation: Choice,
    batches: Iterable[Any],
    *,
    sites: Sites = None,
    epochs: int = 0,
    lr: float | None = None,
    max_error: float = MAX_ERROR,
    forward_args: int | None = None,
    dense: Choice = None,
    gate: Choice = None,
    activation_args: dict[str, Any] | None = None,
    verbose: bool = True,
) -> Conversion:
    """Give a trained network another activation, in place, and keep what it computes as far as possible.

    It matches each channel, refits the layers behind the sites, and distils if `epochs` is set. If it fails
    or is refused, the model is as it was.

    Args:
        model: Any trained network.
        activation: As `conv` of `replace_activations`.
        batches: Tensors, `(inputs, labels)` pairs or dicts, as a DataLoader gives. Labels aren't needed.
            It needs 32 inputs, samples up to 4,608 from all of them, and holds a ninth of those out.
        sites: Picks sites by name glob, index or slice. None is all of them.
        epochs: Passes of distillation over `batches`.
        lr: The peak learning rate of the distillation. None is 1e-3, or less in a large network.
        max_error: A result with a larger relative error, in any output, is refused.
        forward_args: How many leading items of a tuple batch the model takes. It is asked for where an item
            may be a label or an optional argument.
        dense: As for `replace_activations`.
        gate: As for `replace_activations`.
        activation_args: Arguments of the activation.
        verbose: Print the result.

    Returns:
        How well each site fits, and how well the network agrees with the original on the held-out inputs.
    """
    if not isinstance(epochs, int) or epochs < 0:
        raise InputError(f"epochs must be a whole number of 0 or more, not {epochs!r}.")
    if forward_args is not None and (not isinstance(forward_args, int) or forward_args < 1):
        raise InputError(f"forward_args must be a whole number of 1 or more, not {forward_args!r}.")
    check_max_error(max_error, "max_error")
    kinds = {"conv": activation, "gate": gate, "dense": dense}
    request = Request.parse(kinds, activation_args, sites, "auto", match=True)
    if not request.wanted:
        raise InputError(f"give the activation to convert to, such as 'gcu', not {activation!r}.")
    model = inside_wrappers(model)
    with undisturbed(model):
        original, converted = working_copy(model), working_copy(model)
        reader = BatchReader(original, forward_args)
        with sampled(batches, reader) as sample:
            calls = _trace(original, next(sample.fitting.in_pieces()))
            install(converted, calls, prepare(converted, calls, request)[1])
            conversion = fit_to_original(converted, original, calls, sample)
            if epochs:
                from gcu_zoo.training.distiller import distil  # Lightning takes seconds to import.

                lr = distillation_lr(original.state_dict()) if lr is None else lr
                distil(converted, reader, calls, batches, sample, epochs=epochs, lr=lr)
                conversion.outputs = closeness(converted, original, sample.held_out.in_pieces())
                conversion.steps["distilled"] = worst(conversion.outputs)
        require_close(worst(conversion.outputs), max_error, "max_error")
        replacements = prepare(model, calls, request)[1]
    with torch.inference_mode(False):
        install(model, calls, replacements)
        model.load_state_dict(converted.state_dict())
    if verbose:
        print(conversion)
    return conversion


def _trace(model: nn.Module, inputs: Any) -> list[Call]:
    """Photos are traced as `replace_activations` traces them, so that both find the same sites."""
    if isinstance(inputs, Tensor) and inputs.is_floating_point():
        inputs = inputs.to(placement(model)[1])
        if inputs.ndim == 4 and inputs.shape[1] == 3:
            with suppress(InputError):
                return native_calls(model, None)
    return trace(model, inputs)
