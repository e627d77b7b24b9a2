"""Tables of a network's sites, and of its gradients before and after a replacement."""

from torch import nn

from gcu_zoo.replace.gradients import InitialGradients, explosion_warning
from gcu_zoo.replace.norm_scale import auto_factor
from gcu_zoo.replace.recognise import activation_label
from gcu_zoo.replace.request import Request
from gcu_zoo.replace.trace import Call
from gcu_zoo.tables import text_table


def site_table(model: nn.Module, calls: list[Call], request: Request) -> str:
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


def gradient_report(before: InitialGradients, after: InitialGradients) -> list[str]:
    pairs = {name: (rms, after.rms[name]) for name, rms in before.rms.items()}
    pairs["gradient norm (all parameters)"] = (before.norm, after.norm)
    rows = [
        [name, f"{old:.2e}", f"{new:.2e}", f"{new / old:.3g}" if old else "-"]
        for name, (old, new) in pairs.items()
    ]
    warning = explosion_warning(after, before)
    verdict = f"warning: {warning}" if warning else "The gradients are in range."
    return [text_table([["layer", "before", "after", "ratio"], *rows]), verdict]
