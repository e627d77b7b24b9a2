"""Capture the maps after a network's activations, and draw them."""

import math
from contextlib import suppress

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageDraw
from torch import Tensor, nn

from gcu_zoo.process_state import private_randomness
from gcu_zoo.replace.copies import placement
from gcu_zoo.replace.matching import watched_copy
from gcu_zoo.replace.selection import Sites, parse_sites, select
from gcu_zoo.replace.trace import Call, TraceError, trace

COLOURS = "RdBu_r"  # It is blue below zero, white at it, and red above.
_TILE, _GAP, _CAPTION, _BAR = 64, 4, 18, 64


def capture_feature_maps(model: nn.Module, images: Tensor, layers: Sites = 3) -> dict[str, Tensor]:
    """N×C×H×W maps by site name, in eval mode. An int is a count of evenly spaced layers; else as `sites`."""
    calls = trace(model, images)
    kinds = {call.name: call.kind for call in calls}
    with suppress(TraceError):  # Small images make late maps look pooled.
        kinds |= {call.name: call.kind for call in trace(model)}
    if not (sites := [call for call in calls if kinds[call.name] == "conv" and call.reachable]):
        return {}
    if isinstance(layers, int):
        chosen = evenly_spaced(layers, len(sites))
    else:
        chosen = select([call.name for call in sites], parse_sites(layers))
    maps: dict[str, Tensor] = {}

    def keep(call: Call, x: Tensor, output: Tensor) -> None:
        maps.setdefault(call.name, _as_maps(output.to("cpu", torch.float32, copy=True)))

    replica = watched_copy(model, calls, [sites[at] for at in chosen], keep).eval()
    with torch.no_grad(), private_randomness(placement(model)[0]):
        replica(images.clone())
    return maps


def evenly_spaced(count: int, total: int) -> set[int]:
    """The positions of `count` layers out of `total`, from the first to the last."""
    return set(np.linspace(0, total - 1, min(count, total)).round().astype(int).tolist())


def _as_maps(output: Tensor) -> Tensor:
    if output.ndim == 3:  # Of tokens, the class and register ones come first, and are left out.
        side = math.isqrt(output.shape[1])
        output = output[:, -(side**2) :].unflatten(1, (side, side))
        return output.movedim(-1, 1)
    # The maps inside ConvNeXt's blocks are laid out so.
    channels_last = output.shape[1] == output.shape[2] != output.shape[3]
    return output.movedim(-1, 1) if channels_last else output


def draw_feature_maps(images: Tensor, maps: Tensor, title: str) -> Image.Image:
    """A row per image: the image, then its channels, on one scale that is symmetric about zero.

    Drawn with Pillow, because a matplotlib figure takes a noticeable share of a short epoch.
    """
    rows, columns = len(maps), maps.shape[1] + 1
    pitch = _TILE + _GAP
    picture = Image.new("RGB", (columns * pitch + _BAR, rows * pitch + _CAPTION), "#e8e8e8")
    limit = float(maps.nan_to_num().abs().max()) or 1.0
    for row in range(rows):
        tiles = [_photo(images[row]), *(_coloured(channel.numpy() / limit) for channel in maps[row])]
        for column, tile in enumerate(tiles):
            tile = tile.resize((_TILE, _TILE), Image.Resampling.BOX)
            picture.paste(tile, (_GAP + column * pitch, _CAPTION + row * pitch))
    left, height = columns * pitch + 2 * _GAP, rows * pitch - _GAP
    picture.paste(_coloured(np.linspace(1, -1, height)[:, None].repeat(10, 1)), (left, _CAPTION))
    draw = ImageDraw.Draw(picture)
    draw.text((_GAP, 3), title, fill="black")
    for value, depth in (limit, 0), (0, 0.5), (-limit, 1):
        draw.text((left + 13, _CAPTION + depth * (height - 11)), f"{value:.3g}", fill="black")
    return picture


def _coloured(values: np.ndarray) -> Image.Image:
    return Image.fromarray(colormaps[COLOURS]((values + 1) / 2, bytes=True)[..., :3])


def _photo(image: Tensor) -> Image.Image:
    image = image.detach().float().cpu()
    image = (image if len(image) == 3 else image[:1].expand(3, -1, -1)) - image.min()
    return Image.fromarray((image / image.max().clamp(min=1e-12) * 255).byte().permute(1, 2, 0).numpy())
