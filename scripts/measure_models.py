"""Regenerate the measured tables of docs/results/norm-scale.md, as Markdown.

    python scripts/measure_models.py families
    python scripts/measure_models.py factors
    python scripts/measure_models.py learning

Each row is cached as it is measured, so a run that is stopped carries on. Delete --cache to measure afresh.
"""

import argparse
import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from sklearn.datasets import load_digits, load_sample_images
from torch import Tensor, nn

from gcu_zoo import create_model, replace_activations
from gcu_zoo.files import write_text
from gcu_zoo.replace.gradients import initial_gradients
from gcu_zoo.replace.kinds import KINDS
from gcu_zoo.replace.trace import native_size, trace

TIMM = """
resnet18 resnet50 seresnet50 resnext26ts res2net50_48w_2s resnest14d skresnet18 ecaresnet26t resnetv2_50
resnet50_gn resnetv2_50d_gn resnetv2_50x1_bit nf_regnet_b0 nf_resnet26 dm_nfnet_f0 efficientnet_b0
efficientnet_b0_gn tf_efficientnetv2_b0 mixnet_s mnasnet_small mobilenetv2_100 mobilenetv3_large_100
mobilenetv4_conv_small lcnet_035 ghostnet_050 rexnet_100 regnety_002 densenet121 dla34 dpn48b cs3darknet_s
ese_vovnet19b_dw hrnet_w18_small selecsls42 repvgg_a0 mobileone_s0 hgnetv2_b0 inception_v3 xception41
tresnet_m vgg11 vgg11_bn convnext_atto convnextv2_atto inception_next_atto convmixer_768_32 starnet_s050
fasternet_t0 repvit_m0_9 poolformer_s12 convformer_s18 focalnet_tiny_srf edgenext_xx_small mobilevit_xxs
mobilevitv2_050 efficientvit_b0 fastvit_t8 levit_128s maxvit_pico_rw_256 pvt_v2_b0 vit_tiny_patch16_224
swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 xcit_nano_12_p16_224 mixer_s32_224 gmlp_ti16_224 vgg16
resnet152 efficientnet_b4
"""
TORCHVISION = """
alexnet vgg11 vgg11_bn squeezenet1_1 googlenet inception_v3 resnet18 resnext50_32x4d wide_resnet50_2
densenet121 shufflenet_v2_x0_5 mobilenet_v2 mobilenet_v3_small mnasnet0_5 efficientnet_b0 efficientnet_v2_s
regnet_y_400mf convnext_tiny vit_b_32 swin_t swin_v2_t maxvit_t resnet152
"""
OSCILLATING = ("gcu", "cubic", "squ", "ncu", "ssu", "dsu", "asu")
FACTORS = (1.0, 0.5, 0.3, 0.2, 0.1, 0.05)
FACTOR_MODELS = (
    "resnet20",
    "resnet56",
    "vgg16_bn",
    "timm/resnet18",
    "timm/efficientnet_b0",
    "timm/mobilenetv2_100",
)

Rows = Iterator[tuple[str, Callable[[], list[str]]]]


@cache
def photo_crops(count: int, size: int) -> tuple[Tensor, Tensor]:
    """Fixed crops of scikit-learn's two sample photographs, with arbitrary labels."""
    photos = [torch.tensor(photo).permute(2, 0, 1) / 255 for photo in load_sample_images().images]
    crop = torchvision.transforms.RandomResizedCrop(size)
    torch.manual_seed(0)
    return torch.stack([crop(photos[at % 2]) for at in range(count)]), torch.arange(count) % 10


def gradient_norm(model: nn.Module, count: int, size: int) -> float:
    images, labels = photo_crops(count, size)
    return initial_gradients(model, (images - 0.45) / 0.25, labels).norm


def build(arch: str) -> nn.Module:
    torch.manual_seed(0)
    if arch.startswith("torchvision/"):
        return torchvision.models.get_model(arch.partition("/")[2], num_classes=10)
    return create_model(arch, image_size=32 if arch.startswith("vgg") else None)


def families(options: argparse.Namespace) -> Rows:
    def measure(arch: str) -> list[str]:
        model = build(arch)
        kinds = Counter(call.kind for call in trace(model))
        fixed = (
            getattr(model, "pretrained_cfg", {}).get("fixed_input_size") or "vit_" in arch or "maxvit" in arch
        )
        batch = (
            (2, 299) if arch == "torchvision/inception_v3" else (2, native_size(model)) if fixed else (4, 96)
        )
        own = gradient_norm(model, *batch)
        replace_activations(model)
        ratio = gradient_norm(model, *batch) / own
        return [" / ".join(str(kinds[kind]) for kind in KINDS), f"{own:.3g}", f"{ratio:.2g}"]

    print_header("network", "conv / gate / dense", "own gradient norm", "GCU ÷ own")
    for library, names in (("timm", TIMM), ("torchvision", TORCHVISION)):
        yield from ((f"{library}/{name}", partial(measure, f"{library}/{name}")) for name in names.split())


def factors(options: argparse.Namespace) -> Rows:
    @cache
    def untouched(arch: str) -> tuple[nn.Module, float]:
        return (model := build(arch)), gradient_norm(model, 8, 32 if "/" not in arch else 64)

    def measure(activation: str) -> list[str]:
        ratios = torch.zeros(len(FACTOR_MODELS), len(FACTORS), dtype=torch.float64)
        for row, arch in enumerate(FACTOR_MODELS):
            model, own = deepcopy(untouched(arch))
            for column, factor in enumerate(
                FACTORS
            ):  # each replacement lowers the scale from the last factor to this one
                replace_activations(model, activation, norm_scale=factor)
                ratios[row, column] = gradient_norm(model, 8, 32 if "/" not in arch else 64) / own
        return [f"{column.max():.2g}" for column in ratios.T]

    print_header("activation", *map(str, FACTORS))
    yield from ((activation, partial(measure, activation)) for activation in OSCILLATING)


def learning(options: argparse.Namespace) -> Rows:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8).expand(-1, 3, -1, -1) / 16

    def accuracy(activation: str, factor: float) -> str:
        torch.manual_seed(0)
        training, held_out = torch.randperm(len(labels)).split(1440)
        model = create_model("resnet20", conv_activation=activation, norm_scale=factor)
        model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=3 * 45)
        for batch in (batch for _ in range(3) for batch in training[torch.randperm(1440)].split(32)):
            if not (loss := F.cross_entropy(model(images[batch]), labels[batch])).isfinite():
                return "NaN"
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        return f"{(model.eval()(images[held_out]).argmax(1) == labels[held_out]).float().mean():.0%}"

    def measure(activation: str) -> list[str]:
        return [accuracy(activation, factor) for factor in FACTORS[:-1]]

    print_header("activation", *map(str, FACTORS[:-1]))
    yield from ((activation, partial(measure, activation)) for activation in OSCILLATING)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


def main() -> None:
    tables = {table.__name__: table for table in (families, factors, learning)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=tables)
    parser.add_argument("--cache", type=Path, default=Path("runs/measure_models"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name, measure in tables[options.table](options):
        path = options.cache / options.table / f"{name}.json"
        if not path.exists():
            write_text(path, json.dumps(measure()))
        print_row(name, *json.loads(path.read_text()))


if __name__ == "__main__":
    main()
