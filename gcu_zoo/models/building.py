"""What the built-in architectures share."""

from torch import nn

from gcu_zoo.errors import InputError

MAX_WIDTH = 32
MAX_DENSE_WEIGHTS = 10**9


def widen(channels: int, width: float) -> int:
    if isinstance(width, bool) or not isinstance(width, int | float) or not 0 < width <= MAX_WIDTH:
        raise InputError(f"width must be a number above 0 and at most {MAX_WIDTH}, not {width!r}.")
    return max(2, round(channels * width))


def dense_after_flatten(channels: int, side: int, features: int, image_size: int, smallest: int) -> nn.Linear:
    """The first dense layer, whose size depends on the image's."""
    if image_size < smallest:
        raise InputError(f"image_size {image_size} is too small: it needs at least {smallest} pixels.")
    if (weights := channels * side**2 * features) > MAX_DENSE_WEIGHTS:
        raise InputError(
            f"image_size {image_size} is too large: the first dense layer would have {weights:,} weights,"
            f" and the limit is {MAX_DENSE_WEIGHTS:,}."
        )
    return nn.Linear(channels * side**2, features)


def xavier_init(model: nn.Module) -> None:
    """The paper's initialisation: Xavier uniform weights and zero biases."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
