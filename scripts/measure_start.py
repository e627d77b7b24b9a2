"""The signal that reaches VGG-16's last convolution site before any training, for each activation.

python scripts/measure_start.py IMAGENETTE
"""

import argparse

import torch

from gcu_zoo import ImageData, create_model
from gcu_zoo.replace.signals import with_signals
from gcu_zoo.tables import markdown_table

ACTIVATIONS = "gcu", "monotone_gcu", "relu", "mish", "swish"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root")
    images = ImageData("imagenette", parser.parse_args().root, image_size=32).sample_batch("train", 32)[0]
    sizes = []
    for name in ACTIVATIONS:
        torch.manual_seed(0)
        model = create_model("vgg16", conv_activation=name, image_size=32, width=0.125)
        watched, signals = with_signals(model, images[:2])
        with torch.no_grad():
            watched(images)
        sizes.append(f"{signals['features.act13'].figures()['rms']:.1e}")
    print(markdown_table(ACTIVATIONS, [sizes]))


if __name__ == "__main__":
    main()
