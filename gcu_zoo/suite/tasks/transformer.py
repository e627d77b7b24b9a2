"""A tiny transformer predicts a made-up language, in which each word depends on the two before it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

import gcu_zoo

COMPARE = {"metric": "loss", "select": "val_loss", "tune": {"lr": (4e-3, 1e-1), "scale": (0.3, 6)}}
WORDS, LENGTH, WIDTH, STEPS, BATCH = 16, 8, 24, 500, 32


@cache
def sentences() -> tuple[Tensor, ...]:
    """For training, validation and the test. Each pair of words has its own few likely successors."""
    generator = torch.Generator().manual_seed(0)
    chances = (4 * torch.randn(WORDS, WORDS, WORDS, generator=generator)).softmax(2)
    words = list(torch.randint(WORDS, (2, 10_000), generator=generator))
    while len(words) <= LENGTH:
        below = chances[words[-2], words[-1]].cumsum(1)[:, :-1] < torch.rand(10_000, 1, generator=generator)
        words.append(below.sum(1))
    return torch.stack(words, 1).split([8000, 1000, 1000])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.attention = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, words: Tensor) -> Tensor:
        x = self.words(words) + self.places
        queries, keys, values = self.attention(x).chunk(3, -1)
        x = x + nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        return self.head(x + self.mlp(x))


def train(trial: Any) -> dict[str, Tensor]:
    training, validation, test = sentences()
    model = Transformer()
    gcu_zoo.replace_activations(model, trial.activation, example_inputs=training[:64, :-1], norm_scale=1)
    # Only the layer before the activation is rescaled. This noise is as large as the layer norm's output.
    gcu_zoo.calibrate_init(model.mlp[1:], torch.randn(64, LENGTH, WIDTH), scale=trial.params["scale"])

    def loss(text: Tensor) -> Tensor:
        """The first two words of a sentence are random, so they aren't predicted."""
        return nn.functional.cross_entropy(model(text[:, :-1])[:, 1:].flatten(0, 1), text[:, 2:].flatten())

    optimizer = torch.optim.Adam(model.parameters(), trial.params["lr"], fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for batch in torch.randint(len(training), (STEPS, BATCH)):
        optimizer.zero_grad()
        loss(training[batch]).backward()
        optimizer.step()
        schedule.step()

    model.eval()
    return {"loss": loss(test), "val_loss": loss(validation)}
