"""Keep the padding of sequences out of a conversion."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gcu_zoo.convert.running import are_alike, count_of, named_tensors, rows_of, try_on, with_tensors

# True at the real positions, by whether it is the decoder's: the two halves of a model are padded apart.
Masks = dict[bool, Tensor]


def masks_of(model: nn.Module, inputs: Any) -> Masks:
    """From the model's mask arguments, or else its embedding's `padding_idx`. Empty if nothing is padded."""
    tables = [(name, x) for name, x in named_tensors(model, inputs) if x.ndim == 2]
    masks: Masks = {}
    for name, x in tables:
        if name.endswith("attention_mask"):
            masks[_is_decoders(name)] = x != 0
        elif name.endswith("mask"):
            # Such a mask may mark either kind of position, so it counts only as a run at the rows' ends.
            real = x == x[:1, :1]
            if real[:, 0].all() and (real[:, :-1] >= real[:, 1:]).all():
                masks.setdefault(_is_decoders(name), real)
    if not masks and tables and not tables[0][1].is_floating_point():
        embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
        if (padding := getattr(next(embeddings, None), "padding_idx", None)) is not None:
            masks[False] = tables[0][1] != padding
    return {side: mask.cpu() for side, mask in sorted(masks.items(), reverse=True) if not mask.all()}


def without_padding(x: Tensor, masks: Masks) -> Tensor:
    """The real positions' vectors, if `x` has a vector for each position. Else all of it."""
    return next((x[mask] for mask in masks.values() if x.ndim > 2 and x.shape[:2] == mask.shape), x)


class Trimmer:
    """Cuts the padding off each sequence, if the model gives the first padded one the same outputs then."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._is_harmless: bool | None = None

    def parts(self, inputs: Any) -> Iterator[tuple[list[int], Any]]:
        """The rows in groups of one length, each with its rows' numbers."""
        masks = masks_of(self._model, inputs)
        groups = defaultdict(list)
        for row, spans in enumerate(zip(*map(_spans, masks.values()), strict=True)):
            groups[spans].append(row)
        if groups and self._is_harmless is None:
            padded = min(groups, key=lambda spans: sum(map(len, spans)))
            self._is_harmless = self._changes_nothing(rows_of(inputs, groups[padded][:1]), masks, padded)
        if not (groups and self._is_harmless):
            yield list(range(count_of(inputs))), inputs
            return
        for spans, rows in groups.items():
            yield rows, self._trimmed(rows_of(inputs, rows), masks, spans)

    def _trimmed(self, inputs: Any, masks: Masks, spans: tuple[range, ...]) -> Any:
        kept = {(side, mask.shape[1]): span for (side, mask), span in zip(masks.items(), spans, strict=True)}
        tensors = []
        for name, x in named_tensors(self._model, inputs):
            span = kept.get((_is_decoders(name), x.shape[1])) if x.ndim > 1 else None
            tensors.append(x.narrow(1, span.start, len(span)) if span else x)
        return with_tensors(inputs, tensors)

    def _changes_nothing(self, row: Any, masks: Masks, spans: tuple[range, ...]) -> bool:
        padded, trimmed = try_on(self._model, row), try_on(self._model, self._trimmed(row, masks, spans))
        if not (padded and trimmed and [x.ndim for x in padded] == [x.ndim for x in trimmed]):
            return False
        starts = {len(span): span.start for span in spans}
        for long, short in zip(padded, trimmed, strict=True):
            sizes = zip(long.shape, short.shape, strict=True)
            firsts = [(starts.get(kept, 0) if kept < whole else 0, kept) for whole, kept in sizes]
            if not are_alike(long[tuple(slice(first, first + kept) for first, kept in firsts)], short):
                return False
        return True


def _is_decoders(name: str) -> bool:
    return name.startswith(("decoder_", "tgt"))


def _spans(mask: Tensor) -> list[range]:
    """From each row's first real position to its last."""
    starts, margins = (side.int().argmax(1).tolist() for side in (mask, mask.flip(1)))
    return [range(start, mask.shape[1] - margin) for start, margin in zip(starts, margins, strict=True)]
