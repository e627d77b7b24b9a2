"""What `gcu-zoo inspect` prints for an architecture."""

import inspect
from collections import Counter
from typing import Any

import torch
from torch import nn

from gcu_zoo.errors import InputError
from gcu_zoo.models.registry import build_network, model_name, native_calls
from gcu_zoo.replace.gradients import InitialGradients, explosion_warning, initial_gradients
from gcu_zoo.replace.kinds import KINDS
from gcu_zoo.replace.norm_scale import auto_factor
from gcu_zoo.replace.recognise import activation_label
from gcu_zoo.replace.request import Request
from gcu_zoo.replace.trace import Call, native_size
from gcu_zoo.tables import text_table

_BATCH_PIXELS = 2**15
_MAX_GRADIENT_SIZE = 1024


def describe(
    arch: str,
    *,
    conv_activation: str | None,
    dense_activation: str | None,
    activation_args: dict[str, Any],
    sites: list[str] | None,
    norm_scale: str,
    arch_args: dict[str, Any],
    image_size: int | None,
    num_classes: int,
    pretrained: bool,
    no_gradients: bool,
    seed: int,
    match: bool,
) -> str:
    request = Request.parse(
        {"conv": conv_activation, "dense": dense_activation}, activation_args, sites, norm_scale, match
    )
    if reserved := arch_args.keys() & inspect.signature(build_network).parameters.keys():
        raise InputError(f"{min(reserved)} doesn't belong in --arch_args: it has an argument of its own.")
    if num_classes < 2:
        raise InputError(f"--num_classes must be at least 2, not {num_classes}.")

    def build(**replacement: Any) -> nn.Module:
        torch.manual_seed(seed % 2**64)
        return build_network(
            arch,
            num_classes=num_classes,
            image_size=image_size,
            pretrained=pretrained,
            **arch_args,
            **replacement,
        )

    untouched = build()
    calls = native_calls(untouched, image_size)
    kinds = Counter(call.kind for call in calls)
    parameters = sum(parameter.numel() for parameter in untouched.parameters())
    title = f"{model_name(arch)}: {parameters:,} parameters; sites: "
    title += ", ".join(f"{kinds[kind]} {kind}" for kind in KINDS)
    parts = [title, _site_table(untouched, calls, request)]
    if not request.wanted or not (request.candidates(calls) or request.sites):
        return "\n\n".join(
            [*parts, "Nothing is replaced: there is no site of a kind that was given an activation."]
        )
    replaced = build(
        conv_activation=conv_activation,
        dense_activation=dense_activation,
        activation_args=activation_args,
        sites=sites,
        norm_scale=norm_scale,
        match=match,
    )
    if not no_gradients:
        size = image_size or native_size(untouched)
        if size > _MAX_GRADIENT_SIZE:
            raise InputError(f"gradients are measured up to {_MAX_GRADIENT_SIZE} pixels. Add --no_gradients.")
        batch = min(max(_BATCH_PIXELS // size**2, 4), 32)
        images, labels = torch.randn(batch, 3, size, size), torch.randint(num_classes, (batch,))
        parts.append(f"Gradient RMS at initialisation, on {batch} noise images of {size}×{size}:")
        parts += _gradient_report(
            *(initial_gradients(model, images, labels) for model in (untouched, replaced))
        )
    return "\n\n".join(parts)


def _site_table(model: nn.Module, calls: list[Call], request: Request) -> str:
    """`index` is what `sites` counts by: the sites of the kinds that were given an activation."""
    offered = request.candidates(calls)
    picked = request.pick(calls) if request.wanted and (offered or request.sites) else {}
    rows = []
    for call in calls:
        index = offered.index(call) if call in offered else None
        new, scaled = "(stays)" if call.reachable else "(out of reach)", ""
        if call in picked:
            new = request.wanted[picked[call]]
            if (factor := request.norm_scale or auto_factor(new)) != 1 and call.norms:
                names = sorted(call.norms)
                scaled = f"×{factor:g} on {', '.join(names) if len(names) < 3 else f'{len(names)} layers'}"
            new = f"matched {new}" if request.match else new
        old, kind = activation_label(call.activation(model)), call.kind or "(no site)"
        rows.append(["" if index is None else str(index), call.name, kind, old, new, scaled])
    return text_table([["index", "site", "kind", "old", "new", "norm_scale"], *rows])


def _gradient_report(before: InitialGradients, after: InitialGradients) -> list[str]:
    pairs = {name: (rms, after.rms[name]) for name, rms in before.rms.items()}
    pairs["gradient norm (all parameters)"] = (before.norm, after.norm)
    rows = [
        [name, f"{old:.2e}", f"{new:.2e}", f"{new / old:.3g}" if old else "-"]
        for name, (old, new) in pairs.items()
    ]
    warning = explosion_warning(after, before)
    verdict = f"warning: {warning}" if warning else "The gradients are in range."
    return [text_table([["layer", "before", "after", "ratio"], *rows]), verdict]
