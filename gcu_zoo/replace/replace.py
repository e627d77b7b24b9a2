"""Replace a model's activations, chosen by data flow."""

import warnings
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gcu_zoo.activations.matched import Matched
from gcu_zoo.activations.registry import Choice
from gcu_zoo.compat.torch_internals import Convolution, uncompiled
from gcu_zoo.replace import recognise
from gcu_zoo.replace.adapters import unwrapped
from gcu_zoo.replace.copies import placement
from gcu_zoo.replace.installing import install
from gcu_zoo.replace.isolation import isolated
from gcu_zoo.replace.matching import match_to_normal_inputs, matched
from gcu_zoo.replace.measured_scale import MeasuredScale
from gcu_zoo.replace.new_activations import arguments_by_kind, new_activation, same_activation
from gcu_zoo.replace.norm_scale import auto_factor, scale_norm
from gcu_zoo.replace.request import Request
from gcu_zoo.replace.selection import Sites
from gcu_zoo.replace.trace import Call, trace
from gcu_zoo.replace.transformers_models import WAY_BACK, SavedActivations, transformers_models

_MAX_NAMES = 20


@dataclass(frozen=True)
class Site:
    """One call of an activation.

    Attributes:
        name: The path of its module, with `#n` where that module is called several times.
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
        sites: Picks among those sites by name glob, index or slice. None is all of them.
        norm_scale: A factor on the scale of the normalisation layers that feed them. "auto" is the
            activation's own factor, and none with `match`.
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
    example_inputs: Any = None,
) -> list[Site]:
    """Carry out a request. All that can fail comes before the first change to the model."""
    chosen, replacements = prepare(model, calls, request)
    sites, saved = list(chosen.values()), SavedActivations(model)
    trained = pretrained or _has_trained_norms(model)
    if replacements and not saved and (trained or _has_trained_biases(model)):
        warnings.warn(
            "replacing the activations of pretrained weights destroys their accuracy until they are trained"
            " again. convert_activations keeps most of it, and so does `fit` with model.match.",
            stacklevel=3,
        )
    if replacements and not saved and transformers_models(model):
        warnings.warn(WAY_BACK, stacklevel=3)
    targets = {call: auto_factor(chosen[call].new) for call in replacements}
    may_measure = measure_scale and request.norm_scale is None and not saved
    measured_scale = MeasuredScale(model, targets if may_measure else {}, trained, example_inputs)
    if request.match:
        with isolated(model):
            match_to_normal_inputs(model, calls, replacements, example_inputs)
    install(model, calls, replacements)
    restored = saved.restore()
    for call, site in chosen.items():
        for norm in call.norms if replacements.get(call) not in restored else ():
            scale_norm(model.get_submodule(norm), request.norm_scale, site.old, site.new)
    measured_scale.apply()
    lowered = {
        norm for call, factor in targets.items() if (request.norm_scale or factor) < 1 for norm in call.norms
    }
    if fixed := sorted(norm for norm in lowered if model.get_submodule(norm).weight is None):
        warnings.warn(
            f"norm_scale can't lower {len(fixed)} normalisation layers without a scale, such as {fixed[0]},"
            " so the gradients may explode. Use match=True, or build them with affine=True.",
            stacklevel=3,
        )
    return sites


def prepare(
    model: nn.Module, calls: list[Call], request: Request
) -> tuple[dict[Call, Site], dict[Call, nn.Module]]:
    """The chosen sites, and a new activation for each that hasn't the requested one. Changes nothing."""
    chosen, arguments = request.choose(calls), arguments_by_kind(request)
    sites, replacements = {}, {}
    for call, kind in chosen.items():
        name, source, old = request.wanted[kind], request.sources[kind], unwrapped(call.activation(model))
        new = new_activation(model, call, name, source, arguments[kind])
        is_matched = isinstance(old, Matched)
        if (is_matched and not request.match) or not same_activation(
            old.activation if isinstance(old, Matched) else old, new, source
        ):
            replacements[call] = matched(new, call).to(placement(model)[0]) if request.match else new
            is_matched = request.match
        sites[call] = Site(call.name, str(call.kind), recognise.activation_label(old), name, is_matched)
    if replacements and request.sites is None and (unused := getattr(calls, "never_called", ())):
        names = ", ".join(unused[:_MAX_NAMES]) + (", ..." if len(unused) > _MAX_NAMES else "")
        warnings.warn(
            f"these activations were never called while the model was traced, and stay: {names}. If it uses"
            " them, replace the activations again, with example_inputs that reach them.",
            stacklevel=4,
        )
    return sites, replacements


def _has_trained_norms(model: nn.Module) -> bool:
    """Normalisation layers start with one value for all channels' shifts and running means."""
    norms = filter(recognise.is_norm, model.modules())
    vectors = (getattr(norm, name, None) for norm in norms for name in ("bias", "running_mean"))
    return any(isinstance(v, Tensor) and not v.is_meta and bool(v.min() != v.max()) for v in vectors)


def _has_trained_biases(model: nn.Module) -> bool:
    """For a network without normalisation. A bias starts constant, or within torch's ±1/√(fan-in)."""
    if any(map(recognise.is_norm, model.modules())):
        return False
    layers = (layer for layer in model.modules() if isinstance(layer, Convolution | nn.Linear))
    biases = ((layer.bias, layer.weight.shape[1:].numel()) for layer in layers)
    return any(
        bias is not None
        and not bias.is_meta
        and bias.min() != bias.max()
        and bias.abs().max() * fan_in**0.5 > 1.01
        for bias, fan_in in biases
    )
