"""Convert a pretrained network to GCU without a gradient step, and score it beside the original.

python scripts/measure_conversion.py timm/resnet18.a1_in1k CALIBRATION_PHOTOS SCORING_PHOTOS
python scripts/measure_conversion.py resnet20.relu_cifar10 cifar10/train cifar10/test
python scripts/measure_conversion.py distilbert/distilgpt2 CALIBRATION.txt SCORING.txt

Sorted by path, the scoring images must be in label order, with equally many of each class.
"""

import argparse
import copy
import math
import random
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.utils.data import DataLoader

from gcu_zoo import convert_activations, list_pretrained, load_pretrained
from gcu_zoo.data.decoding import read_image
from gcu_zoo.data.folders import walk_images
from gcu_zoo.hardware import describe_device, keep_freed_memory

CONTEXT = 128


def converted_copy(model: torch.nn.Module, batches: Any) -> torch.nn.Module:
    converted, start = copy.deepcopy(model), time.process_time()
    convert_activations(converted, "gcu", batches, max_error=1)  # A large loss is measured too.
    print(f"{time.process_time() - start:.0f} core-seconds on {describe_device(torch.device('cpu'))}")
    return converted


def measure_images(name: str, calibration: Path, scoring: Path, inputs: int) -> None:
    if name in list_pretrained():
        model: Any = load_pretrained(name)
        prepare = model.preprocess
    else:
        import timm

        model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def batch_of(files: list[str]) -> torch.Tensor:
        images = torch.stack([prepare(read_image(file)) for file in files])
        return images.contiguous(memory_format=torch.channels_last)

    files, scored = ([entry.path for entry in walk_images(folder)] for folder in (calibration, scoring))
    files = random.Random(0).sample(files, min(inputs, len(files)))
    model.to(memory_format=torch.channels_last)
    converted = converted_copy(model, DataLoader(files, 64, collate_fn=batch_of))
    with torch.no_grad():
        pairs = [torch.stack([model(x), converted(x)]) for x in DataLoader(scored, 20, collate_fn=batch_of)]
    logits = torch.cat(pairs, 1)
    before, after = logits.argmax(2)
    labels = torch.arange(len(scored)) * logits.shape[2] // len(scored)
    shares = [(a == b).float().mean() for a, b in ((before, labels), (after, labels), (before, after))]
    print(
        "{} on {:,} images: original {:.2%}, converted {:.2%}, agreement {:.2%}".format(
            name, len(scored), *shares
        )
    )


def measure_text(name: str, calibration: Path, scoring: Path, inputs: int) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)

    def passages(file: Path) -> torch.Tensor:
        tokens = tokenizer(file.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
        return tokens.unfold(0, CONTEXT, CONTEXT)

    converted, scored = converted_copy(model, passages(calibration)[:inputs]), passages(scoring)
    for label, network in ("original", model), ("converted", converted):
        with torch.no_grad():
            losses = [float(network(row[None], labels=row[None]).loss) for row in scored]
        print(f"{name} on {scored.numel():,} tokens, {label}: perplexity {math.exp(fmean(losses)):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("scoring", type=Path)
    parser.add_argument("--inputs", type=int, default=4608, help="to convert on, the held-out ones included")
    args = parser.parse_args()
    keep_freed_memory()
    measure = measure_images if args.calibration.is_dir() else measure_text
    measure(args.model, args.calibration, args.scoring, args.inputs)


if __name__ == "__main__":
    main()
