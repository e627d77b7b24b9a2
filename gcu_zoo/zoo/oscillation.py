"""Does a trained GCU oscillate at all? Where its inputs lie on the curve, for a user's images."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gcu_zoo.activations.growing_cosine import GCU
from gcu_zoo.activations.matched import Matched
from gcu_zoo.errors import InputError
from gcu_zoo.hardware import prediction_device
from gcu_zoo.replace.matching import watching_inputs
from gcu_zoo.tables import text_table
from gcu_zoo.zoo.prediction import Failure, find_images, predict

# The values of |z| where z·cos z first turns, first crosses zero, and turns again.
LANDMARKS = {"first peak": 0.8603336, "first zero": math.pi / 2, "second peak": 3.4256185}
_BINS_PER_HALF_WAVE, _HALF_WAVES = 32, 16
_BATCH_SIZE = 16


class InputSpread:
    """Counts the arguments z that one GCU gets. For a matched GCU, z is a·x + b."""

    def __init__(self, site: GCU | Matched) -> None:
        self._matched = site if isinstance(site, Matched) else None
        # A matched site may put each channel on another part of the curve.
        self._channels = self._matched.matched_constants.shape[1] if self._matched else 1
        self._bins = torch.zeros(self._channels, _BINS_PER_HALF_WAVE * _HALF_WAVES, dtype=torch.int64)
        self._beyond = torch.zeros(len(LANDMARKS), dtype=torch.int64)
        self.count = 0

    def add(self, x: Tensor) -> None:
        z = x.float()
        if self._matched:
            a, b = self._matched.matched_constants[:2]
            z = z.movedim(self._matched.axis, -1) * a + b
        z, width = z.reshape(-1, self._channels), self._bins.shape[1]
        self.count += z.numel()
        self._beyond += torch.stack([(z.abs() > landmark).sum() for landmark in LANDMARKS.values()]).cpu()
        bins = (z * (_BINS_PER_HALF_WAVE / math.pi) + width / 2).nan_to_num().clamp(0, width - 1).long()
        bins += width * torch.arange(self._channels, device=z.device)
        self._bins += bins.flatten().bincount(minlength=self._bins.numel()).view_as(self._bins).cpu()

    def counts(self) -> Tensor:
        """Those beyond each landmark, and then those in the fullest stretch of half a period."""
        inner = self._bins[:, 1:-1]  # the outer two bins hold all that lies beyond them
        fullest = inner.unfold(1, _BINS_PER_HALF_WAVE, 1).sum(2).amax(1).sum()
        return torch.cat([self._beyond, fullest[None]])


def input_spreads(model: Any, files: list[str]) -> dict[str, InputSpread]:
    """By the name of each GCU that runs. `model` is from `load_pretrained`."""
    inner = {module.activation for module in model.modules() if isinstance(module, Matched)}
    sites = {
        name: module
        for name, module in model.named_modules()
        if module not in inner
        and isinstance(module.activation if isinstance(module, Matched) else module, GCU)
    }
    if not sites:
        raise InputError("--images shows where a GCU's inputs lie, and this model has no GCU.")
    spreads = {name: InputSpread(site) for name, site in sites.items()}
    with watching_inputs(sites, lambda name, x: spreads[name].add(x)):
        _refuse_failures(predict(model, files, 1, _BATCH_SIZE, prediction_device()))
    return {name: spread for name, spread in spreads.items() if spread.count}


def describe_oscillation(model: Any, paths: list[str]) -> str:
    files, failures = find_images(paths)
    _refuse_failures(failures)
    spreads = input_spreads(model, files)
    shares = {name: spread.counts() / spread.count for name, spread in spreads.items()}
    shares["mean of the sites"] = torch.stack([*shares.values()]).mean(0)
    header = ("site", *(f"beyond {landmark}" for landmark in LANDMARKS), "in one half-wave")
    rows = [(name, *(f"{share:.2%}" for share in row.tolist())) for name, row in shares.items()]
    limits = ", ".join(f"{landmark} {value:.2f}" for landmark, value in LANDMARKS.items())
    return "\n\n".join(
        [
            f"Where each GCU's inputs z lie, on {len(files):,} images:",
            text_table([header, *rows], right=[1, 2, 3, 4]),
            f"Beyond is by |z|: {limits}. A half-wave is the fullest stretch of width π.\n"
            "For a matched GCU, z is a·x + b, and each channel has a stretch of its own.",
        ]
    )


def _refuse_failures(answers: Iterable[object]) -> None:
    for answer in answers:
        if isinstance(answer, Failure):
            raise InputError(answer.message)
