"""The report that `gcu-zoo inspect` prints."""

import inspect
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gcu_zoo.errors import InputError
from gcu_zoo.models.gradients import InitialGradients, explosion_warning, initial_gradients
from gcu_zoo.models.norm_scale import auto_factor
from gcu_zoo.models.recognise import activation_label
from gcu_zoo.models.registry import create_model, model_name, native_calls
from gcu_zoo.models.replace import Request
from gcu_zoo.models.selection import select
from gcu_zoo.models.trace import KINDS, Call, native_size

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
) -> str:
    request = Request.parse(
        {"conv": conv_activation, "dense": dense_activation}, activation_args, sites, norm_scale
    )
    if reserved := arch_args.keys() & inspect.signature(create_model).parameters.keys():
        raise InputError(f"{min(reserved)} doesn't belong in --arch_args: it has an argument of its own.")
    if num_classes < 2:
        raise InputError(f"--num_classes must be at least 2, not {num_classes}.")

    def build(**swap: Any) -> nn.Module:
        torch.manual_seed(seed % 2**64)
        return create_model(
            arch, num_classes=num_classes, image_size=image_size, pretrained=pretrained, **arch_args, **swap
        )

    untouched = build()
    calls = native_calls(untouched, image_size)
    kinds = Counter(call.kind for call in calls)
    parameters = sum(parameter.numel() for parameter in untouched.parameters())
    title = f"{model_name(arch)}: {parameters:,} parameters; sites: "
    title += ", ".join(f"{kinds[kind]} {kind}" for kind in KINDS)
    parts = [title, _site_table(untouched, calls, request)]
    if not request.candidates(calls):
        return "\n\n".join(
            [*parts, "Nothing is replaced: there is no site of a kind that was given an activation."]
        )
    swapped = build(
        conv_activation=conv_activation,
        dense_activation=dense_activation,
        activation_args=activation_args,
        sites=sites,
        norm_scale=norm_scale,
    )
    if not no_gradients:
        size = image_size or native_size(untouched)
        if size > _MAX_GRADIENT_SIZE:
            raise InputError(f"gradients are measured up to {_MAX_GRADIENT_SIZE} pixels. Add --no_gradients.")
        batch = min(max(_BATCH_PIXELS // size**2, 4), 32)
        images, labels = torch.randn(batch, 3, size, size), torch.randint(num_classes, (batch,))
        parts.append(f"Gradient RMS at initialisation, on {batch} noise images of {size}×{size}:")
        parts += _gradient_report(
            *(initial_gradients(model, images, labels) for model in (untouched, swapped))
        )
    return "\n\n".join(parts)


def _site_table(model: nn.Module, calls: list[Call], request: Request) -> str:
    """`index` is what `sites` counts by: the sites of the kinds that were given an activation."""
    offered = request.candidates(calls)
    picked = select([call.name for call in offered], request.sites) if offered else set()
    rows = []
    for call in calls:
        index = offered.index(call) if call in offered else None
        new, scaled = "(stays)" if call.reachable else "(out of reach)", ""
        if index in picked:
            new = request.wanted[str(call.kind)]
            if (factor := request.norm_scale or auto_factor(new)) != 1 and call.norms:
                names = sorted(call.norms)
                scaled = f"×{factor:g} on {', '.join(names) if len(names) < 3 else f'{len(names)} layers'}"
        if call.kind:
            old = activation_label(call.activation(model))
            rows.append(["" if index is None else str(index), call.name, call.kind, old, new, scaled])
    return _table(["index", "site", "kind", "old", "new", "norm_scale"], rows)


def _gradient_report(before: InitialGradients, after: InitialGradients) -> list[str]:
    pairs = {name: (rms, after.rms[name]) for name, rms in before.rms.items()}
    pairs["gradient norm (all parameters)"] = (before.norm, after.norm)
    rows = [
        [name, f"{old:.2e}", f"{new:.2e}", f"{new / old:.3g}" if old else "-"]
        for name, (old, new) in pairs.items()
    ]
    warning = explosion_warning(after, before)
    verdict = f"warning: {warning}" if warning else "The gradients are in range."
    return [_table(["layer", "before", "after", "ratio"], rows), verdict]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
