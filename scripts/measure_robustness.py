"""Score a converted backbone beside its original on changed photos: with noise, or at another size.

python scripts/measure_robustness.py efficientnet_b0.gcu_in1k SCORING_PHOTOS

Sorted by path, the photos must be one of each class, in label order.
"""

import argparse
from pathlib import Path

import timm
import torch
from scipy.stats import t

from gcu_zoo import load_pretrained
from gcu_zoo.data.decoding import read_image
from gcu_zoo.data.folders import walk_images
from gcu_zoo.tables import markdown_table
from gcu_zoo.zoo.loading import shipped_config

# The side in pixels, and the SD of Gaussian noise on a scale from 0 to 1.
CONDITIONS = (224, 0.0), (224, 0.05), (224, 0.1), (160, 0.0), (128, 0.0)


@torch.no_grad()
def are_right(models: list[torch.nn.Module], files: list[str], side: int, noise: float) -> torch.Tensor:
    """For each model and photo, whether the top class is right. The models see the very same pixels."""
    config = timm.data.resolve_model_data_config(models[0]) | {"input_size": (3, side, side)}
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    frame = timm.data.create_transform(**config | {"mean": (0, 0, 0), "std": (1, 1, 1)})
    generator, answers = torch.Generator().manual_seed(0), []
    for start in range(0, len(files), 10):
        x = torch.stack([frame(read_image(file)) for file in files[start : start + 10]])
        x = ((x + noise * torch.randn(x.shape, generator=generator)).clamp(0, 1) - mean) / std
        x = x.contiguous(memory_format=torch.channels_last)
        answers.append(torch.stack([model(x).argmax(1) for model in models]))
    return (torch.cat(answers, 1) == torch.arange(len(files))).double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights")
    parser.add_argument("photos", type=Path)
    args = parser.parse_args()
    base = shipped_config(args.weights)["base_model"]["name"].removeprefix("timm/")
    models = [timm.create_model(base, pretrained=True).eval(), load_pretrained(args.weights)]
    files, rows = [entry.path for entry in walk_images(args.photos)], []
    for side, noise in CONDITIONS:
        original, ours = 100 * are_right(models, files, side, noise)
        gaps = ours - original
        low, high = t.interval(0.95, len(gaps) - 1, gaps.mean().item(), gaps.std().item() / len(gaps) ** 0.5)
        gap = f"{gaps.mean():+.1f} ({low:+.1f} to {high:+.1f})"
        rows.append([side, f"{noise:g}", f"{ours.mean():.1f}%", f"{original.mean():.1f}%", gap])
    header = ["pixels", "noise SD", "top-1", "the original's", "difference in points (95% interval)"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
