"""Match each channel of each site of a trained network, on a histogram of its real inputs."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.activations.matched import Matched
from gcu_zoo.compat.torch_internals import is_transformed
from gcu_zoo.convert.calibration import StoredBatches
from gcu_zoo.convert.closeness import Closeness, Moments, closeness
from gcu_zoo.convert.running import repeatable, run_on
from gcu_zoo.errors import InputError
from gcu_zoo.replace.matching import (
    POINTS,
    curve_grids,
    normal_weights,
    site_function,
    watched_copy,
    watching_inputs,
)
from gcu_zoo.replace.trace import Call

# A pass reads so many inputs, or so many full batches. A large input gives each channel many values.
_FOR_MOMENTS, _FOR_FIRST_MATCH, _FOR_SECOND_MATCH = (64, 0.5), (192, 0.5), (512, 4)
_VALUES_AT_ONCE, _LEAST_ROWS = 2**17, 256  # A site with more than both in one pass is sampled.
_LEAST_SPREAD = 0.05  # as a share of the site's typical one. A dead channel would get a huge a.
_SENSITIVITY_SHARE = 0.75  # of a point's weight. The rest is how often the input lies there.
_TAIL_SHARE, _TAIL_SPREAD = 0.0005, 2.0  # This keeps the fit sane a little beyond the inputs that were seen.


@torch.no_grad()
def input_moments(
    original: nn.Module, calls: list[Call], sites: Mapping[Call, Matched], batches: StoredBatches
) -> dict[Call, Moments]:
    moments = {call: Moments() for call in sites}
    replica = watched_copy(original, calls, sites, lambda call, x, _: moments[call].add(_table(x, call)))
    for inputs in batches.in_pieces(*_FOR_MOMENTS):
        run_on(replica, inputs)
    return moments


def match_to_real_inputs(
    original: nn.Module,
    calls: list[Call],
    replacements: Mapping[Call, Matched],
    moments: Mapping[Call, Moments],
    batches: StoredBatches,
    converted: nn.Module | None = None,
) -> None:
    """Fit the constants of `replacements`, so that they give what `original` gives at their sites.

    With `converted`, which holds them, they are fitted on its inputs, which carry the earlier sites' errors.
    """
    histograms = {call: _Histogram(call, original, moments[call]) for call in replacements}
    _fill(histograms, original, calls, replacements, batches, converted)
    grids = curve_grids(replacements)
    for call, histogram in histograms.items():
        replacements[call].matched_constants[:] = grids[call].fit(
            histogram.mean, histogram.std, *histogram.weights_and_targets()
        )


@torch.no_grad()
def measure_match(
    converted: nn.Module,
    original: nn.Module,
    calls: list[Call],
    replacements: Mapping[Call, Matched],
    batches: StoredBatches,
) -> tuple[dict[Call, float], list[Closeness]]:
    """The share of each old activation's variance that the new one reproduces, and each output's closeness.

    The shares are on the original's inputs.
    """
    errors = dict.fromkeys(replacements, 0.0)
    outputs = {call: Moments() for call in replacements}

    def compare(call: Call, x: Tensor, y: Tensor) -> None:
        errors[call] += float(_table(replacements[call](x) - y, call).square().sum())
        outputs[call].add(_table(y, call))

    close = closeness(converted, watched_copy(original, calls, replacements, compare), batches.in_pieces())
    return {call: 1 - errors[call] / max(outputs[call].scatter(), 1e-12) for call in replacements}, close


class _Histogram:
    """How often each channel's input lies at each of POINTS, and how much the network's output cares."""

    def __init__(self, call: Call, original: nn.Module, moments: Moments) -> None:
        self._call, channels = call, call.channels or 1
        self._old = site_function(call.activation(original), call)
        self.mean, std = moments.mean().float().expand(channels), moments.variance().sqrt().float()
        self.std = std.clamp(min=max(_LEAST_SPREAD * float(std.mean()), 1e-3)).expand(channels)
        # Each holds sums of weights, and of weight times how far the target lies from the old activation.
        self._counts, self._sensitivity = torch.zeros(2, 2, channels, len(POINTS), device="cpu")

    def add(self, x: Tensor, y: Tensor, ours: Tensor | None) -> None:
        """`x` and `y` are the original's. `ours` is the table of the converted network's inputs."""
        inputs = _table(x, self._call)
        offsets = None
        if ours is not None and ours.shape == inputs.shape:
            inputs, offsets = ours, (self._old(inputs) - self._old(ours.clone())).nan_to_num()
        steps = ((inputs - self.mean) / self.std - POINTS[0]) / (POINTS[1] - POINTS[0])
        bins = steps.nan_to_num_().round_().clamp_(0, len(POINTS) - 1).long()
        bins = bins.add_(len(POINTS) * torch.arange(bins.shape[1], device="cpu")).flatten()

        def add_to(sums: Tensor, weights: Tensor) -> None:
            sums[0].view(-1).scatter_add_(0, bins, weights.flatten())
            if offsets is not None:
                sums[1].view(-1).scatter_add_(0, bins, (weights * offsets).flatten())

        add_to(self._counts, torch.ones_like(inputs))
        y.requires_grad_().register_hook(
            lambda gradient: add_to(self._sensitivity, _table(gradient, self._call).nan_to_num().square())
        )

    def weights_and_targets(self) -> tuple[Tensor, Tensor]:
        counts, sensitivity = (
            sums / sums[0].sum(1, keepdim=True).clamp(min=1e-30) for sums in (self._counts, self._sensitivity)
        )
        weights, offsets = counts.lerp(sensitivity, _SENSITIVITY_SHARE)
        weights = weights + _TAIL_SHARE * normal_weights(_TAIL_SPREAD)
        return weights, self._old(self.mean + self.std * POINTS[:, None]).T + offsets / weights


def _fill(
    histograms: Mapping[Call, _Histogram],
    original: nn.Module,
    calls: list[Call],
    watched: Mapping[Call, Matched],
    batches: StoredBatches,
    converted: nn.Module | None,
) -> None:
    ours: dict[Call, list[Tensor]] = {}

    def add(call: Call, x: Tensor, y: Tensor) -> None:
        histograms[call].add(x, y, ours[call].pop(0) if ours.get(call) else None)

    replica = watched_copy(original, calls, watched, add)
    replica.requires_grad_(False)
    enough = _FOR_FIRST_MATCH if converted is None else _FOR_SECOND_MATCH
    with torch.enable_grad():
        for inputs in batches.in_pieces(*enough):
            if converted is not None:
                ours = _site_inputs(converted, watched, inputs)
            # A random direction of the outputs tells, without labels, where an error would do harm. Each
            # output is scaled to its own spread, as its error will be.
            if outputs := [output for output in run_on(replica, inputs) if output.requires_grad]:
                spreads = [float(x.detach().std(correction=0)) if len(outputs) > 1 else 1 for x in outputs]
                directions = [torch.randn_like(x) / (s or 1) for x, s in zip(outputs, spreads, strict=True)]
                torch.autograd.backward(outputs, directions)


@torch.no_grad()
def _site_inputs(
    converted: nn.Module, sites: Mapping[Call, Matched], inputs: Any
) -> dict[Call, list[Tensor]]:
    """A table for each time that a site runs."""
    tables = defaultdict(list)

    def keep(call: Call, x: Tensor) -> None:
        tables[call].append(_table(x, call).clone())  # The network may overwrite it.

    with repeatable(converted), watching_inputs(sites, keep):
        run_on(converted, inputs)
    return tables


def _table(x: Tensor, call: Call) -> Tensor:
    """A site's values on the CPU, with a column for each channel. One shape always gives the same rows."""
    if is_transformed(x):
        raise InputError(
            f"{call.name} runs under torch.func, where it can't be measured. Convert the inner network, whose"
            " derivative is taken."
        )
    x = x.detach().movedim(call.axis, -1) if call.channels else x.detach().reshape(-1, 1)
    rows, wanted = x.shape[:-1].numel(), max(_LEAST_ROWS, _VALUES_AT_ONCE // x.shape[-1])
    if rows > wanted:
        picked = torch.randint(rows, (wanted,), generator=torch.Generator().manual_seed(0), device="cpu")
        x = x[torch.unravel_index(picked, x.shape[:-1])]
    return x.reshape(-1, x.shape[-1]).to("cpu", torch.float32)
