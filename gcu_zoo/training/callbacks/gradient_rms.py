"""The gradient's RMS per layer during training: the paper's Figures 13–15."""

import math
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import nn

from gcu_zoo.compat.torch_internals import Convolution, unscales_in_its_step
from gcu_zoo.errors import InputError
from gcu_zoo.files import write_figure
from gcu_zoo.replace.feature_maps import evenly_spaced
from gcu_zoo.replace.replace import activation_parameters
from gcu_zoo.replace.selection import parse_sites, select
from gcu_zoo.runs.folder import GRADIENT_PICTURE
from gcu_zoo.training.classifier import Classifier
from gcu_zoo.training.loggers import log_picture_file, log_scalars

MAX_LEGEND_ENTRIES = 20
MIN_READINGS = 10
# The first is the paper's. Each divides the one before, so a run that is extended has every reading that an
# unbroken run of the new length has.
INTERVALS = (400, 200, 100, 50, 10, 5, 1)


class GradientRMS(Callback):
    """A Lightning callback that logs the RMS of each layer's weight gradient, as `grad_rms/<layer>`.

    It measures after accumulation and the DDP average, unscaled, and before clipping. After each epoch it
    also logs the activations' learnt parameters, as `activation/<name>`.

    Args:
        every_n_steps: Optimiser steps between measurements, starting at the first. null is 400, or fewer
            where that would give under 10 measurements. 0 turns it off.
        layers: How many evenly spaced layers, or a list of names, globs and indices. null is every
            convolution, or every linear layer of a network that has no convolution.
    """

    def __init__(self, every_n_steps: int | None = None, layers: Any = None) -> None:
        if every_n_steps is not None and every_n_steps < 0:
            raise InputError(f"every_n_steps must be 0 or more, not {every_n_steps}.")
        self.every_n_steps, self.layers = every_n_steps, layers
        self._layers: dict[str, Any] = {}
        self._interval = 0
        self._history: dict[int, dict[str, float]] = {}
        self._due = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._folder = Path(trainer.log_dir or ".")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._layers = self.chosen_layers(pl_module) if self.every_n_steps != 0 else {}

    def chosen_layers(self, pl_module: LightningModule) -> dict[str, Any]:
        modules = _network_of(pl_module).named_modules()
        layers = {name: layer for name, layer in modules if isinstance(layer, Convolution | nn.Linear)}
        usual = [name for name, layer in layers.items() if isinstance(layer, Convolution)] or list(layers)
        if self.layers is None:
            names = usual
        elif type(self.layers) is int and self.layers > 0:
            names = [usual[at] for at in sorted(evenly_spaced(self.layers, len(usual)))]
        else:
            names = _named(list(layers), self.layers)
        return {name: layers[name] for name in names}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        given = self.every_n_steps
        self._interval = _interval_for(trainer.estimated_stepping_batches) if given is None else given

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        self._due |= self._interval > 0 and trainer.global_step % self._interval == 0
        if not (self._due and trainer.is_global_zero):
            return
        stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        rms = {
            name: layer.weight.grad.float().square().mean().sqrt()
            for name, layer in self._layers.items()
            if layer.weight in stepped and layer.weight.grad is not None
        }
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # A fused optimiser unscales inside its own step.
        scale = scaler.get_scale() if scaler and unscales_in_its_step(optimizer) else 1
        values = {name: float(value) / scale for name, value in rms.items()}
        # fp16 skips a step that overflowed; the next one is measured in its place.
        self._due = scaler is not None and not all(map(math.isfinite, values.values()))
        if values and not self._due:
            self._history[trainer.global_step] = values
            log_scalars(trainer, {f"grad_rms/{name}": v for name, v in values.items()}, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (
            self._interval
            and trainer.is_global_zero
            and (scalars := activation_scalars(_network_of(pl_module)))
        ):
            log_scalars(trainer, scalars, trainer.current_epoch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._interval and trainer.is_global_zero and not self._history:
            warnings.warn(
                "GradientRMS measured nothing: none of its layers had a gradient. `layers` names others.",
                stacklevel=1,
            )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._history and trainer.is_global_zero:
            path = self._folder / GRADIENT_PICTURE
            write_figure(path, self._figure())
            log_picture_file(trainer, "plots/grad_rms", path)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if trainer.state.fn == "fit":  # The plot matters most when training has blown up.
            self.on_fit_end(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = dict(state_dict["history"])

    def _figure(self) -> Figure:
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        layers = list(dict.fromkeys(name for values in self._history.values() for name in values))
        labelled = layers[:: math.ceil(len(layers) / MAX_LEGEND_ENTRIES)]
        for depth, layer in enumerate(layers):
            axes.plot(
                list(self._history),
                [values.get(layer, math.nan) for values in self._history.values()],
                marker=".",
                color=colormaps["viridis"](0.9 * depth / max(len(layers) - 1, 1)),
                label=layer if layer in labelled else None,
            )
        axes.set(xlabel="step", ylabel="RMS of the weight gradient", yscale="log")
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right upper", fontsize="small", title="layer")
        return figure


def _network_of(pl_module: LightningModule) -> nn.Module:
    return pl_module.network if isinstance(pl_module, Classifier) else pl_module


def _named(names: list[str], layers: Any) -> list[str]:
    try:
        if type(layers) is not int:
            return [names[at] for at in sorted(select(names, parse_sites(layers)))]
    except InputError:  # Its message speaks of activation sites.
        pass
    shown = ", ".join(names if len(names) <= 12 else [*names[:6], "…", *names[-6:]]) or "none"
    raise InputError(
        f"gradient_rms.layers is {layers!r}. It takes a count above 0, or a list of names, globs and indices"
        f" that each pick one of the network's convolutions and linear layers: {shown}."
    )


def _interval_for(steps: float) -> int:
    """`steps` is infinite or -1 where the length of the run isn't known."""
    if steps < 0:
        return INTERVALS[0]
    return next((interval for interval in INTERVALS if steps >= MIN_READINGS * interval), 1)


def activation_scalars(network: nn.Module) -> dict[str, float]:
    """A single number under its own name, and one for each channel as its mean, minimum and maximum."""
    learnt = {parameter for parameter in activation_parameters(network) if parameter.requires_grad}
    scalars = {}
    for name, parameter in network.named_parameters():
        if parameter in learnt:
            values = parameter.detach().float()
            summary = {"/mean": values.mean(), "/min": values.min(), "/max": values.max()}
            for ending, value in ({"": values} if values.numel() == 1 else summary).items():
                scalars[f"activation/{name}{ending}"] = value.item()
    return scalars
