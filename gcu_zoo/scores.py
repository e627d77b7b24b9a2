"""Loss, accuracies and the confusion matrix, counted on the device and summed over ranks."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics import Metric

IGNORED_LABEL = -100
"""The label of filler rows, which no metric may count. It is cross-entropy's default `ignore_index`."""
MAX_CONFUSION_CLASSES = 1000
# The fields of Scores that measure a model, each with the name that it is logged under.
METRICS = {
    "accuracy": "acc",
    "top5_accuracy": "acc_top5",
    "balanced_accuracy": "balanced_acc",
    "loss": "loss",
}


@dataclass(frozen=True)
class Scores:
    loss: float
    accuracy: float
    top5_accuracy: float | None
    balanced_accuracy: float
    chance_accuracy: float
    samples: int
    confusion: Tensor | None

    @property
    def figures(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if name in METRICS and value is not None}

    def as_metrics(self, split: str) -> dict[str, float]:
        return {f"{split}/{METRICS[name]}": value for name, value in self.figures.items()}


class ScoreCounter(Metric):
    """One metric for all the scores: torchmetrics' stock ones wait for a GPU at every update."""

    full_state_update = False
    loss_sum: Tensor
    seen: Tensor
    correct: Tensor
    top5: Tensor
    confusion: Tensor

    def __init__(self, num_classes: int, *, confusion: bool = True) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.has_confusion = confusion and num_classes <= MAX_CONFUSION_CLASSES
        self.add_state("loss_sum", torch.zeros(()), "sum")
        cells = num_classes**2 if self.has_confusion else 1
        for name, size in ("seen", num_classes), ("correct", num_classes), ("top5", 1), ("confusion", cells):
            self.add_state(name, torch.zeros(size, dtype=torch.int32), "sum")  # MPS can't add int64 by index.

    def update(self, logits: Tensor, labels: Tensor, loss_sum: Tensor | None = None) -> None:
        """`loss_sum` is the batch's summed loss, where that isn't plain cross-entropy."""
        if loss_sum is None:
            loss_sum = cross_entropy(logits, labels, reduction="sum")
        counted = (labels != IGNORED_LABEL).int()
        classes = labels.clamp(min=0)
        predicted = logits.argmax(1)
        self.loss_sum = self.loss_sum.float() + loss_sum  # bf16-true has cast the state.
        self.seen.index_add_(0, classes, counted)
        self.correct.index_add_(0, classes, (predicted == labels).int())
        if self.num_classes > 5:
            self.top5 += (logits.topk(5).indices == labels[:, None]).sum()
        if self.has_confusion:
            self.confusion.index_add_(0, classes * self.num_classes + predicted, counted)

    def compute(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.metric_state}

    def take(self) -> Scores:
        """The scores over all ranks since the last call."""
        total = {name: state.cpu() for name, state in self.compute().items()}
        self.reset()
        seen, correct = total["seen"].double(), total["correct"].double()
        samples = int(seen.sum())
        return Scores(
            loss=float(total["loss_sum"]) / samples,
            accuracy=float(correct.sum()) / samples,
            top5_accuracy=int(total["top5"]) / samples if self.num_classes > 5 else None,
            # The mean is over the classes that the split has.
            balanced_accuracy=float((correct / seen).nanmean()),
            chance_accuracy=float(seen.max()) / samples,
            samples=samples,
            confusion=total["confusion"].view(self.num_classes, -1) if self.has_confusion else None,
        )
