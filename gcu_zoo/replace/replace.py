"""Replace a model's activations, chosen by data flow."""

import warnings
from dataclasses import dataclass
from typing import Any

from torch import nn

from gcu_zoo.activations.matched import Matched
from gcu_zoo.activations.registry import Choice
from gcu_zoo.compat.torch_internals import uncompiled
from gcu_zoo.errors import InputError
from gcu_zoo.replace import recognise
from gcu_zoo.replace.adapters import unwrapped
from gcu_zoo.replace.copies import placement
from gcu_zoo.replace.installing import install
from gcu_zoo.replace.isolation import isolated
from gcu_zoo.replace.matching import match_to_normal_inputs, matched
from gcu_zoo.replace.norm_scale import (
    auto_factor,
    measured_factors,
    remaining_factor,
    scale_layers,
    scale_norm,
)
from gcu_zoo.replace.request import Request, same_activation
from gcu_zoo.replace.selection import Sites
from gcu_zoo.replace.trace import Call, trace
from gcu_zoo.replace.trained import is_trained
from gcu_zoo.replace.transformers_models import SavedActivations

_MAX_NAMES = 20


@dataclass(frozen=True)
class Site:
    """The activation after one layer.

    Attributes:
        name: The path of its module, with `#n` where that module serves several layers.
        kind: "conv", "gate" or "dense".
        old: The name of the activation that was there.
        new: The name of the one that is there now.
        matched: Whether that one is shifted and scaled to follow another.
    """

    name: str
    kind: str
    old: str
    new: str
    matched: bool = False


def replace_activations(
    model: nn.Module,
    conv: Choice = "gcu",
    *,
    dense: Choice = None,
    gate: Choice = None,
    activation_args: dict[str, Any] | None = None,
    sites: Sites = None,
    norm_scale: float | str = "auto",
    example_inputs: Any = None,
    match: bool = False,
) -> list[Site]:
    """Replace a network's activations in place. For a trained network, see `convert_activations`.

    Args:
        model: Any network.
        conv: The activation for sites whose input still has spatial extent, and for every site of a network
            that has no such sites, as an MLP. A name, a class or a function; None keeps what is there.
        dense: The one for sites whose input is pooled, and never flows back into a map.
        gate: The one for sites whose input is pooled and does flow back, as in squeeze-excite.
        activation_args: Arguments of the activation.
        sites: Picks among those sites by name glob, index or slice. None is all of them. A name may also
            pick a call that is no site, such as a gate's sigmoid.
        norm_scale: A factor on the scale of the normalisation layers that feed them. "auto" is the
            activation's own factor, and none with `match`. It refuses to rescale trained weights.
        example_inputs: For a model that doesn't take RGB images: a tensor, a tuple of arguments, or a
            mapping of keyword arguments, such as a tokenizer's output.
        match: Shift and scale each new activation, so that it follows the one that it replaces.

    Returns:
        The replaced sites, in forward order.
    """
    request = Request.parse(
        {"conv": conv, "gate": gate, "dense": dense}, activation_args, sites, norm_scale, match
    )
    if not request.wanted:
        return []
    model = inside_wrappers(model)
    return carry_out(model, trace(model, example_inputs), request, example_inputs=example_inputs)


def find_sites(model: nn.Module, example_inputs: Any = None) -> list[Site]:
    """List the activations that could be replaced. The model is left as it is.

    Args:
        model: Any network.
        example_inputs: As for `replace_activations`.

    Returns:
        The sites in forward order. Nothing was replaced, so each one's `new` is its `old`.
    """
    model = inside_wrappers(model)
    calls = [call for call in trace(model, example_inputs) if call.kind and call.reachable]
    present = {call: unwrapped(call.activation(model)) for call in calls}
    names = {call: recognise.activation_label(module) for call, module in present.items()}
    return [
        Site(call.name, str(call.kind), names[call], names[call], isinstance(present[call], Matched))
        for call in calls
    ]


def inside_wrappers(model: nn.Module) -> nn.Module:
    model = uncompiled(model)
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model


def activation_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters of learnable activations: torch's, registered classes, and replacements."""
    modules = (module for module in model.modules() if recognise.is_named_activation(module))
    return list(dict.fromkeys(parameter for module in modules for parameter in module.parameters()))


def carry_out(
    model: nn.Module,
    calls: list[Call],
    request: Request,
    *,
    pretrained: bool = False,
    measure_scale: bool = True,
    may_rescale_trained: bool = False,
    example_inputs: Any = None,
) -> list[Site]:
    """Carry out a request. All that can fail comes before the first change to the model."""
    chosen, replacements = prepare(model, calls, request)
    saved, is_auto = SavedActivations(model), request.norm_scale is None
    # A model that transformers loaded has the scales that it was saved with.
    scalings = [] if saved else [(norm, site) for call, site in chosen.items() for norm in sorted(call.norms)]

    def scale_norms(network: nn.Module) -> None:
        for norm, site in scalings:
            scale_norm(network.get_submodule(norm), request.norm_scale, site.old, site.new)

    trained = bool(saved) or pretrained or is_trained(model)
    if trained and is_auto and not may_rescale_trained:
        _refuse_to_rescale(model, scalings)
    if trained and replacements and not saved:
        warnings.warn(
            "replacing the activations of pretrained weights destroys their accuracy until they are trained"
            " again. convert_activations keeps most of it, and so does `fit` with model.match.",
            stacklevel=3,
        )
    factors = {}
    if measure_scale and is_auto and not saved and (may_rescale_trained or not trained):
        factors = measured_factors(model, calls, replacements, scale_norms, example_inputs, trained)
    if request.match:
        with isolated(model):
            match_to_normal_inputs(model, calls, replacements, example_inputs)
    install(model, calls, replacements)
    saved.restore()
    scale_norms(model)
    scale_layers(model, factors)
    lowered = {norm for norm, site in scalings if (request.norm_scale or auto_factor(site.new)) < 1}
    fixed = sorted(norm for norm in lowered if model.get_submodule(norm).weight is None)
    if replacements and fixed:
        warnings.warn(
            f"norm_scale can't lower {len(fixed)} normalisation layers without a scale, such as {fixed[0]},"
            " so the gradients may explode. Use match=True, or build them with affine=True.",
            stacklevel=3,
        )
    return list(chosen.values())


def _refuse_to_rescale(model: nn.Module, scalings: list[tuple[str, Site]]) -> None:
    for norm, site in scalings:
        if remaining_factor(model.get_submodule(norm), None, site.old, site.new) != 1:
            raise InputError(
                f"these weights are trained, and plain {site.new} needs their normalisation layers rescaled,"
                " which loses what they have learnt. convert_activations keeps most of it, and so does `fit`"
                f" with model.match. To replace all the same, set norm_scale to {auto_factor(site.new):g},"
                " which rescales them, or to 1, which leaves them."
            )


def prepare(
    model: nn.Module, calls: list[Call], request: Request
) -> tuple[dict[Call, Site], dict[Call, nn.Module]]:
    """The chosen sites, and a new activation for each that hasn't the requested one. Changes nothing."""
    sites, replacements = {}, {}
    for call, kind in request.choose(calls).items():
        old, new = unwrapped(call.activation(model)), request.new_activation(model, call, kind)
        is_matched = isinstance(old, Matched)
        curve = old.activation if isinstance(old, Matched) else old
        if (is_matched and not request.match) or not same_activation(curve, new, request.sources[kind]):
            replacements[call] = matched(new, call).to(placement(model)[0]) if request.match else new
            is_matched = request.match
        label = recognise.activation_label(old)
        sites[call] = Site(call.name, call.forced_kind, label, request.wanted[kind], is_matched)
    if replacements and request.sites is None and (unused := getattr(calls, "never_called", ())):
        names = ", ".join(unused[:_MAX_NAMES]) + (", ..." if len(unused) > _MAX_NAMES else "")
        warnings.warn(
            f"these activations were never called while the model was traced, and stay: {names}. If it uses"
            " them, replace the activations again, with example_inputs that reach them.",
            stacklevel=4,
        )
    return sites, replacements
