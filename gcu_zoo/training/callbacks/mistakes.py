"""The sheet of a model's most confident mistakes, which is where wrong labels and look-alike classes show."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from matplotlib.font_manager import FontProperties, findfont
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from gcu_zoo.scores import IGNORED_LABEL
from gcu_zoo.tables import printable
from gcu_zoo.training.datamodule import ImageData

MISTAKES_PICTURE = "mistakes.png"
COLUMNS, ROWS = 6, 4
# These are the pixels of an image, of the space around it, and of a line of text.
_SIDE, _GAP, _LINE = 176, 14, 18
_RED, _GREY = "#b2182b", "#666666"


class Mistake(NamedTuple):
    log_odds: float  # of the wrong answer. Probabilities would tie, as the surest ones all round to 1.
    image: int  # This is its index in the data.
    label: int
    answer: int


class Mistakes(Callback):
    """Notes the answers of each split's latest evaluation, so that the sheet needs no pass of its own."""

    def __init__(self) -> None:
        self._batches: dict[str, list[tuple[Tensor, Tensor, Tensor]]] = {}
        self._split = "val"

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._split, self._batches["val"] = "val", []

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._split, self._batches["test"] = "test", []

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any
    ) -> None:
        if outputs is not None:  # Unlabelled images give no logits.
            top, answers = outputs.max(1)
            others = outputs.scatter(1, answers[:, None], -torch.inf).logsumexp(1)
            self._batches[self._split].append((top - others, batch[1], answers))

    def on_test_batch_end(self, *arguments: Any, **_: Any) -> None:
        self.on_validation_batch_end(*arguments)

    def sheet(self, trainer: Trainer, data: ImageData, split: str) -> Image.Image | None:
        """Every rank must call it. Rank 0 gets the sheet, if the split has labels."""
        evaluated = split if split in self._batches else "val"  # `val` may be the test split.
        if not (noted := self._batches.get(evaluated)):
            return None
        loader = data.test_dataloader() if evaluated == "test" else data.val_dataloader()
        log_odds, labels, answers = (torch.cat(column).tolist() for column in zip(*noted, strict=True))
        indices = loader.indices[trainer.global_rank :: trainer.world_size].tolist()
        rows = map(Mistake, log_odds, indices, labels, answers)
        own = [row for row in rows if row.label not in (row.answer, IGNORED_LABEL)]
        ranks = range(trainer.world_size)
        mistakes = [row for rank in ranks for row in trainer.strategy.broadcast(own, rank)]
        if not trainer.is_global_zero:
            return None
        worst = sorted(mistakes, key=lambda row: (-row.log_odds, row.image))[: COLUMNS * ROWS]
        title = f"No mistakes on the {split} split"
        images: list[Tensor] = []
        if worst:
            title = f"The most confident mistakes on the {split} split: {len(worst)} of {len(mistakes):,}"
            chosen = np.array([row.image for row in worst])
            for batch, _ in replace(loader, indices=chosen, rank=0, world_size=1):
                images += batch.cpu()
        return _draw(title, worst, images, data)


def _draw(title: str, mistakes: list[Mistake], images: list[Tensor], data: ImageData) -> Image.Image:
    font_file = findfont(FontProperties(family=["DejaVu Sans"]))
    font, cell_height, top = ImageFont.truetype(font_file, 13), _SIDE + 3 * _LINE + _GAP, 2 * _GAP + _LINE
    size = _GAP + COLUMNS * (_SIDE + _GAP), top + math.ceil(len(mistakes) / COLUMNS) * cell_height
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((_GAP, _GAP), title, "black", ImageFont.truetype(font_file, 17))
    for at, (mistake, image) in enumerate(zip(mistakes, images, strict=True)):
        x, y = _GAP + at % COLUMNS * (_SIDE + _GAP), top + at // COLUMNS * cell_height
        # Small images keep their pixels, as the model saw them.
        resampling = Image.Resampling.NEAREST if image.shape[-1] < _SIDE / 2 else Image.Resampling.LANCZOS
        sheet.paste(to_pil_image(image).resize((_SIDE, _SIDE), resampling), (x, y))
        captions = (
            (f"label: {data.classes[mistake.label]}", "black"),
            (f"{1 / (1 + math.exp(-mistake.log_odds)):.1%}: {data.classes[mistake.answer]}", _RED),
            (data.image_name(mistake.image), _GREY),
        )
        for line, (text, colour) in enumerate(captions):
            pen.text((x, y + _SIDE + 2 + line * _LINE), _fitted(printable(text), font), colour, font)
    return sheet


def _fitted(text: str, font: ImageFont.FreeTypeFont) -> str:
    """Shortened to an image's width, mostly at its start, since a path's end tells the most."""
    shown, kept = text, min(len(text), 60)
    while font.getlength(shown) > _SIDE:
        shown, kept = f"{text[:7]}…{text[-kept:]}", kept - 1
    return shown
