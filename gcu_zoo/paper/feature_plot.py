"""Trained models' feature maps for one image, side by side, as in the paper's Figures 10 to 12."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gcu_zoo.data.decoding import read_image, square_pixels
from gcu_zoo.data.preprocess import Preprocess
from gcu_zoo.errors import InputError
from gcu_zoo.replace.feature_maps import COLOURS, capture_feature_maps
from gcu_zoo.zoo.loading import build_model, read_weights
from gcu_zoo.zoo.weight_format import Weights

MAX_LAYERS = 24
_CHANNELS, _PER_ROW = 12, 6


def feature_figure(sources: Sequence[str], image_path: Path, layers: int | str = 3) -> Figure:
    """A column per model and a row per layer. `layers` is a count of evenly spaced ones, or `sites`."""
    all_weights = [read_weights(source) for source in sources]
    framing = Preprocess(**all_weights[0].preprocessing).framing
    image = read_image(image_path, framing.pixel_range)
    columns = [_column(*model, image_path, layers) for model in zip(sources, all_weights, strict=True)]
    rows = max(len(maps) for _, maps in columns)
    figure = Figure(figsize=(2 + 5.6 * len(columns), 0.6 + 2 * rows), layout="constrained")
    widths = [2] + [5.6] * len(columns)
    photo, *panels = figure.subfigures(1, len(widths), squeeze=False, width_ratios=widths)[0]
    axes = photo.subplots()
    axes.imshow(square_pixels(image, min(256, *image.size), framing.resize))
    axes.set_title("input", fontsize="medium")
    axes.set_axis_off()
    for panel, (title, maps) in zip(panels, columns, strict=True):
        panel.suptitle(title, parse_math=False)
        for row, (name, layer) in enumerate(maps.items(), 1):
            _draw_layer(panel.add_subplot(rows, 1, row), name, layer[0].numpy())
    return figure


def _column(
    source: str, weights: Weights, image_path: Path, layers: int | str
) -> tuple[str, dict[str, torch.Tensor]]:
    model: Any = build_model(weights, source)
    images = model.preprocess(image_path)[None]
    maps = capture_feature_maps(model, images, layers)
    if not 1 <= len(maps) <= MAX_LAYERS:
        raise InputError(f"{len(maps)} layers of {source} are chosen, and a figure takes 1 to {MAX_LAYERS}.")
    with torch.no_grad():
        probability, label = model(images)[0].softmax(0).max(0)
    arch, activation = weights.model_args["arch"], weights.model_args["conv_activation"]
    return f"{arch}, {activation}\npredicts {model.classes[label][:40]} ({probability:.0%})", maps


def _draw_layer(axes: Axes, name: str, maps: np.ndarray) -> None:
    """The first channels as one mosaic, on a scale that is symmetric about zero."""
    shown, (height, width) = maps[:_CHANNELS], maps.shape[1:]
    zoom = max(1, 48 // width)  # Tiny maps are enlarged, so that the gaps between them stay thin.
    down, across = height * zoom + 2, width * zoom + 2
    mosaic = np.full((math.ceil(len(shown) / _PER_ROW) * down, _PER_ROW * across), np.nan)
    for index, channel in enumerate(shown.repeat(zoom, 1).repeat(zoom, 2)):
        top, left = index // _PER_ROW * down + 1, index % _PER_ROW * across + 1
        mosaic[top : top + height * zoom, left : left + width * zoom] = channel
    limit = float(np.abs(shown).max()) or 1.0
    colours = colormaps[COLOURS].with_extremes(bad="#b0b0b0")
    drawn = axes.imshow(mosaic, cmap=colours, vmin=-limit, vmax=limit, interpolation="nearest")
    axes.figure.colorbar(drawn, cax=axes.inset_axes((1.02, 0, 0.025, 1)))
    title = f"{name}: {len(shown)} of {len(maps)} channels, {height}×{width}"
    axes.set_title(title, fontsize="medium", parse_math=False)
    axes.set_axis_off()
