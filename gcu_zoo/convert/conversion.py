"""Make a network with matched activations compute what the original does, and say how well that went."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn
from tqdm import tqdm

from gcu_zoo.activations.matched import Matched
from gcu_zoo.convert.calibration import Sample
from gcu_zoo.convert.closeness import Closeness, closeness, worst
from gcu_zoo.convert.refit import refit
from gcu_zoo.convert.site_fit import input_moments, match_to_real_inputs, measure_match
from gcu_zoo.hardware import keeping_freed_memory
from gcu_zoo.process_state import private_randomness
from gcu_zoo.replace.copies import light_copy, placement
from gcu_zoo.replace.installing import installed_at
from gcu_zoo.replace.isolation import isolated
from gcu_zoo.replace.recognise import activation_label
from gcu_zoo.replace.trace import Call
from gcu_zoo.tables import text_table

_ROUGH_SHARE = 1 / 8  # The rough refit reads this share of the batches.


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


@dataclass
class Conversion:
    """What a conversion did, measured on inputs that it wasn't fitted on. As text, it is two tables.

    Attributes:
        sites: The converted sites, in forward order.
        steps: The closeness after each step: "matched", "refitted", and with epochs "distilled". Of
            several outputs, it has the lowest agreement and the largest error.
        calibration_inputs: How many inputs it was fitted on.
        held_out_inputs: How many it was measured on.
        outputs: The closeness of each of the network's outputs, after the last step.
        input_ranges: The least and the greatest value that it was fitted on, for each floating-point argument
            of `forward`. The figures hold within these. Beyond them the new activation departs from the old.
    """

    sites: list[SiteFit]
    steps: dict[str, Closeness]
    calibration_inputs: int
    held_out_inputs: int
    outputs: list[Closeness]
    input_ranges: dict[str, tuple[float, float]]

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
        outputs = {f"  output {number}": close for number, close in enumerate(self.outputs)}
        steps = [
            (step, "-" if close.agreement is None else f"{close.agreement:.1%}", f"{close.error:.3g}")
            for step, close in (self.steps | (outputs if len(outputs) > 1 else {})).items()
        ]
        ranges = [f"{name} from {low:.3g} to {high:.3g}" for name, (low, high) in self.input_ranges.items()]
        within = f", in this range: {', '.join(ranges)}" if ranges else ""
        # Hoeffding's 95% bound holds for few inputs too, and where one input has many answers.
        margin = math.ceil(100 * math.sqrt(math.log(2 / 0.05) / (2 * self.held_out_inputs)))
        chance = "" if self.agreement is None else f" By chance, the agreement may be {margin} points off."
        return "\n\n".join(
            [
                text_table([("site", "old", "new", "variance explained"), *sites], right=[3]),
                text_table([("step", "top-1 agreement", "relative error"), *steps], right=[1, 2]),
                f"Fitted on {self.calibration_inputs:,} inputs, and compared with the original on"
                f" {self.held_out_inputs:,} held-out ones.{chance}\n"
                f"The figures hold only for inputs like those{within}.",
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
    converted: nn.Module, original: nn.Module, calls: list[Call], sample: Sample
) -> Conversion:
    """Match and refit `converted` in place. Both are working copies, and `calls` is the original's trace."""
    sites, fitting, held_out = matched_sites(converted, calls), sample.fitting, sample.held_out
    # The random numbers are our own, whatever the user's loader has drawn.
    with private_randomness(placement(original)[0]), keeping_freed_memory():
        moments = input_moments(original, calls, sites, fitting)
        match_to_real_inputs(original, calls, sites, moments, fitting)
        explained, matched = measure_match(converted, original, calls, sites, held_out)
        # A rough refit first, so that the sites can be matched to the inputs that they will really get.
        refit(converted, original, islice(fitting, math.ceil(len(fitting) * _ROUGH_SHARE)))
        match_to_real_inputs(original, calls, sites, moments, fitting, converted)
        refit(
            converted,
            original,
            tqdm(fitting, "Refitting", unit=" batches", delay=2, leave=False, disable=None),
        )
        refitted = closeness(converted, original, held_out.in_pieces())
    fits = [
        SiteFit(
            call.name, activation_label(call.activation(original)), activation_label(new), explained[call]
        )
        for call, new in sites.items()
    ]
    steps = {"matched": worst(matched), "refitted": worst(refitted)}
    return Conversion(fits, steps, fitting.count, held_out.count, refitted, sample.ranges(original))


def matched_sites(model: nn.Module, calls: list[Call]) -> dict[Call, Matched]:
    return {call: found for call in calls if isinstance(found := installed_at(model, call), Matched)}
