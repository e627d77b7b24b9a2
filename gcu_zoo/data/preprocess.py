"""What a trained model does to an image before it sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image

from gcu_zoo.data.decoding import square_pixels, to_rgb


@dataclass(frozen=True)
class Preprocess:
    """PIL image -> normalised float32 (3, image_size, image_size), exactly as evaluation sees it."""

    image_size: int
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, image: Image.Image) -> torch.Tensor:
        return self.normalise(torch.from_numpy(square_pixels(to_rgb(image), self.image_size)))

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        """uint8 (..., H, W, 3) -> normalised float32 (..., 3, H, W)."""
        mean, std = (torch.tensor(values, device=pixels.device) for values in (self.mean, self.std))
        return (
            ((pixels.float() / 255 - mean) / std).movedim(-1, -3).contiguous()
        )  # a network may flatten with `view`
