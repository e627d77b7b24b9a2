"""What converting and fine-tuning a pretrained network cost, beside merely running it.

The time doesn't depend on what the inputs show, so they are crops of scikit-learn's two photos, or random
tokens. A quick run downloads nothing: a shipped ResNet-20 stands in for the image networks.
"""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import CenterCrop, Compose, RandomResizedCrop, Resize, ToTensor

from gcu_zoo.bench.timing import Measurement, command_seconds
from gcu_zoo.flags import as_flags
from gcu_zoo.hardware import keep_freed_memory
from gcu_zoo.training.convert_activations import convert_activations
from gcu_zoo.zoo.base_model import BaseModel
from gcu_zoo.zoo.loading import load_pretrained

_STAND_IN, _TEXT_MODEL = "resnet20.relu_cifar10", "distilbert/distilgpt2"
_CONVERTED, _FINE_TUNED = "timm/efficientnet_b0.ra_in1k", "timm/resnet18.a1_in1k"
# Each is half of what version 0.2 took. See docs/results/speed.md.
_IMAGES_TARGET, _TEXT_TARGET, _TRANSFER_TARGET = 8.2, 5.35, 13.25


def measure_conversion(quick: bool) -> Measurement:
    name, count, side = (_STAND_IN, 40, 32) if quick else (_CONVERTED, 1000, 224)
    result = Measurement(f"{count:,} images of {side} pixels; 256 passages of 128 tokens; one round")
    keep_freed_memory()
    images = torch.stack([ToTensor()(_crop(index % 2, side)) for index in range(count)])
    images = images.sub_(0.45).div_(0.225).contiguous(memory_format=torch.channels_last)
    _compare_conversion(result, name, _network(name), images.split(16), _IMAGES_TARGET)
    if quick:
        result.skipped.append(f"{_TEXT_MODEL}: a quick run downloads nothing")
        return result
    try:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(_TEXT_MODEL).eval()
    except (ImportError, OSError) as error:
        result.skipped.append(f"{_TEXT_MODEL}: {str(error).splitlines()[0]}")
        return result
    tokens = torch.randint(model.config.vocab_size, (256, 128))
    _compare_conversion(result, _TEXT_MODEL, model, tokens.split(4), _TEXT_TARGET)
    return result


def measure_transfer(quick: bool) -> Measurement:
    name, count, side = (_STAND_IN, 20, 32) if quick else (_FINE_TUNED, 300, 224)
    result = Measurement(f"`fit --config transfer` in fp32, on {count} + {count // 5} photos; one round")
    flags: dict[str, Any] = {"config": "transfer", "data.root": "photos", "data.image_size": side}
    flags |= {"trainer.accelerator": "cpu", "trainer.precision": 32}
    if quick:
        flags |= {"model.pretrained": False, "model.weights": name}
    keep_freed_memory()
    network = _network(name)
    network.reset_classifier(0)
    with TemporaryDirectory() as folder:
        for split, size in ("train", count), ("val", count // 5):
            for index in range(size):
                path = Path(folder, "photos", split, str(index // 2 % 10), f"{index}.jpg")
                path.parent.mkdir(parents=True, exist_ok=True)
                _crop(index % 2, side + side // 2).save(path)
        before = _seconds(_linear_probe, network, Path(folder, "photos"), side)
        fit = command_seconds(["fit", *as_flags(flags)], Path(folder))
        after = _seconds(_linear_probe, network, Path(folder, "photos"), side)
    result.seconds = {"transfer": [fit], "linear probe": [(before + after) / 2]}
    result.compare("transfer ÷ a linear probe", "transfer", "linear probe", _TRANSFER_TARGET)
    return result


def _compare_conversion(
    result: Measurement, name: str, model: nn.Module, batches: Sequence[Tensor], target: float
) -> None:
    """Half of the plain pass comes before and half after, so that a drift in speed hits both sides."""

    @torch.no_grad()
    def run(some: Sequence[Tensor]) -> None:
        for batch in some:
            original(batch)

    original = deepcopy(model)
    run(batches[:1])
    before = _seconds(run, batches[::2])
    converting = _seconds(convert_activations, model, "gcu", batches, max_error=math.inf, verbose=False)
    after = _seconds(run, batches[1::2])
    result.seconds |= {f"converting {name}": [converting], f"running {name}": [before + after]}
    label = f"converting {name} ÷ running it once on the same inputs"
    result.compare(label, f"converting {name}", f"running {name}", target)


@torch.no_grad()
def _linear_probe(network: nn.Module, root: Path, side: int) -> float:
    """The held-out accuracy of a logistic regression on the frozen network's features."""

    def features(split: str) -> tuple[Tensor, list[int]]:
        photos = ImageFolder(root / split, Compose([Resize(side), CenterCrop(side), ToTensor()]))
        return torch.cat([network(x) for x, _ in DataLoader(photos, 16)]), photos.targets

    with warnings.catch_warnings(action="ignore"):  # The labels are arbitrary, so it doesn't converge.
        return LogisticRegression().fit(*features("train")).score(*features("val"))


def _network(name: str) -> Any:
    network = load_pretrained(name) if name == _STAND_IN else BaseModel(name).network("this benchmark")
    return network.to(memory_format=torch.channels_last)


def _crop(photo: int, side: int) -> Image.Image:
    return RandomResizedCrop(side)(_photos()[photo])


@cache
def _photos() -> list[Image.Image]:
    return [*map(Image.fromarray, load_sample_images().images)]


def _seconds(work: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - start
