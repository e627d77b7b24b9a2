"""Make a network with matched activations compute what the original does, and say how well that went."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn

from gcu_zoo.activations.matched import Matched
from gcu_zoo.convert.batch_inputs import run_on
from gcu_zoo.convert.calibration import StoredBatches
from gcu_zoo.convert.refit import refit
from gcu_zoo.convert.site_fit import explained_variance, match_to_real_inputs
from gcu_zoo.errors import InputError
from gcu_zoo.replace.copies import light_copy, placement, private_randomness
from gcu_zoo.replace.installing import installed_at
from gcu_zoo.replace.isolation import isolated
from gcu_zoo.replace.recognise import activation_label
from gcu_zoo.replace.trace import Call
from gcu_zoo.tables import text_table

_ROUGH_SHARE = 1 / 6  # of the batches


@dataclass(frozen=True)
class SiteFit:
    """How well one site's new activation follows the old one.

    Attributes:
        name: The site's name, as `sites` takes it.
        old: The name of the activation that was there.
        new: The name of the one that is there now.
        explained: The share of the old activation's variance that it reproduces, at most 1.
    """

    name: str
    old: str
    new: str
    explained: float


@dataclass(frozen=True)
class Closeness:
    """How close the converted network's output is to the original's.

    Attributes:
        agreement: The share of answers with the same top class. None for a network with one output.
        error: The mean squared difference, as a share of the variance of the original's output.
    """

    agreement: float | None
    error: float


@dataclass
class Conversion:
    """What a conversion did, measured on inputs that it wasn't fitted on. As text, it is two tables.

    Attributes:
        sites: The converted sites, in forward order.
        steps: The closeness after each step: "matched", "refitted", and with epochs "distilled".
        calibration_inputs: How many inputs it was fitted on.
        held_out_inputs: How many it was measured on.
    """

    sites: list[SiteFit]
    steps: dict[str, Closeness]
    calibration_inputs: int
    held_out_inputs: int

    @property
    def agreement(self) -> float | None:
        """That after the last step."""
        return [*self.steps.values()][-1].agreement

    @property
    def error(self) -> float:
        """That after the last step."""
        return [*self.steps.values()][-1].error

    def __str__(self) -> str:
        sites = [(site.name, site.old, f"matched {site.new}", f"{site.explained:.1%}") for site in self.sites]
        steps = [
            (step, "-" if close.agreement is None else f"{close.agreement:.1%}", f"{close.error:.3g}")
            for step, close in self.steps.items()
        ]
        return "\n\n".join(
            [
                text_table([("site", "old", "new", "variance explained"), *sites], right=[3]),
                text_table([("step", "top-1 agreement", "relative error"), *steps], right=[1, 2]),
                f"Fitted on {self.calibration_inputs:,} inputs, and compared with the original on"
                f" {self.held_out_inputs:,} held-out ones.",
            ]
        )


def working_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode and at least fp32, so that a step that fails has changed nothing."""

    def widened(tensor: Tensor) -> Tensor:
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.float() if is_half else tensor.clone()

    return light_copy(model, widened).eval()


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """The same arithmetic and random numbers whatever the caller's modes, and no trace left on the model."""
    device = placement(model)[0]
    with (
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
        private_randomness(device),
        isolated(model),
    ):
        yield


def fit_to_original(
    converted: nn.Module,
    original: nn.Module,
    calls: list[Call],
    fitting: StoredBatches,
    held_out: StoredBatches,
) -> Conversion:
    """Match and refit `converted` in place. Both are working copies, and `calls` is the original's trace."""
    sites = matched_sites(converted, calls)
    with private_randomness(placement(original)[0]):  # whatever the user's loader has drawn
        match_to_real_inputs(original, calls, sites, fitting)
        explained = explained_variance(original, calls, sites, held_out)
        steps = {"matched": closeness(converted, original, held_out)}
        # A rough refit first, so that the sites can be matched to the inputs that they will really get.
        refit(converted, original, islice(fitting, math.ceil(len(fitting) * _ROUGH_SHARE)))
        match_to_real_inputs(original, calls, sites, fitting, converted)
        refit(converted, original, fitting.with_progress("Refitting"))
        steps["refitted"] = closeness(converted, original, held_out)
    fits = [
        SiteFit(
            call.name, activation_label(call.activation(original)), activation_label(new), explained[call]
        )
        for call, new in sites.items()
    ]
    return Conversion(fits, steps, sum(fitting.sizes), sum(held_out.sizes))


def matched_sites(model: nn.Module, calls: list[Call]) -> dict[Call, Matched]:
    return {call: found for call in calls if isinstance(found := installed_at(model, call), Matched)}


@torch.no_grad()
def closeness(converted: nn.Module, original: nn.Module, batches: StoredBatches) -> Closeness:
    same = answers = values = 0
    error = total = squares = 0.0
    for inputs in batches.in_pieces():
        ours, theirs = run_on(converted, inputs), run_on(original, inputs)
        if ours.shape != theirs.shape or not ours.isfinite().all():
            raise InputError(
                "the conversion failed: the converted network's output isn't finite, or has another shape."
                " The model is unchanged. Convert fewer sites, or to an activation that grows more slowly."
            )
        classes = 1 if ours.ndim > 3 else -1  # maps have their classes first, and tokens last
        if ours.ndim > 1 and ours.shape[classes] > 1:
            agree = ours.argmax(classes) == theirs.argmax(classes)
            same, answers = same + int(agree.sum()), answers + agree.numel()
        variance, mean = map(float, torch.var_mean(theirs, correction=0))
        count = theirs.numel()
        values, total, squares = values + count, total + count * mean, squares + count * (variance + mean**2)
        error += float(nn.functional.mse_loss(ours, theirs, reduction="sum"))
    return Closeness(same / answers if answers else None, error / max(squares - total**2 / values, 1e-30))
